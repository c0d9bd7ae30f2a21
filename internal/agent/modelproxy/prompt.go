package modelproxy

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// newPrompt returns the user's prompt if a model call is the first call after that prompt, and otherwise "".
//
// Each call carries the whole conversation. In the first call after a prompt, the conversation ends with the user's
// text. In the later calls, it ends with the result of a tool. The guest chooses what it sends, so the returned prompt
// is only a convenience, and must not be trusted.
func newPrompt(header http.Header, body []byte) string {
	isSubagent := header.Get("X-Claude-Code-Agent-Id") != "" || header.Get("X-Openai-Subagent") != ""
	fields := gjson.GetManyBytes(body, "messages", "input", "contents", "tools.0", `input.#(type=="additional_tools")`)
	messages, input, contents, firstTool, additionalTools := fields[0], fields[1], fields[2], fields[3], fields[4]
	// An agent also makes calls for its own purposes, such as choosing a title, and offers no tool in those.
	offersTools := firstTool.Exists() || additionalTools.Exists()
	// Codex does offer tools when it asks for a title, but it wants the answer in a fixed format.
	wantsFormat := gjson.GetBytes(body, "text.format.schema").Exists()
	if isSubagent || !offersTools || wantsFormat {
		return ""
	}

	// A request has only one of these lists: "messages" in Anthropic's API and OpenAI's Chat Completions, "input" in
	// OpenAI's Responses API, and "contents" in Google's API.
	conversation := slices.Concat(messages.Array(), input.Array(), contents.Array())

	// Collect the texts of the user's messages at the end of the conversation.
	var texts []string
	for _, message := range slices.Backward(conversation) {
		role := message.Get("role").Str
		if role == "system" || role == "developer" {
			continue
		}
		if role != "user" {
			break
		}
		messageTexts, hasToolResult := textsOf(message)
		if hasToolResult {
			break
		}
		texts = append(messageTexts, texts...)
	}
	return usersOwnText(texts)
}

// textsOf returns the texts of one message, and reports whether the message has the result of a tool.
func textsOf(message gjson.Result) (texts []string, hasToolResult bool) {
	for _, part := range slices.Concat(message.Get("content").Array(), message.Get("parts").Array()) {
		if part.Get("type").Str == "tool_result" || part.Get("functionResponse").Exists() {
			return nil, true
		}
		if text := strings.TrimSpace(cmp.Or(part.Str, part.Get("text").Str)); text != "" {
			texts = append(texts, text)
		}
	}
	return texts, false
}

// usersOwnText picks the prompt from the texts that end a conversation. Agents add context of their own, in tags such
// as <system-reminder>. So the prompt is the last text that does not start with a tag, or failing that, the last text.
func usersOwnText(texts []string) string {
	for _, text := range slices.Backward(texts) {
		if !strings.HasPrefix(text, "<") {
			return text
		}
	}
	if len(texts) == 0 {
		return ""
	}
	return texts[len(texts)-1]
}
