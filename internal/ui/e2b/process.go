package e2b

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file has the procedures for commands and terminals.

type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

type terminal struct {
	Size struct {
		Cols uint16 `json:"cols"`
		Rows uint16 `json:"rows"`
	} `json:"size"`
}

func (t terminal) windowSize() runner.WindowSize {
	return runner.WindowSize{Rows: t.Size.Rows, Columns: t.Size.Cols}
}

type startRequest struct {
	Process processConfig `json:"process"`
	PTY     *terminal     `json:"pty"`
	Tag     string        `json:"tag"`
	// Stdin says whether the process takes input. nil means true.
	Stdin *bool `json:"stdin"`
}

// A processRequest names a process, by its ID or by its tag.
type processRequest struct {
	Process struct {
		PID int    `json:"pid"`
		Tag string `json:"tag"`
	} `json:"process"`
}

func (r processRequest) find(c call) (*ondemand.Process, error) {
	processes := c.Processes()
	i := slices.IndexFunc(processes, func(p *ondemand.Process) bool {
		return p.PID == r.Process.PID || (p.Tag != "" && p.Tag == r.Process.Tag)
	})
	if i < 0 {
		name := cmp.Or(r.Process.Tag, fmt.Sprint(r.Process.PID))
		return nil, errkind.NotFound.Mark(fmt.Errorf("process %s is not running", name))
	}
	return processes[i], nil
}

type processResponse struct {
	Event processEvent `json:"event"`
}

type processEvent struct {
	Start     *startEvent `json:"start,omitempty"`
	Data      *dataEvent  `json:"data,omitempty"`
	End       *endEvent   `json:"end,omitempty"`
	KeepAlive *empty      `json:"keepalive,omitempty"`
}

type startEvent struct {
	PID int `json:"pid"`
}

type dataEvent struct {
	Stdout []byte `json:"stdout,omitempty"`
	Stderr []byte `json:"stderr,omitempty"`
	PTY    []byte `json:"pty,omitempty"`
}

type endEvent struct {
	ExitCode int    `json:"exitCode"`
	Exited   bool   `json:"exited"`
	Status   string `json:"status"`
	Error    string `json:"error,omitempty"`
}

// startProcess starts a process and streams its events. As in E2B, the process keeps running if the client disconnects,
// but the call's deadline still ends it.
func startProcess(ctx context.Context, c call, in *startRequest, send func(*processResponse) error) error {
	cmd := ondemand.Command{
		Args: append([]string{in.Process.Cmd}, in.Process.Args...), Env: in.Process.Envs, Dir: in.Process.Cwd, User: c.user,
	}
	if in.PTY != nil {
		cmd.Terminal = new(in.PTY.windowSize())
	}
	opts := ondemand.StartOptions{Tag: in.Tag, TakesInput: !isFalse(in.Stdin)}
	if deadline, hasDeadline := ctx.Deadline(); hasDeadline {
		opts.Timeout = max(time.Until(deadline), time.Millisecond) // A timeout of 0 would mean no limit.
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel() // This ends the listener, and not the process.
	listener, err := c.Start(ctx, cmd, opts)
	if err != nil {
		return err
	}
	return streamProcess(ctx, listener, send)
}

func connectToProcess(ctx context.Context, c call, in *processRequest, send func(*processResponse) error) error {
	process, err := in.find(c)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return streamProcess(ctx, process.Listen(ctx), send)
}

// streamProcess sends a process's ID, its output and its end.
func streamProcess(ctx context.Context, listener *ondemand.Listener, send func(*processResponse) error) error {
	keepAlive := time.NewTicker(keepAliveInterval)
	defer keepAlive.Stop()
	event := processEvent{Start: &startEvent{PID: listener.PID}}
	for {
		if err := send(&processResponse{Event: event}); err != nil {
			return err
		}
		if event.End != nil {
			return nil
		}
		select {
		case chunk := <-listener.Output:
			event = processEvent{Data: newDataEvent(chunk, listener.Terminal != nil)}
		case <-keepAlive.C:
			event = processEvent{KeepAlive: &empty{}}
		case <-listener.Done():
			status, err := listener.Result()
			if err != nil {
				return err
			}
			event = processEvent{End: newEndEvent(status, listener.LastSignal())}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func newDataEvent(chunk ondemand.Chunk, isTerminal bool) *dataEvent {
	switch {
	case isTerminal:
		return &dataEvent{PTY: chunk.Data}
	case chunk.IsStderr:
		return &dataEvent{Stderr: chunk.Data}
	}
	return &dataEvent{Stdout: chunk.Data}
}

// newEndEvent describes an exit status. sent is the last signal that a client sent to the process, or 0.
//
// If signal N kills a process, the guest reports the status 128+N. But a shell can also exit normally with that status,
// so the status counts as a kill only if a client has sent signal N.
func newEndEvent(status int, sent syscall.Signal) *endEvent {
	if sent != 0 && status == 128+int(sent) {
		description := "signal: " + sent.String()
		return &endEvent{ExitCode: -1, Status: description, Error: description}
	}
	event := &endEvent{ExitCode: status, Exited: true, Status: fmt.Sprint("exit status ", status)}
	if status != 0 {
		event.Error = event.Status
	}
	return event
}

type processList struct {
	Processes []processInfo `json:"processes,omitempty"`
}

type processInfo struct {
	Config processConfig `json:"config"`
	PID    int           `json:"pid"`
	Tag    string        `json:"tag,omitempty"`
}

func listProcesses(_ context.Context, c call, _ *empty) (*processList, error) {
	var list processList
	for _, p := range c.Processes() {
		// startProcess always puts the command first, so Args is not empty.
		config := processConfig{Cmd: p.Args[0], Args: p.Args[1:], Envs: p.Env, Cwd: p.Dir}
		list.Processes = append(list.Processes, processInfo{Config: config, PID: p.PID, Tag: p.Tag})
	}
	return &list, nil
}

type resizeRequest struct {
	processRequest
	PTY *terminal `json:"pty"`
}

func resizeTerminal(_ context.Context, c call, in *resizeRequest) (*empty, error) {
	process, err := in.find(c)
	if err != nil {
		return nil, err
	}
	if in.PTY == nil { // The request has no new size.
		return &empty{}, nil
	}
	return &empty{}, process.Resize(in.PTY.windowSize())
}

type processInput struct {
	Input struct {
		Stdin []byte `json:"stdin"`
		PTY   []byte `json:"pty"`
	} `json:"input"`
}

func (in processInput) writeTo(process *ondemand.Process) error {
	return process.Write(append(in.Input.Stdin, in.Input.PTY...)) // A client sets only one of the two.
}

type inputRequest struct {
	processRequest
	processInput
}

func sendInput(_ context.Context, c call, in *inputRequest) (*empty, error) {
	process, err := in.find(c)
	if err != nil {
		return nil, err
	}
	return &empty{}, in.writeTo(process)
}

type streamedInput struct {
	Start *processRequest `json:"start"`
	Data  *processInput   `json:"data"`
}

func streamInput(ctx context.Context, stream *connect.ClientStream[streamedInput]) (*connect.Response[empty], error) {
	var process *ondemand.Process
	for stream.Receive() {
		var err error
		switch message := stream.Msg(); {
		case message.Start != nil:
			process, err = message.Start.find(call{session: sessionOf(ctx)})
		case message.Data != nil && process == nil:
			err = badRequest("the stream must name its process first")
		case message.Data != nil:
			err = message.Data.writeTo(process)
		}
		if err != nil {
			return nil, connectError(err)
		}
	}
	return connect.NewResponse(&empty{}), stream.Err()
}

type signalRequest struct {
	processRequest
	// Signal is a name or a number.
	Signal any `json:"signal"`
}

func sendSignal(_ context.Context, c call, in *signalRequest) (*empty, error) {
	process, err := in.find(c)
	if err != nil {
		return nil, err
	}
	switch fmt.Sprint(in.Signal) {
	case "SIGNAL_SIGKILL", "9":
		return &empty{}, process.Signal(syscall.SIGKILL)
	case "SIGNAL_SIGTERM", "15":
		return &empty{}, process.Signal(syscall.SIGTERM)
	}
	return nil, badRequest("the signal must be SIGTERM or SIGKILL")
}

func closeStdin(_ context.Context, c call, in *processRequest) (*empty, error) {
	process, err := in.find(c)
	if err != nil {
		return nil, err
	}
	return &empty{}, process.CloseInput()
}
