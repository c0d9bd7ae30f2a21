// Package term keeps the terminal of an interactive agent alive while no user is looking at it.
//
// A [Terminal] stands between the agent and the user's real terminal. The user can detach, and attach again later,
// perhaps from another window, which is then brought up to date.
package term

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Terminal is the input and output of one interactive agent. A viewer is a user's real terminal that is attached to
// the Terminal. There is at most one viewer at a time.
type Terminal struct {
	// ctx is the context for the agent's process, which outlives any viewer.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// keys carries what a viewer types to the command that is running.
	keys    chan []byte
	resizes chan runner.WindowSize

	// done is closed when the agent has ended. status and err are set before that.
	done   chan struct{}
	status int
	err    error

	mu     sync.Mutex
	screen screen
	// size is the last window size that the agent was given.
	size runner.WindowSize
	// viewer is the latest viewer, which may have left. It is nil until the first viewer attaches.
	viewer *viewer
}

// A viewer is one call of [Terminal.Attach].
type viewer struct {
	output chan []byte
	// detached is closed when the viewer leaves.
	detached <-chan struct{}
	// detach makes the viewer leave, and shows the cause to its user.
	detach context.CancelCauseFunc
}

// These errors say why a viewer has left. They are shown to the user as sentences.
//
//nolint:revive,staticcheck // sentences have capitals and full stops
var (
	errDetached  = errors.New("The agent goes on. `vivarium attach` returns to it.")
	errTakenOver = errors.New("Another terminal has attached to the agent.")
)

// New returns a Terminal of the given size that has no viewer yet.
func New(size runner.WindowSize) *Terminal {
	const maxPendingResizes = 16
	ctx, cancel := context.WithCancelCause(context.Background())
	return &Terminal{
		ctx:     ctx,
		cancel:  cancel,
		keys:    make(chan []byte),
		resizes: make(chan runner.WindowSize, maxPendingResizes),
		done:    make(chan struct{}),
		size:    size,
	}
}

// Context returns the context in which to run the agent. [Terminal.Stop] and [Terminal.Finish] cancel the context.
func (t *Terminal) Context() context.Context { return t.ctx }

// Stdio returns the streams for one command. The command's input ends when ctx is cancelled, so that the next command
// gets every key that is typed after that.
func (t *Terminal) Stdio(ctx context.Context) runner.Stdio {
	return runner.Stdio{Stdin: &keyReader{keys: t.keys, done: ctx.Done()}, Stdout: t, Stderr: t, Resizes: t.resizes}
}

// A keyReader reads from keys until done is closed.
type keyReader struct {
	keys   <-chan []byte
	done   <-chan struct{}
	unread []byte
}

func (r *keyReader) Read(p []byte) (int, error) {
	if len(r.unread) == 0 {
		select {
		case r.unread = <-r.keys:
		case <-r.done:
			return 0, io.EOF
		}
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// Size returns the size of the window.
func (t *Terminal) Size() runner.WindowSize {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.size
}

// Stop ends the agent by cancelling [Terminal.Context]. It does not wait for the agent to end.
func (t *Terminal) Stop(cause error) { t.cancel(cause) }

// Finish records how the agent has ended, which makes [Terminal.Attach] return. It must be called only once.
func (t *Terminal) Finish(status int, err error) {
	t.status = status
	t.err = err
	close(t.done)
	t.cancel(nil)
}

// viewerTimeout is how long the agent's output waits for a viewer that is not reading.
const viewerTimeout = 15 * time.Second

// Write takes the agent's output. It waits for a slow viewer, and detaches a viewer whose connection hangs.
func (t *Terminal) Write(p []byte) (int, error) {
	t.mu.Lock()
	t.screen.add(p)
	v := t.viewer
	t.mu.Unlock()
	if v == nil {
		return len(p), nil
	}

	select {
	case v.output <- bytes.Clone(p):
	case <-v.detached:
	case <-time.After(viewerTimeout):
		v.detach(errDetached)
	}
	return len(p), nil
}

// Attach connects a user's terminal to the agent, and detaches any earlier viewer. If the agent ends, Attach returns
// what was passed to [Terminal.Finish]. If the viewer leaves first, Attach returns 0 and nil.
//
// Attach calls start after it has registered the viewer. If start launches the agent, the viewer therefore misses none
// of the agent's output.
func (t *Terminal) Attach(ctx context.Context, size runner.WindowSize, stdio runner.Stdio, start func()) (int, error) {
	const (
		maxPendingWrites = 64
		redrawDelay      = 300 * time.Millisecond
	)
	ctx, detach := context.WithCancelCause(ctx)
	defer detach(nil)

	v := &viewer{output: make(chan []byte, maxPendingWrites), detached: ctx.Done(), detach: detach}
	replay, oldSize := t.replaceViewer(v)
	start()
	_, _ = stdio.Stdout.Write(replay)

	// Applications redraw themselves when their window changes, so Attach forces a redraw by making the window one column
	// narrower for a moment.
	var restoreSize <-chan time.Time
	needsRedraw := size != oldSize || len(replay) > 0
	if needsRedraw {
		t.resize(runner.WindowSize{Rows: size.Rows, Columns: max(size.Columns, 2) - 1}) // at least 1 column
		restoreSize = time.After(redrawDelay)
	}

	go t.forwardInput(stdio.Stdin, detach)
	for {
		select {
		case p := <-v.output:
			_, _ = stdio.Stdout.Write(p) // if the viewer's connection has failed, ctx is cancelled
		case <-restoreSize:
			t.resize(size)
		case size = <-stdio.Resizes:
			t.resize(size)
		case signal := <-stdio.Signals:
			if signal == syscall.SIGHUP || signal == syscall.SIGTERM || signal == syscall.SIGINT {
				detach(errDetached)
			}
		case <-t.done:
			for len(v.output) > 0 {
				_, _ = stdio.Stdout.Write(<-v.output)
			}
			_, _ = stdio.Stdout.Write(t.resetModes())
			return t.status, t.err
		case <-ctx.Done():
			notice := "\r\n" + context.Cause(ctx).Error() + "\r\n"
			_, _ = stdio.Stdout.Write(append(t.resetModes(), notice...))
			return 0, nil
		}
	}
}

// replaceViewer sends all further output to v. It returns the output that brings v up to date,
// and the window size that the agent has now.
func (t *Terminal) replaceViewer(v *viewer) (replay []byte, size runner.WindowSize) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.viewer != nil {
		t.viewer.detach(errTakenOver)
	}
	t.viewer = v
	return t.screen.replay(), t.size
}

// resize gives the agent a new window size. It drops the size, rather than block, if too many sizes are pending.
func (t *Terminal) resize(size runner.WindowSize) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.resizes) < cap(t.resizes) {
		t.size = size
		t.resizes <- size
	}
}

// resetModes returns the output that undoes, in a viewer's terminal, the modes that the agent has set.
func (t *Terminal) resetModes() []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.screen.resetModes()
}

// detachKey matches Ctrl-] in three encodings: the plain control character, kitty's keyboard protocol, and xterm's
// modifyOtherKeys. A terminal uses the last two encodings only if an application has asked for them.
var detachKey = lazy.Regexp(`\x1d|\x1b\[93(:\d*)*;(5|69|133|197)(:1)?u|\x1b\[27;5;93~`)

// forwardInput passes a viewer's keys to the agent. It detaches the viewer at the detach key or at the end of input.
func (t *Terminal) forwardInput(input io.Reader, detach context.CancelCauseFunc) {
	defer detach(errDetached)
	buffer := make([]byte, 32<<10)
	for {
		n, err := input.Read(buffer)
		keys := buffer[:n]
		match := detachKey().FindIndex(keys)
		if match != nil {
			keys = keys[:match[0]]
		}
		if len(keys) > 0 {
			select {
			case t.keys <- bytes.Clone(keys):
			case <-t.done:
			}
		}
		if match != nil || err != nil {
			return
		}
	}
}
