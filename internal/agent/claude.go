package agent

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/internal/secret"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var claudeCode = kind{
	settings: ".claude.json", logins: []string{".claude/.credentials.json"}, sessions: ".claude/projects",
	private: []string{".claude/history.jsonl", ".claude/file-history"},
	plan: func(l launch) plan {
		p := plan{
			args: append([]string{"claude", "--dangerously-skip-permissions"}, option("--model", l.Model)...),
			env:  []string{"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"},
		}
		for _, entry := range l.env { // it would ask whether to use an API key
			p.env = append(p.env, strings.Replace(entry, "ANTHROPIC_API_KEY=", secret.BearerVariable+"=", 1))
		}
		if !l.headless {
			p.args = append(p.args, `--settings={"skipDangerousModePermissionPrompt":true}`)
			p.settings = fmt.Sprintf(`{"hasCompletedOnboarding":true,"projects":{%s:{"hasTrustDialogAccepted":true}}}`, quoted(l.root))
			return p
		}
		p.args = slices.Concat(p.args, option("--resume", l.resume), []string{"--print", "--output-format=stream-json", "--verbose",
			fmt.Sprintf(`--mcp-config={"mcpServers":{"vivarium":{"type":"stdio","command":%q,"args":["--mcp"],"timeout":%d,"alwaysLoad":true}}}`, runner.AskCommand, longestWait*1000)})
		p.env = append(p.env, "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT=0", "CLAUDE_CODE_MCP_AUTO_BACKGROUND_MS=0")
		return p
	},
	read: func(r *Reader, event gjson.Result) {
		r.Session = cmp.Or(event.Get("session_id").Str, r.Session)
		switch event.Get("type").Str {
		case "assistant":
			for _, part := range event.Get("message.content").Array() {
				if part.Get("type").Str == "tool_use" {
					r.useTool(part.Get("name").Str, part.Get("input"), "Bash")
				} else if event.Get("message.model").Str != "<synthetic>" { // an error, which the result repeats
					r.say(part.Get("text").Str)
				}
			}
		case "user":
			for _, part := range event.Get(`message.content.#(type=="tool_result")#.content`).Array() {
				r.step(Output, cmp.Or(part.Str, part.Get("0.text").Str))
			}
		case "result": // its subtype says "success" even then
			if event.Get("is_error").Bool() {
				r.fail(cmp.Or(event.Get("result").Str, event.Get("errors.0").Str, event.Get("subtype").Str))
			} else {
				r.Result = cmp.Or(event.Get("result").Str, r.Result)
			}
		}
	},
}
