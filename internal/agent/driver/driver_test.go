package driver

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// commandLine returns a plan's variables and arguments as one line.
func commandLine(plan Plan) string {
	return strings.Join(append(plan.Environment(nil), plan.Args...), " ")
}

func TestEveryKindHasADriver(t *testing.T) {
	for _, kind := range agentkind.All() {
		d := For(kind.Name)
		canLogIn := len(kind.APIs) == 1
		if d.Plan == nil || d.readEvent == nil || d.SessionDir == "" || canLogIn != (len(d.LoginFiles) > 0) {
			t.Errorf("%s has no complete driver: %+v", kind.Name, d)
			continue
		}
		testenv.Equal(t, d.Plan(Launch{Routes: someRoutes}).Args[0], kind.Command)
	}
	for name := range drivers {
		if !(config.Agent{Kind: name}).HasOwnCommand() && !slices.Contains(agentkind.Names(), name) {
			t.Errorf("%s has a driver, but is not in package agentkind", name)
		}
	}
}

var someRoutes = []modelproxy.Route{{Provider: config.Provider{Name: config.Anthropic}}}

func TestCommandLines(t *testing.T) {
	agent := config.Agent{Model: "m", Command: []string{"my-agent", "--fast"}}
	interactive := Launch{Agent: agent, Root: "/work"}
	task := Launch{Agent: agent, Headless: true}
	resumed := Launch{Agent: agent, Headless: true, Resume: "s1"}
	login := Launch{Agent: config.Agent{Login: true}}

	tests := []struct {
		name, kind string
		launch     Launch
		// want lists fragments of the command line, in order.
		want     []string
		unwanted []string
	}{
		{
			name: "interactive", kind: agentkind.ClaudeCode, launch: interactive,
			want:     []string{"claude --dangerously-skip-permissions --model=m --settings={"},
			unwanted: []string{"--print", "--mcp-config"},
		},
		{
			name: "task", kind: agentkind.ClaudeCode, launch: task,
			want:     []string{"--mcp-config=", `"timeout":2000000000`, "--print --output-format=stream-json --verbose"},
			unwanted: []string{"--resume", "--settings"},
		},
		{
			name: "resumed", kind: agentkind.ClaudeCode, launch: resumed,
			want: []string{"--resume=s1 --print"},
		},
		{
			name: "token", kind: agentkind.ClaudeCode, launch: Launch{Env: []string{"ANTHROPIC_API_KEY=token"}},
			want:     []string{"ANTHROPIC_AUTH_TOKEN=token"},
			unwanted: []string{"ANTHROPIC_API_KEY", "--model"},
		},
		{
			name: "interactive", kind: agentkind.Codex, launch: interactive,
			want:     []string{"codex --dangerously-bypass", "--model=m", "-c model_provider=vivarium", `projects={"/work"=`},
			unwanted: []string{"exec", "mcp_servers"},
		},
		{
			name: "task", kind: agentkind.Codex, launch: task,
			want:     []string{"codex exec --json", "-c mcp_servers.vivarium=", "tool_timeout_sec=2000000}", "] -"},
			unwanted: []string{"resume", "projects="},
		},
		{
			name: "resumed", kind: agentkind.Codex, launch: resumed,
			want: []string{"codex exec", "] resume s1 -"},
		},
		{
			name: "login", kind: agentkind.Codex, launch: login,
			unwanted: []string{"model_provider"},
		},
		{
			name: "interactive", kind: agentkind.GeminiCLI, launch: interactive,
			want:     []string{"NO_BROWSER=true gemini --yolo --model=m"},
			unwanted: []string{"--output-format", "TIMEOUT"},
		},
		{
			name: "resumed", kind: agentkind.GeminiCLI, launch: resumed,
			want: []string{"GEMINI_API_HEADERS_TIMEOUT_MS=7200000", "--output-format=stream-json --resume=s1"},
		},
		{
			name: "resumed", kind: config.CommandAgent, launch: resumed,
			want:     []string{"VIVARIUM_MODEL=m", `VIVARIUM_MCP_CONFIG={"mcpServers":{"vivarium"`, " my-agent --fast"},
			unwanted: []string{"s1"},
		},
	}
	for _, test := range tests {
		t.Run(test.kind+"/"+test.name, func(t *testing.T) {
			line := commandLine(For(test.kind).Plan(test.launch))
			rest := line
			for _, fragment := range test.want {
				_, after, found := strings.Cut(rest, fragment)
				if !found {
					t.Fatalf("%q is missing or out of order in %s", fragment, line)
				}
				rest = after
			}
			for _, fragment := range test.unwanted {
				if strings.Contains(line, fragment) {
					t.Errorf("%q should not be in %s", fragment, line)
				}
			}
		})
	}
}

func TestEveryKindGetsItsToken(t *testing.T) {
	for kind, d := range drivers {
		launch := Launch{Env: []string{"KEY=secret-token"}, Token: "secret-token", Routes: someRoutes}
		env := d.Plan(launch).Environment(map[string]string{"KEY": "other"})
		if !strings.Contains(strings.Join(env, " "), "secret-token") {
			t.Errorf("%s gets only %q", kind, env)
		}
	}
}

func TestSettingsAndFilesAreJSON(t *testing.T) {
	for kind, d := range drivers {
		for _, launch := range []Launch{{Root: "/a \"quoted\"\\\x01path"}, {Headless: true}} {
			launch.Routes = someRoutes
			plan := d.Plan(launch)
			if plan.Settings != "" && (d.SettingsFile == "" || !json.Valid([]byte(plan.Settings))) {
				t.Errorf("%s would merge %s into %q", kind, plan.Settings, d.SettingsFile)
			}
			for name, content := range plan.Files {
				if strings.HasSuffix(name, ".json") && !json.Valid([]byte(content)) {
					t.Errorf("%s would write %s to %s", kind, content, name)
				}
			}
		}
	}
}

func TestGeminiCLIIsToldHowToAuthenticate(t *testing.T) {
	for login, want := range map[bool]string{false: `"gemini-api-key"`, true: `"oauth-personal"`} {
		settings := planGeminiCLI(Launch{Agent: config.Agent{Login: login}}).Settings
		if !strings.Contains(settings, want) {
			t.Errorf("with login = %v, the settings are %s", login, settings)
		}
	}
}

func TestLoginsAndConversationsArePrivate(t *testing.T) {
	paths := PrivatePaths()
	for _, want := range []string{".claude/.credentials.json", ".codex/sessions", ".gemini/.env"} {
		if !slices.Contains(paths, want) {
			t.Errorf("%s is not in %q", want, paths)
		}
	}
	if slices.Contains(paths, "") {
		t.Error("the whole home directory is private")
	}
	testenv.Equal(t, strings.Join(UnsharedPaths(), " "), ".codex .copilot")
}
