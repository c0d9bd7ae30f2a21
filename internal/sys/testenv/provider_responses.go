package testenv

import (
	"fmt"
	"io"
	"net/http"

	"github.com/tidwall/gjson"
)

// This file formats the responses of a [Provider] for each API. The ID of a message or a tool call includes the length
// of the request, which keeps IDs apart after [Provider.Script] has restarted the numbering of turns.

func writeRefusal(w http.ResponseWriter, refusal Refusal) {
	if refusal.Status == http.StatusOK {
		writeEvents(w, []string{refusal.Body})
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(refusal.Status)
	_, _ = io.WriteString(w, refusal.Body)
}

// writeEvents sends JSON objects as server-sent events. An object's "type" field, if any, names its event.
func writeEvents(w http.ResponseWriter, events []string) {
	w.Header().Set("Content-Type", "text/event-stream")
	for _, event := range events {
		name := gjson.Get(event, "type").Str
		if name != "" {
			_, _ = fmt.Fprintf(w, "event: %s\n", name)
		}
		_, _ = fmt.Fprintf(w, "data: %s\n\n", event)
	}
}

// anthropicEvents returns a turn as a stream of Anthropic's Messages API.
func anthropicEvents(request []byte, t turn) []string {
	block := `{"type":"text","text":""}`
	delta := fmt.Sprintf(`{"type":"text_delta","text":%q}`, FinalAnswer)
	stopReason := "end_turn"
	if t.tool != "" {
		block = fmt.Sprintf(`{"type":"tool_use","id":"toolu_%d_%d","name":%q,"input":{}}`, len(request), t.id, t.tool)
		delta = fmt.Sprintf(`{"type":"input_json_delta","partial_json":%q}`, t.arguments)
		stopReason = "tool_use"
	}

	const messageStart = `{"type":"message_start","message":{"id":"msg_%d_%d","type":"message","role":"assistant",` +
		`"model":%q,"content":[],"usage":{"input_tokens":100,"cache_read_input_tokens":20,"output_tokens":1}}}`
	return []string{
		fmt.Sprintf(messageStart, len(request), t.id, gjson.GetBytes(request, "model").Str),
		`{"type":"content_block_start","index":0,"content_block":` + block + `}`,
		`{"type":"content_block_delta","index":0,"delta":` + delta + `}`,
		`{"type":"content_block_stop","index":0}`,
		`{"type":"message_delta","delta":{"stop_reason":"` + stopReason + `"},"usage":{"output_tokens":7}}`,
		`{"type":"message_stop"}`,
	}
}

// openAIEvents returns a turn as a stream of OpenAI's Responses API.
func openAIEvents(request []byte, t turn) []string {
	const completed = `{"type":"response.completed","response":{"id":"resp","model":%q,"usage":{"input_tokens":120,` +
		`"input_tokens_details":{"cached_tokens":20},"output_tokens":7,"total_tokens":127}}}`
	return []string{
		`{"type":"response.created","response":{"id":"resp","usage":null}}`,
		`{"type":"response.output_item.done","item":` + openAIItem(request, t) + `}`,
		fmt.Sprintf(completed, gjson.GetBytes(request, "model").Str),
	}
}

// openAIItem returns a turn as an output item of OpenAI's Responses API.
func openAIItem(request []byte, t turn) string {
	const (
		message      = `{"type":"message","role":"assistant","id":"msg_%d","content":[{"type":"output_text","text":%q}]}`
		execCall     = `{"type":"custom_tool_call","call_id":%q,"name":"exec","input":%q}`
		mcpCall      = `{"type":"function_call","call_id":%q,"name":%q,"namespace":"mcp__vivarium","arguments":%q}`
		functionCall = `{"type":"function_call","call_id":%q,"name":%q,"arguments":%q}`
	)

	callID := fmt.Sprintf("call_%d_%d", len(request), t.id)
	switch t.tool {
	case "":
		return fmt.Sprintf(message, t.id, FinalAnswer)
	case "exec":
		return fmt.Sprintf(execCall, callID, t.arguments)
	case codexTools.ask:
		return fmt.Sprintf(mcpCall, callID, t.tool, t.arguments)
	}
	return fmt.Sprintf(functionCall, callID, t.tool, t.arguments)
}

// chatEvents returns a turn as a stream of OpenAI's Chat Completions API.
func chatEvents(request []byte, t turn) []string {
	delta := fmt.Sprintf(`{"role":"assistant","content":%q}`, FinalAnswer)
	finishReason := "stop"
	if t.tool != "" {
		const call = `{"role":"assistant","tool_calls":[` +
			`{"index":0,"id":"call_%d_%d","type":"function","function":{"name":%q,"arguments":%q}}]}`
		delta = fmt.Sprintf(call, len(request), t.id, t.tool, t.arguments)
		finishReason = "tool_calls"
	}

	const usage = `"usage":{"prompt_tokens":120,"prompt_tokens_details":{"cached_tokens":20},` +
		`"completion_tokens":7,"total_tokens":127}`
	start := fmt.Sprintf(`{"id":"chat","object":"chat.completion.chunk","model":%q,`, gjson.GetBytes(request, "model").Str)
	return []string{
		start + `"choices":[{"index":0,"delta":` + delta + `}]}`,
		start + `"choices":[{"index":0,"delta":{},"finish_reason":"` + finishReason + `"}],` + usage + `}`,
		"[DONE]",
	}
}

// googleEvents returns a turn as a stream of Google's Gemini API.
func googleEvents(t turn) []string {
	part := fmt.Sprintf(`{"text":%q}`, FinalAnswer)
	if t.tool != "" {
		part = fmt.Sprintf(`{"functionCall":{"name":%q,"args":%s}}`, t.tool, t.arguments)
	}

	const response = `{"candidates":[{"content":{"role":"model","parts":[%s]},"finishReason":"STOP"}],` +
		`"usageMetadata":{"promptTokenCount":120,"cachedContentTokenCount":20,` +
		`"candidatesTokenCount":5,"thoughtsTokenCount":2}}`
	return []string{fmt.Sprintf(response, part)}
}
