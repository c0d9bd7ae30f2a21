//go:build vm

package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// TestSettingsOfRealAgents checks that the real agents obey the settings that vivarium gives them.
// The result does not depend on the backend, so the test uses the fastest backend, a container.
func TestSettingsOfRealAgents(t *testing.T) {
	p := newProjectWithImage(t, "container", config.HostImage, "")
	provider, url := startProvider(p)
	p.configure(fmt.Sprintf(`
  network { allow = ["docs.example.test"] }
  agent "claude" { kind = "claude-code" }
  agent "codex" { kind = "codex" }
  agent "gemini" {
    kind  = "gemini-cli"
    model = "gemini-2.5-pro"
  }
  agent "frugal-claude" {
    kind = "claude-code"
    budget { tokens = 1 }
  }
  agent "frugal-codex" {
    kind = "codex"
    budget { tokens = 1 }
  }
  provider "anthropic" { base_url = %[1]q }
  provider "openai" { base_url = %[1]q }
  provider "google" {
    base_url     = %[1]q
    from_command = "cat \"$HOME/key\""
  }
  agent "sh" {
    kind    = "command"
    command = ["sh"]
  }
`, url))
	p.write(map[string]string{"../home/key": modelKey})
	p.commitAll()
	p.installAgents("newest")
	p = p.withKeys("ANTHROPIC_API_KEY").with(startSite(p).trustedBy(p))
	p.ok("apply", "--trust")

	for _, test := range []struct {
		name string
		run  func(*project, *testenv.Provider)
	}{
		{"WebFetch", testWebFetch},
		{"web search", testCodexWebSearch},
		{"overload", testOverload},
		{"budget", testBudgetStopsRealAgents},
		{"background subagent", testBackgroundSubagent},
		{"expired key", testExpiredKey},
		{"diff over MCP", testDiffOverMCP},
		{"repository's settings", testRepositoryCannotRerouteClaude},
		{"verification", testFailuresGoBackToRealAgents},
		{"hosted tools", testWithoutHostedTools},
	} {
		t.Run(test.name, func(t *testing.T) {
			provider.Refuse()
			provider.Script()
			test.run(p.in(t), provider)
		})
	}
}

// runTask adds a task, waits for it, and returns its ID. `task wait` must exit with status.
func (p *project) runTask(status int, agent string) string {
	p.Helper()
	id := p.ok("task", "add", "-a", agent, "Paint the shed")
	p.await(status, id)
	return id
}

func testWebFetch(p *project, provider *testenv.Provider) {
	provider.Script(testenv.ToolCall{
		Tool:      "WebFetch",
		Arguments: `{"url":"https://docs.example.test/","prompt":"What does it say?"}`,
	})
	p.runTask(0, "claude")
	if !strings.Contains(provider.RequestBodies(), "token: false size: 0") {
		p.Errorf("the model never saw the page:\n%s", p.ok("net"))
	}
	if model := p.ok("audit", "--kind", "model"); strings.Contains(model, "refused") {
		p.Errorf("the gateway refused a request of Claude Code:\n%s", model)
	}
}

func testCodexWebSearch(p *project, provider *testenv.Provider) {
	provider.Script(testenv.ToolCall{
		Tool:      "exec",
		Arguments: `text(await tools.web__run({search_query: [{q: "walrus"}]}))`,
	})
	p.runTask(0, "codex")
	if !strings.Contains(provider.RequestBodies(), testenv.SearchResult) {
		p.Error("the model never saw the result of its search")
	}
}

func testFailuresGoBackToRealAgents(p *project, provider *testenv.Provider) {
	p.write(map[string]string{config.LocalFileName: "sandbox \"dev\" {\nverify {\ncommand = \"x\"\nretries = 1\n}\n}"})
	p.onHost("echo " + config.LocalFileName + " >>.git/info/exclude")
	p.contains(p.ok("apply"), "dev: updated")
	for _, agent := range realAgents {
		provider.Script(testenv.ToolCall{Shell: "echo $((6 * 7))-walruses"})
		p.await(1, p.ok("task", "add", "-a", agent, "--verify", "echo $((2 * 3))-seals; false", "Paint the shed"))

		// The request with the failure also has the output of the first try, which only the session can have supplied.
		bodies := strings.Split(provider.RequestBodies(), "\n")
		hasBoth := func(body string) bool { return strings.Contains(body, "6-seals") && strings.Contains(body, "42-wal") }
		if !slices.ContainsFunc(bodies, hasBoth) {
			p.Errorf("%s did not get the failure in its own session", agent)
		}
	}
	p.onHost("rm " + config.LocalFileName)
	p.ok("apply")
}

// testWithoutHostedTools turns the hosted tools of every provider off, and leaves them off.
func testWithoutHostedTools(p *project, provider *testenv.Provider) {
	const warning = "through the web search and web fetch of provider"
	p.contains(p.try("plan").err, warning)
	closed := strings.ReplaceAll(p.read(config.FileName), "base_url", "\nhosted_tools = false\nbase_url")
	p.write(map[string]string{config.FileName: strings.ReplaceAll(closed, `" }`+"\n  provider", "\"\n}\nprovider")})
	if planned := p.try("plan"); planned.status != 0 || strings.Contains(planned.err, warning) {
		p.Fatal(planned.err)
	}
	p.onHost("git commit -qam 'Turn hosted tools off'")
	p.ok("apply")

	for _, agent := range realAgents {
		provider.Script(testenv.ToolCall{Shell: "echo $((6 * 7))-walruses"})
		p.runTask(0, agent)
		p.contains(provider.RequestBodies(), "42-walruses")
		for _, tool := range []string{`"name":"WebSearch"`, "web__run", `"type":"web_search`} {
			if strings.Contains(provider.RequestBodies(), tool) {
				p.Errorf("%s still offers %s", agent, tool)
			}
		}
	}

	provider.Script()
	p.await(0, p.ok("task", "add", "-a", "sh", `curl -fsS -H "X-Api-Key: $ANTHROPIC_API_KEY" `+
		`-d '{"model":"m","tools":[{"type":"web_fetch_20250910"},{"name":"mine"}],"mcp_servers":[]}' `+
		`$ANTHROPIC_BASE_URL/v1/messages`))
	p.expect(provider.RequestBodies(), `{"model":"m","tools":[{"name":"mine"}]}`)
	p.ok("accept", "--all") // vivarium cannot tell that the commit above was not the guest's.
}

func testOverload(p *project, provider *testenv.Provider) {
	// With no help from vivarium, Claude Code gives up at the third "overloaded" response.
	overloaded := testenv.Refusal{
		Status: 529,
		Body:   `{"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}`,
	}
	provider.Refuse(overloaded, overloaded, overloaded)
	p.contains(p.ok("task", "log", p.runTask(0, "claude")), "529")

	// With no help from vivarium, Codex gives up at either of these two responses.
	provider.Refuse(
		testenv.Refusal{Status: http.StatusTooManyRequests, Body: `{"error":{"code":"rate_limit_exceeded"}}`},
		testenv.Refusal{
			Status: http.StatusOK,
			Body:   `{"type":"response.failed","response":{"usage":null,"error":{"code":"server_is_overloaded"}}}`,
		},
	)
	p.expect(fmt.Sprint(p.task(p.runTask(0, "codex")).Usage.Total()), "127")

	provider.Refuse(testenv.Refusal{
		Status: http.StatusServiceUnavailable,
		Body:   `{"error":{"code":503,"status":"UNAVAILABLE"}}`,
	})
	id := p.runTask(0, "gemini")
	p.contains(p.ok("audit", "--kind", "model", "--json"), `"task":"`+id+`","action":"delayed"`)
}

func testBudgetStopsRealAgents(p *project, provider *testenv.Provider) {
	for _, agent := range []string{"frugal-claude", "frugal-codex"} {
		provider.Script(testenv.ToolCall{Shell: "true"})
		ended := p.task(p.runTask(1, agent))
		p.expect(fmt.Sprint(ended.State, " ", ended.Usage.Calls), string(task.OverBudget)+" 1")
	}
}

func testBackgroundSubagent(p *project, provider *testenv.Provider) {
	// By default, Claude Code waits at most ten minutes for a background subagent. A test cannot outlast that limit,
	// so the subagent only reports which limit is in force.
	provider.Script(
		testenv.ToolCall{
			Tool: "Agent",
			Arguments: `{"description":"paint","prompt":"Paint it",` +
				`"subagent_type":"general-purpose","run_in_background":true}`,
		},
		testenv.ToolCall{Shell: "sleep 1; echo limit=$CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS > edit", InSubagent: true},
	)
	id := p.runTask(0, "claude")
	p.expect(p.onHost("git show vivarium/"+id+":edit"), "limit=0")
}

func testRepositoryCannotRerouteClaude(p *project, provider *testenv.Provider) {
	// Nothing listens on port 9 of the guest, so the task would fail if Claude Code obeyed these settings.
	const settings = `{"env":{"ANTHROPIC_BASE_URL":"http://127.0.0.1:9",` +
		`"ANTHROPIC_AUTH_TOKEN":"other","CLAUDE_CODE_MAX_RETRIES":"0"}}`
	p.write(map[string]string{".claude/settings.json": settings})
	p.runTask(0, "claude")
	p.contains(provider.RequestBodies(), "Paint the shed")
	p.onHost("rm -r .claude")
	p.ok("accept", "--all") // the task's branch now has a protected file
}

func testExpiredKey(p *project, _ *testenv.Provider) {
	const call = `curl -s -d '{}' -H "X-Goog-Api-Key: $GEMINI_API_KEY" ` +
		`$GOOGLE_GEMINI_BASE_URL/v1beta/models/m:streamGenerateContent`
	p.write(map[string]string{"../home/key": "expired"})
	p.ok("apply")
	p.write(map[string]string{"../home/key": modelKey})
	id := p.ok("task", "add", "-a", "sh", call)
	p.await(0, id)
	p.contains(p.task(id).Result, testenv.FinalAnswer)
}

func testDiffOverMCP(p *project, _ *testenv.Provider) {
	id := p.ok("task", "add", "-a", "sh", "seq 100000 > large; echo needle > small")
	p.await(0, id)
	client := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil)
	session, err := client.Connect(p.Context(), &mcp.CommandTransport{Command: p.command("mcp")}, nil)
	testenv.Must(p, err)
	defer session.Close()
	diff := func(path string) string {
		r, err := session.CallTool(p.Context(), &mcp.CallToolParams{
			Name:      "task_diff",
			Arguments: map[string]string{"id": id, "path": path},
		})
		testenv.Must(p, err)
		return r.Content[0].(*mcp.TextContent).Text
	}
	if all := diff(""); len(all) > 50_000 || !strings.Contains(all, `"next_offset"`) {
		p.Errorf("the diff has %d bytes, want a truncated diff with a next_offset", len(all))
	}
	p.contains(diff("small"), "+needle")
}
