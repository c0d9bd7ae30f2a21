package driver

import (
	"cmp"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// pi drives the agent of that name.
var pi = Driver{
	Plan:              planPi,
	SessionDir:        ".pi/agent/sessions",
	GivesUpInOverload: true,
	privatePaths:      []string{".pi/agent/auth.json"},
	readEvent:         readPiEvent,
}

// piExtension registers the provider and the MCP servers. Doing that in an extension leaves the user's own settings
// files alone. registerMcpServer is called only if it exists, because older versions of pi have no MCP.
const piExtension = `export default function (pi) {
  if (!process.env.VIVARIUM_PI_SETTINGS) return;
  const { id, provider, servers } = JSON.parse(process.env.VIVARIUM_PI_SETTINGS);
  pi.registerProvider(id, provider);
  for (const [name, server] of Object.entries(servers)) pi.registerMcpServer?.(name, server);
}
`

func planPi(launch Launch) Plan {
	servers := launch.mcpEntries(func(server proto.MCPServer, entry object) {
		entry["exposure"] = "direct" // The model gets the server's tools in the same way as pi's own.
		if server.Name == config.OwnMCPServer {
			entry["timeout"] = askTimeoutSeconds
		}
	})
	settings := object{"id": launch.providerID(), "provider": piProvider(launch), "servers": servers}

	// pi does not accept the form "--flag=value".
	args := []string{"pi", "--offline", "--approve", "--provider", launch.providerID(), "--model", launch.Agent.Model}
	if launch.Headless {
		args = append(args, "--mode", "json")
	}
	if launch.Resume != "" {
		args = append(args, "--session", launch.Resume)
	}
	return Plan{
		Args:  args,
		Files: map[string]string{".pi/agent/extensions/vivarium.js": piExtension},
		env:   []string{"VIVARIUM_PI_SETTINGS=" + encode(settings)},
	}
}

func piProvider(launch Launch) object {
	api := launch.route().APIName()
	protocol := map[string]struct{ name, urlSuffix string }{
		config.Anthropic: {"anthropic-messages", ""},
		config.OpenAI:    {"openai-completions", ""},
		config.Google:    {"google-generative-ai", "/v1beta"},
	}[api]

	provider := object{"baseUrl": modelproxy.BaseURL(api) + protocol.urlSuffix, "apiKey": launch.Token}
	if launch.providerID() != customProviderID {
		return provider
	}

	// pi does not know this provider, so the model has to be described. The values are those that pi itself assumes for a
	// model in its settings file.
	const contextWindow, maxTokens = 128_000, 16_384
	provider["api"] = protocol.name
	provider["models"] = []object{{
		"id":            launch.Agent.Model,
		"name":          launch.Agent.Model,
		"reasoning":     false,
		"input":         []string{"text"},
		"cost":          object{"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
		"contextWindow": contextWindow,
		"maxTokens":     maxTokens,
	}}
	return provider
}

func readPiEvent(r *Reader, event gjson.Result) {
	switch event.Get("type").Str {
	case "session":
		r.Session = event.Get("id").Str
	case "message_end":
		readPiMessage(r, event.Get("message"))
	case "tool_execution_start":
		r.toolCall(event.Get("toolName").Str, event.Get("args"), "bash" /* shellTool */)
	case "tool_execution_end":
		r.step(Output, event.Get("result.content.0.text").Str)
	case "auto_retry_start":
		r.step(Warning, event.Get("errorMessage").Str)
	}
}

// readPiMessage reports a message of the model's. pi retries after some errors, so only the last message decides
// whether the run has failed.
func readPiMessage(r *Reader, message gjson.Result) {
	if message.Get("role").Str != "assistant" {
		return
	}
	for _, text := range message.Get(`content.#(type=="text")#.text`).Array() {
		r.message(text.Str)
	}
	r.Failure = ""
	if reason := message.Get("stopReason").Str; reason == "error" || reason == "aborted" {
		r.fail(cmp.Or(message.Get("errorMessage").Str, reason))
	}
}
