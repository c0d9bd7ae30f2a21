package driver

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// geminiCLI drives Gemini CLI.
var geminiCLI = Driver{
	Plan:         planGeminiCLI,
	SettingsFile: ".gemini/settings.json",
	LoginFiles:   []string{".gemini/oauth_creds.json", ".gemini/google_accounts.json"},
	SessionDir:   ".gemini/tmp",
	// Gemini CLI makes at most ten attempts, within about four minutes.
	GivesUpInOverload: true,
	privatePaths:      []string{".gemini/.env", ".gemini/history", ".gemini/gemini-credentials.json"},
	readEvent:         readGeminiCLIEvent,
}

func planGeminiCLI(launch Launch) Plan {
	plan := Plan{
		Args:     append([]string{"gemini", "--yolo"}, optionalFlag("--model", launch.Agent.Model)...),
		Settings: geminiCLISettings(launch),
		env:      append(slices.Clip(launch.Env), "GEMINI_CLI_TRUST_WORKSPACE=true", "NO_BROWSER=true"),
		Files:    map[string]string{".gemini/extensions/vivarium/gemini-extension.json": geminiCLIExtension(launch)},
	}
	if !launch.Headless {
		return plan
	}

	plan.Args = append(plan.Args, "--output-format=stream-json")
	plan.Args = append(plan.Args, optionalFlag("--resume", launch.Resume)...)

	// While the model proxy retries a call to an overloaded provider, it sends no response. By default, Gemini CLI would
	// wait only a minute for the response.
	timeout := 2 * modelproxy.MaxOverloadWait
	plan.defaultEnv = map[string]string{"GEMINI_API_HEADERS_TIMEOUT_MS": fmt.Sprint(timeout.Milliseconds())}
	return plan
}

// geminiCLIExtension returns an extension that adds the MCP servers. Adding them in an extension leaves the user's own
// servers alone.
func geminiCLIExtension(launch Launch) string {
	servers := launch.mcpEntries(func(server proto.MCPServer, entry object) {
		if server.URL == "" {
			entry["env"] = referencesTo(launch.variablesOf(server))
		}
		if server.Name == config.OwnMCPServer {
			entry["timeout"] = askTimeoutMilliseconds
		}
	})
	return encode(object{"name": "vivarium", "version": "1.0.0", "mcpServers": servers})
}

func geminiCLISettings(launch Launch) string {
	authType := "gemini-api-key"
	if launch.Agent.Login {
		authType = "oauth-personal"
	}
	const settings = `{"security":{"auth":{"selectedType":%q}},` +
		`"privacy":{"usageStatisticsEnabled":false},` +
		`"general":{"enableAutoUpdate":false,"enableAutoUpdateNotification":false}}`
	return fmt.Sprintf(settings, authType)
}

func readGeminiCLIEvent(r *Reader, event gjson.Result) {
	// Gemini CLI prints a message a few words at a time. Any other event ends the message.
	if event.Get("role").Str == "assistant" {
		r.partialMessage(event.Get("content").Str)
		return
	}
	r.Flush()

	switch event.Get("type").Str {
	case "init":
		r.Session = event.Get("session_id").Str
	case "tool_use":
		r.toolCall(event.Get("tool_name").Str, event.Get("parameters"), "run_shell_command" /* shellTool */)
	case "tool_result":
		r.step(Output, cmp.Or(event.Get("output").Str, event.Get("error.message").Str))
	case "error":
		r.step(Warning, event.Get("message").Str)
	case "result":
		if event.Get("status").Str != "success" {
			r.fail(event.Get("error.message").Str)
		}
	}
}
