package driver

import (
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
)

func TestWhenClaudeCodeGetsEachSetting(t *testing.T) {
	routeTo := func(url string) []modelproxy.Route {
		return []modelproxy.Route{{Provider: config.Provider{Name: config.Anthropic}, Key: secret.Key{BaseURL: url}}}
	}
	withNetwork := func(mode config.NetworkMode) Launch {
		return Launch{Sandbox: config.Sandbox{Network: config.Network{Mode: mode}}}
	}
	publicAPI := Launch{Routes: routeTo("https://api.anthropic.com")}
	proxy := Launch{Routes: routeTo("https://proxy.test")}
	login := Launch{}
	task := Launch{Headless: true}

	tests := []struct {
		setting       string
		with, without Launch
	}{
		{`"skipWebFetchPreflight":true`, withNetwork(config.Allowlist), withNetwork(config.Internet)},
		{"ENABLE_TOOL_SEARCH=true", publicAPI, proxy},
		{"CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING=1", publicAPI, proxy},
		{"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST=1", proxy, login},
		{"CLAUDE_CODE_RETRY_WATCHDOG=1", task, login},
		{"CLAUDE_CODE_MAX_RETRIES=10", task, login},
	}
	for _, test := range tests {
		if !strings.Contains(commandLine(planClaudeCode(test.with)), test.setting) {
			t.Errorf("%s is missing for %+v", test.setting, test.with)
		}
		if strings.Contains(commandLine(planClaudeCode(test.without)), test.setting) {
			t.Errorf("%s is set for %+v", test.setting, test.without)
		}
	}
}

func TestTheSandboxsEnvOverridesDefaults(t *testing.T) {
	sandboxEnv := map[string]string{"CLAUDE_CODE_RETRY_WATCHDOG": "0"}
	env := strings.Join(planClaudeCode(Launch{Headless: true}).Environment(sandboxEnv), " ")
	if strings.Contains(env, "WATCHDOG") || !strings.Contains(env, "MAX_RETRIES") {
		t.Errorf("got %s", env)
	}
}
