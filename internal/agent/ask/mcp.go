package ask

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

const (
	// maxMCPConnections is how many connections to the MCP server a task may have at once.
	maxMCPConnections = 8
	// maxMCPInput is how many bytes the MCP server reads from one connection.
	maxMCPInput = 4 << 20
)

// toolInput holds the arguments of the MCP tool "ask".
type toolInput struct {
	Question string `json:"question" jsonschema:"The question, with all that the user needs to know to answer it."`
}

// ServeMCP takes over a request's connection, and runs an MCP server on the raw stream. It does not use MCP's own HTTP
// transport, because over that transport the agents' clients would give up on a call that takes hours.
func (s *Server) ServeMCP(w http.ResponseWriter, r *http.Request) {
	session := s.authenticate(w, r)
	if session == nil {
		return
	}
	connections := session.mcpConnections.Add(1)
	defer session.mcpConnections.Add(-1)
	if connections > maxMCPConnections {
		http.Error(w, "this task has too many connections", http.StatusForbidden)
		return
	}

	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, "HTTP/1.0 200 OK\r\n\r\n") // On a broken connection, Run fails below.

	// A deadline in the past interrupts any read or write that is blocked when the session ends.
	stop := context.AfterFunc(session.ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	defer stop()

	transport := &mcp.IOTransport{Reader: io.NopCloser(io.LimitReader(buffered, maxMCPInput)), Writer: conn}
	_ = session.newMCPServer().Run(session.ctx, transport)
}

// newMCPServer returns an MCP server whose only tool asks the user a question.
func (s *session) newMCPServer() *mcp.Server {
	tool := &mcp.Tool{
		Name: "ask",
		Description: "Ask the user a question, and wait for the answer. " +
			"The user is away and may take hours, so ask only what you cannot find out or sensibly decide.",
	}
	handler := func(ctx context.Context, _ *mcp.CallToolRequest, input toolInput) (*mcp.CallToolResult, any, error) {
		answer, err := s.ask(ctx, input.Question)
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: answer}}}, nil, err
	}

	server := mcp.NewServer(&mcp.Implementation{Name: "vivarium"}, nil)
	mcp.AddTool(server, tool, handler)
	return server
}
