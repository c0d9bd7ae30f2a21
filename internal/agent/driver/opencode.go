package driver

import (
	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// openCode drives OpenCode.
var openCode = Driver{
	Plan:       planOpenCode,
	SessionDir: ".local/share/opencode",
	readEvent:  readACPEvent,
}

func planOpenCode(launch Launch) Plan {
	plan := Plan{
		Args:       []string{"opencode"},
		env:        []string{"OPENCODE_CONFIG_CONTENT=" + encode(openCodeSettings(launch))},
		defaultEnv: map[string]string{"OPENCODE_DISABLE_MODELS_FETCH": "true"},
	}
	if launch.Headless {
		plan.Args = overACP(proto.ACPLaunch{Command: []string{"opencode", "acp"}, Resume: launch.Resume})
	}
	return plan
}

func openCodeSettings(launch Launch) object {
	servers := object{}
	for _, server := range launch.mcpServers() {
		entry := object{"type": "remote", "url": server.URL, "headers": server.Headers, "oauth": false}
		if server.URL == "" {
			entry = object{"type": "local", "command": server.Command}
		}
		if server.Name == config.OwnMCPServer {
			entry["timeout"] = askTimeoutMilliseconds
		}
		servers[server.Name] = entry
	}

	id := launch.providerID()
	model := id + "/" + launch.Agent.Model
	return object{
		"autoupdate":        false,
		"share":             "disabled",
		"permission":        "allow",
		"enabled_providers": []string{id},
		"provider":          object{id: openCodeProvider(launch)},
		"model":             model,
		"small_model":       model,
		"mcp":               servers,
	}
}

func openCodeProvider(launch Launch) object {
	api := launch.route().APIName()
	library := map[string]struct{ name, urlSuffix string }{
		config.Anthropic: {"@ai-sdk/anthropic", "/v1"},
		config.OpenAI:    {"@ai-sdk/openai-compatible", ""},
		config.Google:    {"@ai-sdk/google", "/v1beta"},
	}[api]

	provider := object{
		"options": object{"baseURL": modelproxy.BaseURL(api) + library.urlSuffix, "apiKey": launch.Token},
		"models":  object{launch.Agent.Model: object{}},
	}
	if launch.providerID() == customProviderID { // OpenCode knows the client library only of a standard provider.
		provider["npm"] = library.name
	}
	return provider
}
