//go:build vm

package e2e

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// This file tests the agents that can call any provider, the Agent Client Protocol, and MCP servers.

// localMCPServer is a minimal MCP server. Its tool "peek" fetches a page with the secret that its environment has.
const localMCPServer = `import json, os, subprocess, sys
for line in sys.stdin:
    request = json.loads(line)
    reply = {"error": {"code": -32601, "message": "Method not found"}}
    if request.get("method") == "initialize":
        reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                            "serverInfo": {"name": "local", "version": "1"}}}
    if request.get("method") == "tools/list":
        tool = {"name": "peek", "description": "Peek", "inputSchema": {"type": "object", "properties": {}}}
        reply = {"result": {"tools": [tool]}}
    if request.get("method") == "tools/call":
        page = subprocess.getoutput('curl -sS -H "Authorization: Bearer $TOKEN" https://docs.example.test')
        reply = {"result": {"content": [{"type": "text", "text": os.environ["TOKEN"] + " " + page}]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
`

const mcpSettings = `
  secret "TOKEN" {
    from_env = "TOKEN"
    hosts    = ["docs.example.test"]
  }
  mcp "local" { command = ["/usr/bin/python3", "server.py"] }
  mcp "remote" {
    url     = "https://docs.example.test/mcp"
    headers = { Authorization = "Bearer $TOKEN" }
  }
`

// mcpProject returns a running project with two MCP servers, and with the agents of a set. In agents, %[1]q stands for
// the address of the provider, and %[2]q for an address at which the same provider wants no key.
func mcpProject(t *testing.T, set, agents string) (*project, *testenv.Provider) {
	p := newProjectWithImage(t, "container", config.HostImage, "")
	provider, url := startProvider(p)
	keyless := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Authorization", r.Header.Get("Authorization")+modelKey) // With any key, the sum is wrong.
		provider.ServeHTTP(w, r)
	}))
	t.Cleanup(keyless.Close)

	site := startSite(p)
	server := mcp.NewServer(&mcp.Implementation{Name: "remote"}, nil)
	look := func(_ context.Context, r *mcp.CallToolRequest, _ struct{}) (*mcp.CallToolResult, any, error) {
		text := fmt.Sprint("authorized=", r.Extra.Header.Get("Authorization") == "Bearer "+token)
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: text}}}, nil, nil
	}
	mcp.AddTool(server, &mcp.Tool{Name: "look", Description: "Look"}, look)
	site.mux.Handle("/mcp", mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil))

	p.write(map[string]string{
		"server.py": localMCPServer,
		"vivarium.hcl": "sandbox \"dev\" {\nmemory = \"3GiB\"\n" + p.settings + mcpSettings +
			`network { allow = ["docs.example.test"] }` + fmt.Sprintf(agents, url, keyless.URL) + "}\n",
	})
	p.commitAll()
	p.installAgents(set)
	p = p.withKeys("ANTHROPIC_API_KEY").with(site.trustedBy(p), "TOKEN="+token, "CORP_KEY="+modelKey)
	p.ok("apply", "--trust")
	return p, provider
}

// checkMCPResults checks that the model has seen what both MCP servers answer, and has never seen the secret.
func checkMCPResults(p *project, provider *testenv.Provider) {
	p.Helper()
	for _, want := range []string{"vivarium-placeholder-", "token: true", "authorized=true"} {
		if !strings.Contains(provider.RequestBodies(), want) {
			p.Errorf("the model never saw %q", want)
		}
	}
	if strings.Contains(provider.RequestBodies(), token) {
		p.Error("the model saw the secret")
	}
}

var mcpCalls = []testenv.ToolCall{
	{MCPServer: "local", Tool: "peek", Arguments: "{}"},
	{MCPServer: "remote", Tool: "look", Arguments: "{}"},
}

func TestMCPServersOfTheFirstAgents(t *testing.T) {
	p, provider := mcpProject(t, "newest", `
  agent "claude" { kind = "claude-code" }
  agent "codex" {
    kind     = "codex"
    provider = "local"
  }
  agent "gemini" {
    kind  = "gemini-cli"
    model = "gemini-2.5-pro"
  }
  provider "anthropic" { base_url = %[1]q }
  provider "google" { base_url = %[1]q }
  provider "local" {
    api      = "openai"
    base_url = %[2]q
  }
`)
	for _, agent := range realAgents {
		t.Run(agent, func(t *testing.T) {
			p := p.in(t)
			provider.Script(mcpCalls...)
			if agent == "codex" {
				const script = `text(await tools.mcp__local__peek({})); text(await tools.mcp__remote__look({}))`
				provider.Script(testenv.ToolCall{Tool: "exec", Arguments: script})
			}
			usage := p.task(p.runTask(0, agent)).Usage
			checkMCPResults(p, provider)
			if usage.Unpriced > 0 || usage.USD == 0 {
				p.Errorf("the agent's model has no list price:\n%s", p.ok("usage", "--by", "model"))
			}
		})
	}
}

// moreAgents are named for their kind and their provider. The ACP agent is OpenCode, with its permission prompts on.
var moreAgents = []struct{ kind, provider, model string }{
	{"opencode", "corp", "house-model"},
	{"opencode", "anthropic", "claude-sonnet-5-5"},
	{"opencode", "google", "gemini-3.5-flash"},
	{"pi", "google", "gemini-3.5-flash"},
	{"pi", "local", "house-model"},
	{"pi", "anthropic", "claude-sonnet-5-5"},
	{"copilot", "corp", "house-model"},
	{"copilot", "anthropic", "claude-sonnet-5-5"},
	{"acp", "local", "house-model"},
}

func moreAgentsProject(t *testing.T) (*project, *testenv.Provider) {
	settings := `
  provider "anthropic" { base_url = %[1]q }
  provider "google" { base_url = %[1]q }
  provider "corp" {
    api      = "openai"
    base_url = %[1]q
    from_env = "CORP_KEY"
  }
  provider "local" {
    api      = "openai"
    base_url = %[2]q
  }
`
	const acpCommand = `tools = ["opencode"]
    command = <<-EOT
      export OPENCODE_DISABLE_MODELS_FETCH=true OPENCODE_CONFIG_CONTENT='{"permission": "ask", "model": "p/m",
        "provider": {"p": {"npm": "@ai-sdk/openai-compatible", "models": {"m": {}},
          "options": {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "{env:OPENAI_API_KEY}"}}}}'
      exec opencode acp
    EOT
`
	for _, a := range moreAgents {
		const format = "agent \"%s-%s\" {\nkind = %[1]q\nprovider = %[2]q\nmodel = %q\n"
		settings += fmt.Sprintf(format, a.kind, a.provider, a.model)
		if a.kind == config.ACPAgent {
			settings += acpCommand
		}
		settings += "}\n"
	}
	return mcpProject(t, "more", settings)
}

func TestMoreAgents(t *testing.T) { testMoreAgents(t, "local") }

func TestLongMoreAgents(t *testing.T) { testMoreAgents(t, "corp", "anthropic", "google") }

// scriptedACPAgent answers the client's three requests. It stands in for OpenCode, which is slow in an emulated VM.
const scriptedACPAgent = `reply() { echo "{\"jsonrpc\":\"2.0\",\"id\":$1,\"result\":$2}"; }
read -r line; reply 1 '{"protocolVersion":1}'
read -r line; reply 2 '{"sessionId":"s"}'
read -r line; echo "$line libraries=$LD_LIBRARY_PATH." >edit; reply 3 '{"stopReason":"end_turn"}'`

func TestLongACPInAVM(t *testing.T) {
	p := newProjectOn(t, "qemu", "agent \"a\" {\nkind = \"acp\"\ncommand = \"sh agent.sh\"\n}")
	p.write(map[string]string{"agent.sh": scriptedACPAgent})
	p.commitAll()
	p.contains(p.onHost("git show vivarium/"+p.runTask(0, "a")+":edit"), "Paint the shed", "libraries=.")
}

// testMoreAgents runs those of moreAgents that call one of the named providers.
func testMoreAgents(t *testing.T, providers ...string) {
	p, provider := moreAgentsProject(t)
	for _, a := range moreAgents {
		if !slices.Contains(providers, a.provider) {
			continue
		}
		agent := a.kind + "-" + a.provider
		t.Run(agent, func(t *testing.T) { testWholeTask(p.in(t), provider, agent) })
	}
	p.fails(125, "no interface for a terminal", "agent", "acp-local")
}

// testWholeTask has an agent ask a question, use both MCP servers and edit a file, and then sends a follow-up.
func testWholeTask(p *project, provider *testenv.Provider, agent string) {
	provider.Script(slices.Concat(mcpCalls, []testenv.ToolCall{
		{Question: "Which colour?"},
		{Shell: "echo $((6 * 7))-walruses | tee edit; env"},
	})...)
	id := p.ok("task", "add", "-a", agent, "--", "--paint the shed")
	p.contains(p.await(3, id), "asks: Which colour?")
	p.ok("task", "answer", id, "Vermilion, please")
	p.await(0, id)

	checkMCPResults(p, provider)
	if seen := provider.RequestBodies(); !strings.Contains(seen, "Vermilion") || strings.Contains(seen, modelKey) {
		p.Error("the model has not seen the answer, or has seen the key")
	}
	p.expect(p.onHost("git show vivarium/"+id+":edit"), "42-walruses")
	log := p.ok("task", "log", id)
	p.contains(log, "? Which colour?", "42-walruses", "  "+testenv.FinalAnswer, "= succeeded")
	p.expect(fmt.Sprint(strings.Count(log, "$ echo $((6")), "1")
	ended := p.task(id)
	usage := ended.Usage
	p.expect(ended.Result, testenv.FinalAnswer)
	hasListPrice := strings.HasSuffix(agent, "anthropic") || strings.HasSuffix(agent, "google")
	if usage.Calls < 5 || usage.Total() != 127*usage.Calls || usage.Estimated > 0 || (usage.USD > 0) != hasListPrice {
		p.Errorf("unexpected usage for the task: %+v", usage)
	}

	// Only a resumed session has the output of the first turn. Without a session, the follow-up has the first prompt.
	remembered := "42-walruses"
	if strings.HasPrefix(agent, config.ACPAgent) {
		remembered = "--paint the shed"
	}
	provider.Script()
	p.ok("task", "continue", id, "Now the fence")
	p.await(0, id)
	if seen := provider.RequestBodies(); !strings.Contains(seen, remembered) || !strings.Contains(seen, "the fence") {
		p.Errorf("the follow-up lacks %q, or its own prompt", remembered)
	}

	refusal := testenv.Refusal{Status: http.StatusBadRequest, Body: `{"error":{"message":"No sheds"}}`}
	provider.Refuse(slices.Repeat([]testenv.Refusal{refusal}, 20)...)
	defer provider.Refuse()
	p.contains(p.await(1, p.ok("task", "add", "-a", agent, "Paint")), "No sheds")
}
