package ondemand

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Process is a command that runs whether or not a client is listening to it.
type Process struct {
	Command
	// PID is the process ID in the guest, as the guest has reported it. It is 0 until the process has started.
	PID int
	// Tag is a name that the client has chosen, or "".
	Tag string

	// stdin is nil if the process takes no input.
	stdin      *io.PipeWriter
	signals    chan syscall.Signal
	resizes    chan runner.WindowSize
	lastSignal atomic.Int32
	// done is closed once status and err are set.
	done   chan struct{}
	status int
	err    error

	mu        sync.Mutex
	listeners []*Listener
}

type processTable struct {
	mu  sync.Mutex
	all []*Process
}

// StartOptions are the options of [Sandbox.Start].
type StartOptions struct {
	Tag string
	// TakesInput keeps the process's standard input open. A process with a terminal always takes input.
	TakesInput bool
	// Timeout, unless it is 0, is how long the process may run. A pause of the sandbox does not count.
	Timeout time.Duration
}

// Start starts a process. It returns a listener that gets the process's output from its start, until ctx is cancelled.
func (s *Sandbox) Start(ctx context.Context, cmd Command, opts StartOptions) (*Listener, error) {
	p := &Process{
		Command: cmd, Tag: opts.Tag,
		signals: make(chan syscall.Signal), resizes: make(chan runner.WindowSize), done: make(chan struct{}),
	}
	listener := p.Listen(ctx)
	started := make(chan struct{})
	go s.run(p, opts, started)

	select {
	case <-started:
		return listener, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-p.done:
	}
	if p.PID != 0 { // The process did start, and ended so quickly that the select saw p.done as well as started.
		return listener, nil
	}
	if errors.Is(p.err, ErrGone) || errors.Is(p.err, context.DeadlineExceeded) {
		return nil, p.err
	}
	return nil, errkind.BadRequest.Mark(p.err)
}

// run runs a process to its end. It closes started once the process has an ID and is listed.
func (s *Sandbox) run(p *Process, opts StartOptions, started chan<- struct{}) {
	ctx, cancel := context.WithCancelCause(s.ctx)
	defer cancel(nil)
	if opts.Timeout > 0 {
		go s.afterRunningFor(ctx, opts.Timeout, func() { cancel(context.DeadlineExceeded) })
	}
	var startupOutput termtext.Ring
	stdio := runner.Stdio{
		Stdout:  outputWriter{process: p, startupOutput: &startupOutput, ended: ctx.Done()},
		Stderr:  outputWriter{process: p, startupOutput: &startupOutput, ended: ctx.Done(), isStderr: true},
		Signals: p.signals,
		Resizes: p.resizes,
		Started: func(pid int) {
			p.PID = max(pid, 1) // The guest may report any number, but 0 would mean that the process has not started.
			s.processes.add(p)
			close(started)
		},
	}
	if opts.TakesInput || p.Terminal != nil {
		reader, writer := io.Pipe()
		defer reader.Close()
		stdio.Stdin, p.stdin = reader, writer
	}

	p.status, p.err = s.Exec(ctx, p.Command, stdio)
	if p.err != nil && errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
		p.err = fmt.Errorf("the command has run for its whole timeout: %w", context.DeadlineExceeded)
	}
	if p.PID == 0 && p.err == nil {
		p.err = errors.New(cmp.Or(startupOutput.Tail(1), "the command did not start"))
	}
	s.processes.remove(p)
	close(p.done)
}

func (t *processTable) add(p *Process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.all = append(t.all, p)
}

func (t *processTable) remove(p *Process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.all = slices.DeleteFunc(t.all, func(other *Process) bool { return other == p })
}

// Processes returns the processes that [Sandbox.Start] has started, and that still run.
func (s *Sandbox) Processes() []*Process {
	s.processes.mu.Lock()
	defer s.processes.mu.Unlock()
	return slices.Clone(s.processes.all)
}

var errEnded = errkind.NotFound.Mark(errors.New("the process has ended"))

// Write sends input to the process. It returns when the guest has room for the input.
func (p *Process) Write(input []byte) error {
	if p.stdin == nil {
		return errkind.BadRequest.Mark(errors.New("the process was started without standard input"))
	}
	if _, err := p.stdin.Write(input); err != nil {
		return errkind.BadRequest.Mark(errors.New("the process's standard input is closed"))
	}
	return nil
}

// CloseInput closes the process's standard input.
func (p *Process) CloseInput() error {
	if p.Terminal != nil {
		return errkind.BadRequest.Mark(errors.New("a terminal's input cannot be closed; send it Ctrl-D"))
	}
	if p.stdin == nil {
		return nil
	}
	return p.stdin.Close()
}

// Signal sends a signal to the process's group. After SIGKILL, it waits a moment for the process to end.
func (p *Process) Signal(signal syscall.Signal) error {
	const killTimeout = 2 * time.Second
	p.lastSignal.Store(int32(signal))
	select {
	case p.signals <- signal:
	case <-p.done:
		return errEnded
	}
	if signal == syscall.SIGKILL {
		select {
		case <-p.done:
		case <-time.After(killTimeout): // p.done stays open while a listener is not reading its output.
		}
	}
	return nil
}

// LastSignal returns the signal that was last passed to [Process.Signal], or 0.
func (p *Process) LastSignal() syscall.Signal { return syscall.Signal(p.lastSignal.Load()) }

// Resize changes the size of the process's terminal.
func (p *Process) Resize(size runner.WindowSize) error {
	select {
	case p.resizes <- size:
		return nil
	case <-p.done:
		return errEnded
	}
}

// A Listener gets a process's output. Each write of the process blocks until every listener has received it, so the
// host buffers almost nothing. Output that comes while there is no listener is lost.
type Listener struct {
	*Process
	Output chan Chunk
	ctx    context.Context
}

// A Chunk is a piece of a process's output.
type Chunk struct {
	Data     []byte
	IsStderr bool
}

// Listen returns a listener that lasts until ctx is cancelled.
func (p *Process) Listen(ctx context.Context) *Listener {
	listener := &Listener{Process: p, Output: make(chan Chunk), ctx: ctx}
	p.mu.Lock()
	defer p.mu.Unlock()
	isGone := func(other *Listener) bool { return other.ctx.Err() != nil }
	// The slice is cloned, because outputWriter.Write may be ranging over it without the lock.
	p.listeners = append(slices.DeleteFunc(slices.Clone(p.listeners), isGone), listener)
	return listener
}

// Done returns a channel that is closed when the process has ended, and its listeners have all its output.
func (p *Process) Done() <-chan struct{} { return p.done }

// Result returns the process's exit status. Call it only after [Process.Done].
func (p *Process) Result() (int, error) { return p.status, p.err }

// An outputWriter gives one of a process's streams to the listeners.
type outputWriter struct {
	process  *Process
	isStderr bool
	// startupOutput gets any output from before the process has started. Such output explains a failure to start.
	startupOutput io.Writer
	// ended is closed when the process times out or its sandbox ends. Write then stops waiting for listeners.
	ended <-chan struct{}
}

func (w outputWriter) Write(data []byte) (int, error) {
	if w.process.PID == 0 {
		return w.startupOutput.Write(data)
	}
	w.process.mu.Lock()
	listeners := w.process.listeners
	w.process.mu.Unlock()

	if len(data) == 0 {
		return 0, nil
	}
	chunk := Chunk{Data: bytes.Clone(data), IsStderr: w.isStderr}
	for _, listener := range listeners {
		select {
		case listener.Output <- chunk:
		case <-listener.ctx.Done():
		case <-w.ended:
		}
	}
	return len(data), nil
}
