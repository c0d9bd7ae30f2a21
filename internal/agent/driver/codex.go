package driver

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// codex drives Codex.
var codex = Driver{
	Plan:       planCodex,
	LoginFiles: []string{".codex/auth.json"},
	SessionDir: ".codex/sessions",
	// Codex never retries a 429 without Retry-After, nor an overload that is reported within a stream.
	// Raising stream_max_retries would fix neither, and would make Codex retry a wrong key for hours.
	GivesUpInOverload: true,
	privatePaths:      []string{".codex/history.jsonl", ".codex/.env"},
	// A task must not inherit Codex's databases. Their names change with Codex's version, so their whole directory is
	// listed.
	unsharedPaths: []string{".codex"},
	readEvent:     readCodexEvent,
}

func planCodex(launch Launch) Plan {
	args := []string{"codex"}
	if launch.Headless {
		args = append(args, "exec", "--json", "--skip-git-repo-check")
	}
	args = append(args, "--dangerously-bypass-approvals-and-sandbox")
	args = append(args, optionalFlag("--model", launch.Agent.Model)...)
	for _, setting := range codexSettings(launch) {
		args = append(args, "-c", setting)
	}
	if launch.Resume != "" {
		args = append(args, "resume", launch.Resume)
	}
	if launch.Headless {
		args = append(args, "-") // the prompt is on standard input
	}
	return Plan{Args: args, env: launch.Env}
}

// codexSettings returns the TOML assignments that override Codex's configuration file.
func codexSettings(launch Launch) []string {
	settings := []string{"check_for_update_on_startup=false", "analytics.enabled=false", "features.plugins=false"}

	// The model proxy is declared as a new provider, because Codex's built-in provider would first try a WebSocket, which
	// the proxy does not support.
	callsProviderDirectly := launch.Agent.Login && len(launch.Routes) == 0
	if !callsProviderDirectly {
		provider := fmt.Sprintf(
			`{name="vivarium",base_url=%q,env_key="OPENAI_API_KEY",wire_api="responses",`+
				`supports_standalone_web_search=true}`,
			modelproxy.BaseURL(config.OpenAI))
		settings = append(settings, "model_provider=vivarium", "model_providers.vivarium="+provider)
	}
	if launch.lacksHostedTools() {
		settings = append(settings, `web_search="disabled"`)
	}
	for _, server := range launch.mcpServers() {
		settings = append(settings, "mcp_servers."+server.Name+"="+codexMCPServer(launch, server))
	}
	if !launch.Headless {
		return append(settings, fmt.Sprintf(`projects={%s={trust_level="trusted"}}`, quote(launch.Root)))
	}
	// The model calls vivarium's own MCP server directly, and not from a script in Codex's "code mode".
	return append(settings, `features.code_mode.direct_only_tool_namespaces=["mcp__vivarium"]`)
}

// codexMCPServer returns an MCP server's settings as a TOML table. A JSON list of strings is also valid TOML.
func codexMCPServer(launch Launch, server proto.MCPServer) string {
	fields := []string{`default_tools_approval_mode="approve"`, "startup_timeout_sec=120"}
	if server.URL == "" { // A server without a URL always has a command.
		fields = append(fields, "command="+quote(server.Command[0]), "args="+encode(server.Command[1:]),
			"env_vars="+encode(launch.variablesOf(server)))
	} else {
		var headers []string
		for _, name := range slices.Sorted(maps.Keys(server.Headers)) {
			headers = append(headers, quote(name)+"="+quote(server.Headers[name]))
		}
		fields = append(fields, "url="+quote(server.URL), "http_headers={"+strings.Join(headers, ",")+"}")
	}

	// Unless a server is required, Codex sends the prompt without waiting for the server to start. A task has only that
	// one prompt, and so would miss the server's tools.
	if launch.Headless {
		fields = append(fields, "required=true")
	}
	if server.Name == config.OwnMCPServer {
		fields = append(fields, fmt.Sprint("tool_timeout_sec=", askTimeoutSeconds))
	}
	return "{" + strings.Join(fields, ",") + "}"
}

func readCodexEvent(r *Reader, event gjson.Result) {
	switch event.Get("type").Str {
	case "thread.started":
		r.Session = event.Get("thread_id").Str
	case "item.started":
		readStartedCodexItem(r, event.Get("item"))
	case "item.completed":
		readCompletedCodexItem(r, event.Get("item"))
	case "error":
		r.step(Warning, event.Get("message").Str)
	case "turn.failed":
		r.fail(event.Get("error.message").Str)
	}
}

func readStartedCodexItem(r *Reader, item gjson.Result) {
	switch item.Get("type").Str {
	case "command_execution":
		r.step(Command, item.Get("command").Str)
	case "mcp_tool_call":
		const noShellTool = "" // Shell commands are items of their own type.
		r.toolCall(item.Get("tool").Str, item.Get("arguments"), noShellTool)
	}
}

func readCompletedCodexItem(r *Reader, item gjson.Result) {
	switch item.Get("type").Str {
	case "agent_message":
		r.message(item.Get("text").Str)
	case "command_execution":
		r.step(Output, item.Get("aggregated_output").Str)
	case "file_change":
		for _, change := range item.Get("changes").Array() {
			r.step(Tool, change.Get("kind").Str+" "+change.Get("path").Str)
		}
	case "web_search":
		r.step(Tool, "search "+item.Get("query").Str)
	}
}
