// Package acpclient gives one prompt to an agent that speaks the Agent Client Protocol (ACP). It reads the prompt from
// standard input and prints one JSON event on each line, so the host can treat the agent like any other.
//
// The client runs in the guest, beside the agent. The protocol lets an agent send any number of requests, so if the
// client ran on the host, a hostile agent could exhaust the host's memory.
package acpclient

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	acp "github.com/coder/acp-go-sdk"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// An event is one line of the client's output. Each event has one field set.
type event struct {
	// Session is the ID with which the conversation can be resumed.
	Session string `json:"session,omitempty"`
	// Update is the "update" of one of the agent's session/update notifications.
	Update json.RawMessage `json:"update,omitempty"`
	// Failure says why the agent did not finish the prompt.
	Failure string `json:"failure,omitempty"`
}

type client struct {
	launch proto.ACPLaunch
	conn   *acp.Connection
	// prompted is set just before the prompt is sent, and only later updates are printed. An agent that resumes a session
	// first repeats the old conversation as updates, which the task's transcript already has.
	prompted atomic.Bool

	outputMu sync.Mutex
	output   io.Writer
}

// Run starts an agent in the current directory, and returns once the agent has answered the prompt and ended.
// launch.Command must not be empty.
func Run(ctx context.Context, launch proto.ACPLaunch, prompt string, output io.Writer) error {
	c := &client{launch: launch, output: output}
	err := c.run(ctx, prompt)
	if err != nil {
		c.print(event{Failure: err.Error()})
	}
	return err
}

func (c *client) run(ctx context.Context, prompt string) error {
	// An agent should exit by itself when its input is closed, but may first have to save its session. It therefore gets
	// gracePeriod before SIGTERM, and the same time again before SIGKILL.
	const gracePeriod = 3 * time.Second
	agentCtx, stopAgent := context.WithCancel(ctx)
	defer stopAgent()
	agent := exec.CommandContext(agentCtx, c.launch.Command[0], c.launch.Command[1:]...)
	agent.Stderr = os.Stderr
	agent.Cancel = func() error { return agent.Process.Signal(syscall.SIGTERM) }
	agent.WaitDelay = gracePeriod
	toAgent, inputErr := agent.StdinPipe()
	fromAgent, outputErr := agent.StdoutPipe()
	if err := errors.Join(inputErr, outputErr); err != nil {
		return err
	}
	if err := agent.Start(); err != nil {
		return err
	}

	// The ACP SDK does not read the agent's output directly. It reads only what routeOutput passes on through this pipe.
	sdkInput, toSDK := io.Pipe()
	go func() {
		err := c.routeOutput(fromAgent, toSDK)
		// If the SDK sees the agent's last answer and the end of its output at once, it may report only the end. So the pipe
		// to the SDK is closed a second later.
		time.AfterFunc(time.Second, func() { toSDK.CloseWithError(err) })
	}()
	c.conn = acp.NewConnection(answerRequest, toAgent, sdkInput)
	err := c.converse(ctx, prompt)

	_ = toAgent.Close()
	time.AfterFunc(gracePeriod, stopAgent)
	exitErr := agent.Wait()
	agentFailedByItself := exitErr != nil && agentCtx.Err() == nil
	if err != nil && agentFailedByItself {
		return fmt.Errorf("%w; the agent ended with %w", err, exitErr)
	}
	return err
}

// routeOutput reads the agent's output line by line. It prints an update as an event, copies a line that is not JSON to
// standard error, and passes every other message to the SDK's connection. Updates bypass the SDK, because the SDK would
// queue them, and would drop the connection if the agent printed them faster than the host reads them.
func (c *client) routeOutput(fromAgent io.Reader, toConnection io.Writer) error {
	lines := bufio.NewReader(fromAgent)
	for {
		// If the last line has no line break, it comes together with an error. Handle the line first: the next read returns
		// the error again, with no data.
		line, readErr := lines.ReadBytes('\n')
		if len(line) == 0 {
			return readErr
		}
		if readErr != nil {
			line = append(line, '\n')
		}

		if !json.Valid(line) {
			_, _ = os.Stderr.Write(line)
			continue
		}
		var message struct {
			Method string
			Params struct{ Update json.RawMessage }
		}
		decodeErr := json.Unmarshal(line, &message)
		if isUpdate := decodeErr == nil && message.Method == acp.ClientMethodSessionUpdate; isUpdate {
			if c.prompted.Load() {
				c.print(event{Update: message.Params.Update})
			}
			continue
		}
		if _, err := toConnection.Write(line); err != nil {
			return err
		}
	}
}

func (c *client) print(e event) {
	c.outputMu.Lock()
	defer c.outputMu.Unlock()
	_ = json.NewEncoder(c.output).Encode(e) // If the host has stopped reading, there is nobody to tell.
}

// converse opens a session, and waits for the agent's answer to the prompt.
func (c *client) converse(ctx context.Context, prompt string) error {
	hello := acp.InitializeRequest{ProtocolVersion: acp.ProtocolVersionNumber}
	answerToHello, err := acp.SendRequest[acp.InitializeResponse](c.conn, ctx, acp.AgentMethodInitialize, hello)
	if err != nil {
		return fmt.Errorf("greeting the agent over ACP: %w", err)
	}
	session, err := c.openSession(ctx, answerToHello.AgentCapabilities)
	if err != nil {
		return fmt.Errorf("opening the agent's session: %w", err)
	}
	c.print(event{Session: string(session)})

	c.prompted.Store(true)
	request := acp.PromptRequest{SessionId: session, Prompt: []acp.ContentBlock{acp.TextBlock(prompt)}}
	answer, err := acp.SendRequest[acp.PromptResponse](c.conn, ctx, acp.AgentMethodSessionPrompt, request)
	if refusal, ok := errors.AsType[*acp.RequestError](err); ok {
		return errors.New(refusal.Message) // refusal.Error() would return JSON, which is hard to read.
	}
	if err != nil {
		return err
	}
	if answer.StopReason != acp.StopReasonEndTurn {
		return fmt.Errorf("the agent stopped early, with the reason %q", answer.StopReason)
	}
	return nil
}

func (c *client) openSession(ctx context.Context, capabilities acp.AgentCapabilities) (acp.SessionId, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	servers, err := c.mcpServers(capabilities.McpCapabilities)
	if err != nil {
		return "", err
	}

	if c.launch.Resume != "" {
		request := acp.LoadSessionRequest{SessionId: acp.SessionId(c.launch.Resume), Cwd: dir, McpServers: servers}
		return request.SessionId, c.conn.SendRequestNoResult(ctx, acp.AgentMethodSessionLoad, request)
	}
	request := acp.NewSessionRequest{Cwd: dir, McpServers: servers}
	opened, err := acp.SendRequest[acp.NewSessionResponse](c.conn, ctx, acp.AgentMethodSessionNew, request)
	return opened.SessionId, err
}

// mcpServers converts c.launch.MCPServers to ACP's types. Each server has either a URL or a command, and a command gets
// this process's whole environment.
func (c *client) mcpServers(capabilities acp.McpCapabilities) ([]acp.McpServer, error) {
	env := []acp.EnvVariable{}
	for _, entry := range os.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		env = append(env, acp.EnvVariable{Name: name, Value: value})
	}

	servers := []acp.McpServer{}
	for _, server := range c.launch.MCPServers {
		if server.URL == "" {
			stdio := acp.McpServerStdio{Name: server.Name, Command: server.Command[0], Args: server.Command[1:], Env: env}
			servers = append(servers, acp.McpServer{Stdio: &stdio})
			continue
		}
		if !capabilities.Http {
			return nil, fmt.Errorf("the agent cannot reach an MCP server by its URL, so give mcp %q a command", server.Name)
		}
		remote := acp.McpServerHttpInline{Type: "http", Name: server.Name, Url: server.URL, Headers: []acp.HttpHeader{}}
		for name, value := range server.Headers {
			remote.Headers = append(remote.Headers, acp.HttpHeader{Name: name, Value: value})
		}
		servers = append(servers, acp.McpServer{Http: &remote})
	}
	return servers, nil
}

// answerRequest grants every request for permission, because the sandbox is what limits the agent. It answers any other
// request with "method not found".
func answerRequest(_ context.Context, method string, params json.RawMessage) (any, *acp.RequestError) {
	if method != acp.ClientMethodSessionRequestPermission {
		return nil, acp.NewMethodNotFound(method)
	}
	var request struct{ Options []acp.PermissionOption }
	if err := json.Unmarshal(params, &request); err != nil {
		return nil, acp.NewInvalidParams(err.Error())
	}

	for _, option := range request.Options {
		if option.Kind == acp.PermissionOptionKindAllowOnce || option.Kind == acp.PermissionOptionKindAllowAlways {
			return acp.RequestPermissionResponse{Outcome: acp.NewRequestPermissionOutcomeSelected(option.OptionId)}, nil
		}
	}
	return acp.RequestPermissionResponse{Outcome: acp.NewRequestPermissionOutcomeCancelled()}, nil
}
