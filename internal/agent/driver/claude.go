package driver

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
)

// claudeCode drives Claude Code.
var claudeCode = Driver{
	Plan:         planClaudeCode,
	SettingsFile: ".claude.json",
	LoginFiles:   []string{".claude/.credentials.json"},
	SessionDir:   ".claude/projects",
	privatePaths: []string{".claude/history.jsonl", ".claude/file-history"},
	readEvent:    readClaudeCodeEvent,
}

func planClaudeCode(launch Launch) Plan {
	plan := Plan{
		Args:       claudeCodeArgs(launch),
		env:        claudeCodeEnv(launch),
		defaultEnv: claudeCodeDefaultEnv(launch),
	}
	if !launch.Headless {
		const skipDialogs = `{"hasCompletedOnboarding":true,"projects":{%s:{"hasTrustDialogAccepted":true}}}`
		plan.Settings = fmt.Sprintf(skipDialogs, quote(launch.Root))
	}
	return plan
}

func claudeCodeArgs(launch Launch) []string {
	args := []string{"claude", "--dangerously-skip-permissions"}
	args = append(args, optionalFlag("--model", launch.Agent.Model)...)

	var settings []string
	if !launch.Headless {
		settings = append(settings, `"skipDangerousModePermissionPrompt":true`)
	}
	// Before its WebFetch tool fetches a page, Claude Code asks api.anthropic.com about the page's server. That request
	// does not go through the model proxy, so an allowlist may refuse it.
	if launch.Sandbox.Network.Mode == config.Allowlist {
		settings = append(settings, `"skipWebFetchPreflight":true`)
	}
	if launch.lacksHostedTools() {
		settings = append(settings, `"permissions":{"deny":["WebSearch"]}`)
	}
	if len(settings) > 0 {
		args = append(args, "--settings={"+strings.Join(settings, ",")+"}")
	}
	servers := launch.mcpEntries(func(server proto.MCPServer, entry object) {
		entry["alwaysLoad"] = launch.Headless // Otherwise a task's first model call would not wait for the server.
		if server.Name == config.OwnMCPServer {
			entry["timeout"] = askTimeoutMilliseconds
		}
	})
	if len(servers) > 0 {
		args = append(args, "--mcp-config="+encode(object{"mcpServers": servers}))
	}
	if !launch.Headless {
		return args
	}
	args = append(args, optionalFlag("--resume", launch.Resume)...)
	return append(args, "--print", "--output-format=stream-json", "--verbose")
}

func claudeCodeEnv(launch Launch) []string {
	env := []string{"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1"}

	// The model proxy's token is passed as a bearer token. If it were passed as an API key, Claude Code would ask the user
	// whether to use that key.
	for _, entry := range launch.Env {
		env = append(env, strings.Replace(entry, "ANTHROPIC_API_KEY=", secret.BearerVariable+"=", 1))
	}
	// Without this variable, the "env" of a settings file could send the calls past the model proxy. The variable is left
	// out for an agent that has a credential of its own, and so no route through the proxy.
	if len(launch.Routes) > 0 {
		env = append(env, "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST=1")
	}
	if launch.Agent.Login {
		// Claude Code's own /login command would bring the subscription's real tokens into the guest.
		env = append(env, "DISABLE_LOGIN_COMMAND=1", "DISABLE_LOGOUT_COMMAND=1")
		// The subscription's type decides which models Claude Code offers.
		env = append(env, "CLAUDE_CODE_SUBSCRIPTION_TYPE="+launch.SubscriptionPlan)
	}
	// A task's agent asks the user a question with an MCP tool call, which may take hours. These variables keep Claude
	// Code from timing that call out, and from moving it to the background.
	if launch.Headless {
		env = append(env, "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT=0", "CLAUDE_CODE_MCP_AUTO_BACKGROUND_MS=0")
	}
	return env
}

func claudeCodeDefaultEnv(launch Launch) map[string]string {
	env := map[string]string{}
	for _, route := range launch.Routes {
		// Claude Code turns these features off when it is given a base URL, since a proxy might not support them. They are
		// turned on again if the model proxy forwards the calls to the provider's public API.
		if route.Key.IsForPublicAPI(route.APIName()) {
			env["ENABLE_TOOL_SEARCH"] = "true"
			env["CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING"] = "1"
		}
	}
	if !launch.Headless {
		return env
	}

	// Wait for background subagents without limit. By default they are killed after ten minutes.
	env["CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS"] = "0"
	// Keep retrying until an overload or a rate limit is over.
	env["CLAUDE_CODE_RETRY_WATCHDOG"] = "1"
	// The watchdog would also retry a wrong key or address for hours. Limit such errors to their usual number of retries.
	env["CLAUDE_CODE_MAX_RETRIES"] = "10"
	return env
}

func readClaudeCodeEvent(r *Reader, event gjson.Result) {
	r.Session = cmp.Or(event.Get("session_id").Str, r.Session)

	switch event.Get("type").Str {
	case "assistant":
		readClaudeCodeMessage(r, event)
	case "user":
		for _, content := range event.Get(`message.content.#(type=="tool_result")#.content`).Array() {
			// A tool's result is either a string or a list of blocks.
			r.step(Output, cmp.Or(content.Str, content.Get("0.text").Str))
		}
	case "system":
		if event.Get("subtype").Str == "api_retry" {
			r.step(Warning, describeClaudeCodeRetry(event))
		}
	case "result":
		// Only is_error reveals a failure, because the subtype can say "success" for a run that failed.
		if event.Get("is_error").Bool() {
			r.fail(cmp.Or(event.Get("result").Str, event.Get("errors.0").Str, event.Get("subtype").Str))
			return
		}
		r.Result = cmp.Or(event.Get("result").Str, r.Result)
	}
}

// readClaudeCodeMessage reports the text and the tool calls of an "assistant" event.
func readClaudeCodeMessage(r *Reader, event gjson.Result) {
	for _, part := range event.Get("message.content").Array() {
		if part.Get("type").Str == "tool_use" {
			r.toolCall(part.Get("name").Str, part.Get("input"), "Bash" /* shellTool */)
			continue
		}
		// The text of a synthetic message is an error, which the "result" event repeats.
		if event.Get("message.model").Str != "<synthetic>" {
			r.message(part.Get("text").Str)
		}
	}
}

// describeClaudeCodeRetry says why Claude Code is waiting, which it may do for hours.
func describeClaudeCodeRetry(event gjson.Result) string {
	cause := strings.TrimSpace(event.Get("error_status").String() + " " + event.Get("error").Str)
	delay := time.Duration(event.Get("retry_delay_ms").Int()) * time.Millisecond
	return fmt.Sprintf("a model call failed (%s); the next attempt is in %s", cause, delay.Round(time.Second))
}
