package modelproxy

import (
	"bytes"
	"io"
	"mime"
	"net/http"
	"slices"

	"github.com/tidwall/gjson"
)

// This file parses the responses of all three providers: their server-sent events, and the usage that they report.

func isEventStream(response *http.Response) bool {
	mediaType, _, _ := mime.ParseMediaType(response.Header.Get("Content-Type")) // A malformed type gives "".
	return mediaType == "text/event-stream"
}

// labelUntypedStream gives an event stream its Content-Type, if it has none. ChatGPT's server is reported to send none.
func labelUntypedStream(response *http.Response) {
	if response.Header.Get("Content-Type") != "" {
		return
	}
	// An error is ignored here, because the next read of the body fails too.
	start, _ := io.ReadAll(io.LimitReader(peekBody(response), int64(len("data:"))))
	if string(start) == "data:" || string(start) == "event" { // "event" is the first five bytes of "event:".
		response.Header.Set("Content-Type", "text/event-stream")
	}
}

// eventData returns the payload of a "data:" line of an event stream. It returns any other line unchanged, with false.
func eventData(line []byte) ([]byte, bool) { return bytes.CutPrefix(line, []byte("data:")) }

// preambleTypes are the types of the events that a provider sends before the model has produced anything.
var preambleTypes = []string{
	"message_start", "ping", "keepalive", "response.queued", "response.created", "response.in_progress",
}

// isPreamble reports whether an event is of a type that comes before the model has produced anything.
func isPreamble(event gjson.Result) bool {
	return slices.Contains(preambleTypes, event.Get("type").Str)
}

// errorOf returns the error object in an event or in an error response, and whether there is such an object.
func errorOf(event gjson.Result) (gjson.Result, bool) {
	for _, path := range []string{"error", "response.error"} {
		object := event.Get(path)
		if object.IsObject() {
			return object, true
		}
	}
	return event, event.Get("type").Str == "error" // The event may itself be the error object.
}

// A usageReport is a call's usage so far, as reported by one event.
type usageReport struct {
	Tokens
	model string
	// iterations is set for a call that ran a model several times. The iterations are then billed, and Tokens is not.
	iterations []iteration
	// final says that the provider will report no further usage.
	final bool
}

// An iteration is one run of a model within a call.
type iteration struct {
	Tokens
	// model is empty if the iteration ran the call's own model.
	model string
}

func parseAnthropicUsage(event gjson.Result) usageReport {
	message := event.Get("message")
	if message.IsObject() { // The event is the message_start of a stream.
		return usageReport{Tokens: anthropicTokens(message.Get("usage")), model: message.Get("model").Str}
	}

	usage := event.Get("usage")
	report := usageReport{Tokens: anthropicTokens(usage), model: event.Get("model").Str, final: usage.IsObject()}
	// Anthropic's top-level counts leave out the tokens of compaction, of advisors, and of any model that was tried before
	// a fallback. Only the list of iterations has them all.
	for _, entry := range usage.Get("iterations").Array() {
		report.iterations = append(report.iterations, iteration{
			Tokens: anthropicTokens(entry),
			model:  entry.Get("model").Str,
		})
	}
	return report
}

func anthropicTokens(usage gjson.Result) Tokens {
	return Tokens{
		Input:      usage.Get("input_tokens").Int(),
		Output:     usage.Get("output_tokens").Int(),
		CacheRead:  usage.Get("cache_read_input_tokens").Int(),
		CacheWrite: usage.Get("cache_creation_input_tokens").Int(),
	}
}

func parseOpenAIUsage(event gjson.Result) usageReport {
	response := event.Get("response")
	if !response.IsObject() {
		response = event
	}
	usage := response.Get("usage")

	// The Responses API and Chat Completions have different names for the same counts.
	inputCount := func(suffix string) int64 {
		return max(usage.Get("input_tokens"+suffix).Int(), usage.Get("prompt_tokens"+suffix).Int())
	}
	tokens := Tokens{
		Output:     max(usage.Get("output_tokens").Int(), usage.Get("completion_tokens").Int()),
		CacheRead:  inputCount("_details.cached_tokens"),
		CacheWrite: inputCount("_details.cache_write_tokens"),
	}
	allInput := inputCount("")
	tokens.Input = allInput - tokens.CacheRead - tokens.CacheWrite
	return usageReport{Tokens: tokens, model: response.Get("model").Str, final: usage.IsObject()}
}

func parseGoogleUsage(event gjson.Result) usageReport {
	// A stream that was not requested as server-sent events is a JSON array, whose last element has the totals.
	if event.IsArray() {
		event = event.Get("@reverse.0") // This is gjson's path for the last element.
	}
	usage := event.Get("usageMetadata")

	count := func(name string) int64 { return usage.Get(name + "TokenCount").Int() }
	tokens := Tokens{
		Input:     count("prompt") + count("toolUsePrompt") - count("cachedContent"),
		Output:    count("candidates") + count("thoughts"),
		CacheRead: count("cachedContent"),
	}
	finished := event.Get("candidates.0.finishReason").Exists()
	return usageReport{Tokens: tokens, model: event.Get("modelVersion").Str, final: usage.IsObject() && finished}
}
