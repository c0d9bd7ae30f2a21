package keeperclient

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A keeper keeps running when vivarium is upgraded, so a command may meet a keeper of the first release. This file
// talks to such a keeper, which has no HTTP API and hangs up on an HTTP request.
//
// In the old protocol, each connection carries one request, as a message of package proto. The keeper answers at once.
// For a slow request, it answers a second time when the request is done.

// legacyVersion is the only protocol version that a keeper of the first release accepts.
const legacyVersion = 5

// A legacyRequest with no field set asks for the status.
type legacyRequest struct {
	Version int `json:"version"`
	// Exec.Dirs has a single entry, which is a directory on the host.
	Exec         *proto.Exec             `json:"exec,omitempty"`
	InHome       bool                    `json:"in_home,omitempty"`
	Unrecorded   bool                    `json:"unrecorded,omitempty"`
	Agent        *legacyAgent            `json:"agent,omitempty"`
	Update       *state.Applied          `json:"update,omitempty"`
	Secrets      runner.Secrets          `json:"secrets,omitempty"`
	Keys         secret.Keys             `json:"keys,omitempty"`
	Dial         *proto.Request          `json:"dial,omitempty"`
	Pause        *keeperapi.DrainRequest `json:"pause,omitempty"`
	EndPrograms  bool                    `json:"end_programs,omitempty"`
	Destinations bool                    `json:"destinations,omitempty"`
}

type legacyAgent struct {
	Name    string `json:"name"`
	ForTask bool   `json:"for_task,omitempty"`
	Attach  bool   `json:"attach,omitempty"`
}

type legacyResponse struct {
	Error        string               `json:"error"`
	Hint         string               `json:"hint"`
	Status       keeperapi.Status     `json:"status"`
	Destinations []runner.Destination `json:"destinations"`
}

func (legacyRequest) Message()  {}
func (legacyResponse) Message() {}

// failure returns the response's error, with the given code, or nil.
func (r legacyResponse) failure(code keeperapi.Code) error {
	if r.Error == "" {
		return nil
	}
	return (&keeperapi.Error{Code: code, Message: r.Error, Hint: r.Hint}).Decode()
}

// A legacyKeeper is a client for a keeper of the first release.
type legacyKeeper struct{ dir state.Dir }

func (k legacyKeeper) status() (keeperapi.Status, error) {
	conn, response, err := k.open(legacyRequest{})
	if err != nil {
		return keeperapi.Status{}, err
	}
	return response.Status, conn.Close()
}

// checkIdle judges from the keeper's status, because the old protocol has no way to ask whether the keeper is idle
// without also draining it.
func (k legacyKeeper) checkIdle() error {
	status, err := k.status()
	switch {
	case err != nil:
		return err
	case status.Tasks > 0 || len(status.Agents) > 0 || status.Pool.InUse > 0:
		return keeperapi.NewError(keeperapi.CodeBusy, fmt.Errorf("it is busy (%s)", status.Activity()))
	default:
		return nil
	}
}

func (k legacyKeeper) drain(ctx context.Context, force bool) (resume func(), err error) {
	// The old protocol calls a drain a pause. It lasts until the connection is closed.
	conn, err := k.await(ctx, legacyRequest{Pause: &keeperapi.DrainRequest{Force: force}}, keeperapi.CodeBusy)
	if err != nil {
		return nil, err
	}
	return func() { _ = conn.Close() }, nil
}

func (k legacyKeeper) update(update keeperapi.UpdateRequest) (keeperapi.Status, error) {
	if hasNewerSettings(update.Applied.Sandbox) {
		return keeperapi.Status{}, ErrOldKeeper
	}
	response, err := k.call(legacyRequest{Update: update.Applied, Secrets: update.Secrets, Keys: update.Keys})
	return response.Status, err
}

// hasNewerSettings reports whether a sandbox has settings that an old keeper would silently ignore. For example, that
// keeper would let a task succeed without running the verify command, and would leave a provider's hosted tools on.
func hasNewerSettings(sandbox *config.Sandbox) bool {
	isNewerProvider := func(p config.Provider) bool { return p.NoHostedTools || !p.IsStandard() }
	isNewerAgent := func(a config.Agent) bool {
		oldKinds := []string{config.ClaudeCode, config.Codex, config.GeminiCLI, config.CommandAgent}
		hasBudgetedLogin := a.Login && a.Budget != config.Budget{}
		return a.Provider != "" || hasBudgetedLogin || !slices.Contains(oldKinds, a.Kind)
	}
	return sandbox.Verify != nil || sandbox.Notify != nil || sandbox.MCPServers != nil ||
		slices.ContainsFunc(sandbox.Providers, isNewerProvider) || slices.ContainsFunc(sandbox.Agents, isNewerAgent)
}

func (k legacyKeeper) checkAgent(check keeperapi.CheckAgentRequest) error {
	_, err := k.call(legacyRequest{Agent: &legacyAgent{Name: check.Name, ForTask: check.ForTask}, Keys: check.Keys})
	return err
}

// wakeScheduler makes the keeper read its task queue again. The old protocol has no request for waking the scheduler,
// but the keeper reads its queue after any request about an agent.
func (k legacyKeeper) wakeScheduler() error {
	_, err := k.call(legacyRequest{Agent: &legacyAgent{Attach: true}})
	return err
}

func (k legacyKeeper) destinations() ([]runner.Destination, error) {
	response, err := k.call(legacyRequest{Destinations: true})
	return response.Destinations, err
}

func (k legacyKeeper) endPrograms(ctx context.Context) error {
	conn, err := k.await(ctx, legacyRequest{EndPrograms: true}, keeperapi.CodeFailed)
	if err != nil {
		return err
	}
	_ = conn.Close()
	return nil
}

func (k legacyKeeper) dial(ctx context.Context, host string, port uint16) (*proto.Conn, error) {
	return k.await(ctx, legacyRequest{Dial: &proto.Request{DialHost: host, Dial: port}}, keeperapi.CodeFailed)
}

func (k legacyKeeper) exec(cmd keeperapi.Command) (*proto.Conn, error) {
	conn, _, err := k.openRunning(legacyExec(cmd))
	return conn, err
}

func (k legacyKeeper) runAgent(run keeperapi.RunAgentRequest) (*proto.Conn, error) {
	request := legacyExec(run.Command)
	request.Agent = &legacyAgent{Name: run.Name, Attach: run.Attach}
	conn, _, err := k.openRunning(request)
	return conn, err
}

func legacyExec(cmd keeperapi.Command) legacyRequest {
	return legacyRequest{
		InHome:     cmd.InHome,
		Unrecorded: cmd.Unrecorded,
		Exec: &proto.Exec{
			Args:     cmd.Args,
			Env:      slices.Concat(cmd.DefaultEnv, cmd.Env),
			Dirs:     []string{string(cmd.HostDir)},
			Root:     cmd.Root,
			Terminal: cmd.Terminal,
			Jail:     cmd.Jail,
		},
	}
}

// call makes a request that is answered once.
func (k legacyKeeper) call(request legacyRequest) (legacyResponse, error) {
	conn, response, err := k.openRunning(request)
	if err != nil {
		return response, err
	}
	return response, conn.Close()
}

// await makes a slow request, which is answered twice, and returns the open connection after the second answer. An
// error in that answer gets the given code.
func (k legacyKeeper) await(ctx context.Context, request legacyRequest, code keeperapi.Code) (*proto.Conn, error) {
	conn, _, err := k.openRunning(request)
	if err != nil {
		return nil, err
	}
	stopWatching := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stopWatching()

	var response legacyResponse
	receiveErr := conn.ReceiveMessage(&response)
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if err := errors.Join(receiveErr, response.failure(code)); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// openRunning is like open, but fails unless the sandbox is running.
func (k legacyKeeper) openRunning(request legacyRequest) (*proto.Conn, legacyResponse, error) {
	conn, response, err := k.open(request)
	if err == nil && !response.Status.Running() {
		_ = conn.Close()
		return nil, response, keeperapi.ErrNotRunning
	}
	return conn, response, err
}

// open sends a request, and returns the connection with the first answer.
func (k legacyKeeper) open(request legacyRequest) (*proto.Conn, legacyResponse, error) {
	socket, err := dialSocket(k.dir)
	if err != nil {
		return nil, legacyResponse{}, err
	}
	conn := proto.NewTrustedConn(socket)
	_ = socket.SetDeadline(time.Now().Add(keeperapi.ResponseTimeout))
	response, err := exchange(conn, request)
	if err != nil {
		_ = conn.Close()
		return nil, response, err
	}
	_ = socket.SetDeadline(time.Time{})
	return conn, response, nil
}

func exchange(conn *proto.Conn, request legacyRequest) (legacyResponse, error) {
	var response legacyResponse
	request.Version = legacyVersion
	_ = conn.SendMessage(request) // if sending fails, so does receiving
	err := conn.ReceiveMessage(&response)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return response, errUnresponsive
	}
	if err != nil {
		return response, keeperapi.ErrNotRunning
	}
	response.Status.LegacyKeeper = true
	return response, response.failure(keeperapi.CodeFailed)
}
