package testenv

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync"

	"github.com/tidwall/gjson"
)

// A Provider is an HTTP handler that fakes the model APIs of Anthropic, OpenAI and Google. Each response reports 100
// input tokens, 20 cached tokens and 7 output tokens.
type Provider struct {
	// Key is the only API key that the provider accepts.
	Key string

	mu       sync.Mutex
	script   []ToolCall
	refusals []Refusal
	requests []string
}

// A ToolCall is one scripted turn of the model. Set one of Shell, Question and Tool.
type ToolCall struct {
	// Shell is a command line for the agent's shell tool.
	Shell string
	// Question goes to the user through vivarium's MCP server.
	Question string
	// MCPServer, if it is set, is the MCP server that has Tool.
	MCPServer string
	// Tool names any other tool of the agent. Arguments is JSON, or JavaScript for Codex's "exec" tool.
	Tool, Arguments string
	// InSubagent reserves the turn for a subagent of Claude Code. Until a subagent sends a request, the model answers
	// with [FinalAnswer].
	InSubagent bool
}

// A Refusal is the provider's response to a request that it does not serve.
type Refusal struct {
	// Status is the HTTP status. If Status is 200, Body is sent as the only event of a stream.
	Status int
	Body   string
}

// SearchResult is the result of every web search.
const SearchResult = "The walrus is a pinniped."

// FinalAnswer is the model's answer once its script has run out.
const FinalAnswer = "All is done."

// Script sets the model's next turns, and forgets the requests received so far.
func (p *Provider) Script(calls ...ToolCall) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.script = calls
	p.requests = nil
}

// Refuse makes the provider answer its next requests with these refusals, in order.
func (p *Provider) Refuse(refusals ...Refusal) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusals = refusals
}

// RequestBodies returns the bodies of the requests received since the last call of [Provider.Script].
func (p *Provider) RequestBodies() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return strings.Join(p.requests, "\n")
}

// ServeHTTP answers a request to any of the three APIs.
func (p *Provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	if keyOf(r) != p.Key {
		http.Error(w, `{"error":{"message":"wrong key"}}`, http.StatusUnauthorized)
		return
	}
	refusal, refused := p.nextRefusal()
	if refused {
		writeRefusal(w, refusal)
		return
	}

	switch {
	case r.URL.Path == "/v1/messages":
		writeEvents(w, anthropicEvents(body, p.nextTurn(r, body, toolsOffered(body, claudeCodeTools))))
	case r.URL.Path == "/v1/responses":
		writeEvents(w, openAIEvents(body, p.nextTurn(r, body, toolsOffered(body, codexTools))))
	case r.URL.Path == "/v1/chat/completions":
		writeEvents(w, chatEvents(body, p.nextTurn(r, body, toolsOffered(body, agentTools{}))))
	case r.URL.Path == "/v1/alpha/search":
		w.Header().Set("Content-Type", "application/json")
		_, _ = fmt.Fprintf(w, `{"output":%q,"encrypted_output":"opaque"}`, SearchResult)
	case strings.HasSuffix(r.URL.Path, ":streamGenerateContent"):
		writeEvents(w, googleEvents(p.nextTurn(r, body, toolsOffered(body, geminiTools))))
	default:
		http.NotFound(w, r)
	}
}

// keyOf returns a request's API key. It concatenates all the headers that can carry a key, so a request with a key in
// two headers matches no valid key, and is refused.
func keyOf(r *http.Request) string {
	bearer := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	return r.Header.Get("X-Api-Key") + r.Header.Get("X-Goog-Api-Key") + bearer
}

// nextRefusal removes the next refusal from the queue. It returns false if the queue is empty.
func (p *Provider) nextRefusal() (Refusal, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()

	if len(p.refusals) == 0 {
		return Refusal{}, false
	}
	refusal := p.refusals[0]
	p.refusals = p.refusals[1:]
	return refusal, true
}

// agentTools holds the names that one agent gives to the tools behind [ToolCall.Shell] and [ToolCall.Question].
type agentTools struct {
	shell         string
	shellArgument string
	ask           string
}

var (
	claudeCodeTools = agentTools{shell: "Bash", shellArgument: "command", ask: "mcp__vivarium__ask"}
	codexTools      = agentTools{shell: "exec_command", shellArgument: "cmd", ask: "ask"}
	geminiTools     = agentTools{shell: "run_shell_command", shellArgument: "command", ask: "mcp_vivarium_ask"}
)

// toolsOffered returns the tool names of the agent that has sent a request. Third-party agents all call their shell
// tool "bash". Any other request is taken to come from the API vendor's own agent, such as Claude Code for Anthropic's
// API, whose names are vendorTools.
func toolsOffered(body []byte, vendorTools agentTools) agentTools {
	if !strings.Contains(string(body), `"name":"bash"`) {
		return vendorTools
	}
	return agentTools{shell: "bash", shellArgument: "command", ask: mcpToolName(body, "vivarium", "ask")}
}

// mcpToolName returns the name under which a request offers a tool of an MCP server, or "" if it does not.
func mcpToolName(body []byte, server, tool string) string {
	match := regexp.MustCompile(`"name":"((mcp_+)?` + server + `[-_]+` + tool + `)"`).FindSubmatch(body)
	if match == nil {
		return ""
	}
	return string(match[1])
}

// A turn is the model's answer to one request.
type turn struct {
	// id is the number of the request since the script was set.
	id int
	// tool is the tool to call. If tool is empty, the model answers with [FinalAnswer].
	tool      string
	arguments string
}

// nextTurn records a request, and returns the model's answer to it.
func (p *Provider) nextTurn(r *http.Request, body []byte, tools agentTools) turn {
	p.mu.Lock()
	defer p.mu.Unlock()

	p.requests = append(p.requests, string(body))
	id := len(p.requests)
	if len(p.script) == 0 || !offersTools(body) {
		return turn{id: id}
	}
	call := p.script[0]
	if call.InSubagent && r.Header.Get("X-Claude-Code-Agent-Id") == "" {
		return turn{id: id}
	}

	p.script = p.script[1:]
	switch {
	case call.MCPServer != "":
		return turn{id: id, tool: mcpToolName(body, call.MCPServer, call.Tool), arguments: call.Arguments}
	case call.Tool != "":
		return turn{id: id, tool: call.Tool, arguments: call.Arguments}
	case call.Question != "":
		return turn{id: id, tool: tools.ask, arguments: fmt.Sprintf(`{"question":%q}`, call.Question)}
	}
	arguments := map[string]string{tools.shellArgument: call.Shell}
	if isThirdPartyAgent := tools.shell == "bash"; isThirdPartyAgent {
		arguments["description"] = "Run a command"
	}
	encoded, _ := json.Marshal(arguments)
	return turn{id: id, tool: tools.shell, arguments: string(encoded)}
}

// offersTools reports whether a request offers the model any tool. An agent also sends requests for its own purposes,
// such as choosing a title, and offers no tool in those requests.
func offersTools(body []byte) bool {
	// A request to OpenAI's Responses API can also offer tools in an input item of the type "additional_tools".
	return gjson.GetBytes(body, "tools.0").Exists() || strings.Contains(string(body), "additional_tools")
}
