package driver

import (
	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// copilot drives GitHub Copilot CLI, with the user's own provider in place of GitHub's models.
var copilot = Driver{
	Plan:              planCopilot,
	SessionDir:        ".copilot/session-state",
	GivesUpInOverload: true,
	privatePaths: []string{
		".copilot/config.json", ".copilot/mcp-oauth-config", ".copilot/mcp-secrets",
		".copilot/session-store.db", ".copilot/session-store.db-wal",
	},
	unsharedPaths: []string{".copilot"},
	readEvent:     readCopilotEvent,
}

func planCopilot(launch Launch) Plan {
	servers := launch.mcpEntries(func(server proto.MCPServer, entry object) {
		entry["tools"] = []string{"*"}
		if server.URL == "" {
			entry["env"] = referencesTo(launch.variablesOf(server))
		}
		if server.Name == config.OwnMCPServer {
			entry["timeout"] = askTimeoutMilliseconds
		}
	})
	args := []string{"copilot", "--yolo", "--additional-mcp-config=" + encode(object{"mcpServers": servers})}
	if launch.Headless {
		// Copilot CLI's own JSON output is used rather than the Agent Client Protocol (ACP). Over ACP, it reports a failed
		// model call as an ordinary answer.
		args = append(args, "--no-ask-user", "--output-format=json")
		args = append(args, optionalFlag("--resume", launch.Resume)...)
	}

	api := launch.route().APIName()
	env := []string{
		"COPILOT_OFFLINE=true",
		"COPILOT_PROVIDER_TYPE=" + api,
		"COPILOT_PROVIDER_BASE_URL=" + modelproxy.BaseURL(api),
		"COPILOT_PROVIDER_API_KEY=" + launch.Token,
		"COPILOT_MODEL=" + launch.Agent.Model,
	}
	// OpenAI's newer models need the Responses API, which most services that imitate OpenAI lack.
	defaults := map[string]string{}
	if launch.providerID() == config.OpenAI {
		defaults["COPILOT_PROVIDER_WIRE_API"] = "responses"
	}
	return Plan{Args: args, env: env, defaultEnv: defaults}
}

func readCopilotEvent(r *Reader, event gjson.Result) {
	data := event.Get("data")
	switch event.Get("type").Str {
	case "assistant.message":
		r.message(data.Get("content").Str)
	case "tool.execution_start":
		r.toolCall(data.Get("toolName").Str, data.Get("arguments"), "bash" /* shellTool */)
	case "tool.execution_complete":
		r.step(Output, data.Get("result.content").Str)
	case "session.error":
		r.fail(data.Get("message").Str)
	case "result":
		r.Session = event.Get("sessionId").Str
		if event.Get("exitCode").Int() == 0 { // Copilot CLI has recovered from any error that it reported earlier.
			r.Failure = ""
		}
	}
}
