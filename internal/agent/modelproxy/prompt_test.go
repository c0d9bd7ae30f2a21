package modelproxy

import (
	"net/http"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestOnlyTheFirstCallAfterAPromptHasIt(t *testing.T) {
	const tools = `"tools": [{}], `
	for body, want := range map[string]string{
		tools + `"messages": [{"role": "user", "content": "one"}, {"role": "assistant"}, {"role": "user", "content": [
			{"text": "<system-reminder>"}, {"text": " two "}, {"text": "<system-reminder>"}]}, {"role": "system"}]`: "two",
		tools + `"messages": [{"role": "user", "content": "<div> is broken"}]`:                           "<div> is broken",
		tools + `"messages": [{"role": "user", "content": [{"type": "tool_result"}, {"text": "note"}]}]`: "",
		tools + `"messages": [{"role": "user", "content": "one"}, {"role": "tool"}]`:                     "",
		`"messages": [{"role": "user", "content": "Choose a title"}]`:                                    "",
		`"input": [{"type": "additional_tools"}, {"role": "user", "content": [{"text": "one"}]}]`:        "one",
		tools + `"input": [{"role": "user", "content": "one"}, {"type": "function_call_output"}]`:        "",
		tools + `"input": [{"role": "user", "content": "Title"}], "text": {"format": {"schema": {}}}`:    "",
		tools + `"contents": [{"role": "user", "parts": [{"text": "one"}]}]`:                             "one",
		tools + `"contents": [{"role": "user", "parts": [{"functionResponse": {}}]}]`:                    "",
	} {
		testenv.Equal(t, newPrompt(http.Header{}, []byte("{"+body+"}")), want)
		testenv.Equal(t, newPrompt(http.Header{"X-Claude-Code-Agent-Id": {"a"}}, []byte("{"+body+"}")), "")
	}
}
