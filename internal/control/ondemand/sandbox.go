package ondemand

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

var errCannotPause = hint.Wrap(errkind.BadRequest.Mark(errors.New("a container cannot be paused")),
	`give the template isolation = "vm"`)

// A Sandbox is one running machine of a template. Its methods are safe for concurrent use.
type Sandbox struct {
	// ID is random and long enough to be a secret, because anyone who knows it can reach the guest's public ports.
	ID string
	// Token authenticates the requests for the sandbox's processes and files.
	Token     string
	Spec      Spec
	Template  *config.Sandbox
	StartedAt time.Time

	machine machine
	// end starts the sandbox's teardown, by cancelling ctx with the cause [ErrGone]. gone is closed when the teardown is
	// complete.
	ctx  context.Context
	end  func()
	gone chan struct{}

	processes processTable
	metrics   metricLog
	// commands counts the calls of Exec that have not returned.
	commands atomic.Int32

	// changeMu serializes pauses, resumptions, and changes of the timeout or the network. It is held during calls to the
	// machine, and is locked before mu.
	changeMu sync.Mutex
	// mu guards the fields below, and is held only briefly.
	mu    sync.Mutex
	state State
	timer *time.Timer
	// ranFor is how long the guest has run until its last pause, and resumedAt is when it last began to run.
	ranFor    time.Duration
	resumedAt time.Time
}

// A State is the part of a sandbox that clients can change.
type State struct {
	Paused bool
	// EndAt is when the sandbox's timeout passes. A paused sandbox has no timeout.
	EndAt   time.Time
	Network Restriction
}

func newID() string { return strings.ToLower(rand.Text()) }

func newSandbox(parent context.Context, spec Spec, template *config.Sandbox, m machine) *Sandbox {
	s := &Sandbox{
		ID: newID(), Token: rand.Text(), Spec: spec, Template: template, StartedAt: time.Now().Truncate(time.Millisecond),
		machine: m, gone: make(chan struct{}), state: State{Network: spec.Network}, resumedAt: time.Now(),
	}
	// ctx does not inherit parent's cancellation directly, so that its cause is always ErrGone.
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(parent))
	s.ctx = ctx
	s.end = func() { cancel(ErrGone) }
	stopWatching := context.AfterFunc(parent, s.end)
	context.AfterFunc(ctx, func() { stopWatching() })
	s.resetTimer(spec.Timeout)
	return s
}

// Context returns a context that is cancelled, with the cause [ErrGone], when the sandbox ends.
func (s *Sandbox) Context() context.Context { return s.ctx }

// State returns the sandbox's current state.
func (s *Sandbox) State() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

// Kill ends the sandbox. It returns once the guest has stopped, and its memory no longer counts towards the limit.
func (s *Sandbox) Kill() {
	s.end()
	<-s.gone
}

// SetTimeout restarts the sandbox's timeout, with the given duration. It returns [ErrGone] if the sandbox has ended.
func (s *Sandbox) SetTimeout(timeout time.Duration) error {
	s.changeMu.Lock()
	defer s.changeMu.Unlock()
	s.resetTimer(timeout)
	return context.Cause(s.ctx)
}

func (s *Sandbox) resetTimer(timeout time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.EndAt = time.Now().Add(timeout)
	if s.timer == nil {
		s.timer = time.AfterFunc(timeout, s.expire)
		context.AfterFunc(s.ctx, func() { s.timer.Stop() })
		return
	}
	s.timer.Reset(timeout)
}

// expire runs when the timer fires. It pauses the sandbox if the spec says so, and otherwise ends it.
func (s *Sandbox) expire() {
	s.changeMu.Lock()
	defer s.changeMu.Unlock()
	state := s.State()
	wasExtended := time.Now().Before(state.EndAt) // A client may have set a new timeout since the timer fired.
	if state.Paused || wasExtended {
		return
	}
	if !s.Spec.PausesAtTimeout {
		s.end()
		return
	}
	if err := s.setPaused(true); err != nil {
		s.end()
	}
}

// Pause freezes the guest, with its processes and files. If the sandbox is paused already, the error is [ErrPaused].
func (s *Sandbox) Pause() error {
	s.changeMu.Lock()
	defer s.changeMu.Unlock()
	if s.Template.InContainer() {
		return errCannotPause
	}
	if s.State().Paused {
		return ErrPaused
	}
	return s.setPaused(true)
}

// Resume resumes the sandbox if it is paused, and reports whether it was. It also restarts the sandbox's timeout with
// the given duration, unless the sandbox was running and had more time left than that.
func (s *Sandbox) Resume(timeout time.Duration) (wasPaused bool, err error) {
	s.changeMu.Lock()
	defer s.changeMu.Unlock()
	state := s.State()
	if state.Paused {
		if err := s.setPaused(false); err != nil {
			return true, err
		}
	}
	if state.Paused || time.Until(state.EndAt) < timeout {
		s.resetTimer(timeout)
	}
	return state.Paused, context.Cause(s.ctx)
}

// setPaused pauses or resumes the machine, and records the new state. s.changeMu must be held.
func (s *Sandbox) setPaused(paused bool) error {
	if err := s.machine.SetPaused(s.ctx, paused); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.Paused = paused
	if paused {
		s.ranFor += time.Since(s.resumedAt)
	}
	s.resumedAt = time.Now()
	return nil
}

// runningTime returns how long the guest has run, without its pauses.
func (s *Sandbox) runningTime() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state.Paused {
		return s.ranFor
	}
	return s.ranFor + time.Since(s.resumedAt)
}

// afterRunningFor waits until the guest has run for duration, not counting pauses, and then calls f. If ctx is
// cancelled first, it returns without calling f.
func (s *Sandbox) afterRunningFor(ctx context.Context, duration time.Duration, f func()) {
	const minSleep = 50 * time.Millisecond
	end := s.runningTime() + duration
	for left := duration; left > 0; left = end - s.runningTime() {
		select {
		case <-time.After(max(left, minSleep)):
		case <-ctx.Done():
			return
		}
	}
	f()
}

// EnsureRunning resumes a paused sandbox if [Spec.ResumesOnUse] is set. For any other paused sandbox, it returns
// [ErrPaused].
func (s *Sandbox) EnsureRunning() error {
	const minTimeoutAfterResume = 5 * time.Minute
	if !s.State().Paused {
		return nil
	}
	if !s.Spec.ResumesOnUse {
		return ErrPaused
	}
	_, err := s.Resume(max(s.Spec.Timeout, minTimeoutAfterResume))
	return err
}

// Restrict replaces the sandbox's restriction. The network never becomes wider than the template's. If the
// change fails, the sandbox is ended, so that the guest cannot reach more than [State.Network] says.
func (s *Sandbox) Restrict(restriction Restriction) error {
	const timeout = 30 * time.Second // The guest must update its own firewall, and may hang.
	narrowed, err := restriction.applyTo(s.Template)
	if err != nil {
		return err
	}
	s.changeMu.Lock()
	defer s.changeMu.Unlock()
	if s.State().Paused {
		return ErrPaused
	}
	ctx, cancel := context.WithTimeout(s.ctx, timeout)
	defer cancel()
	if err := s.machine.Update(ctx, narrowed); err != nil {
		s.end()
		return fmt.Errorf("the sandbox has been ended, because its network could not be changed: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state.Network = restriction
	return nil
}

// Dial connects to a TCP port on the guest's loopback.
func (s *Sandbox) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	conn, err := s.machine.Dial(ctx, "" /* host */, port)
	if err != nil {
		return nil, err
	}
	// conn is not a net.Conn, so it is connected to one end of a pipe, and the caller gets the other end.
	ours, spliced := net.Pipe()
	go conn.Splice(pipeSocket{spliced})
	return guestConn{Conn: ours, stream: conn}, nil
}

// A guestConn is a connection to a guest's port. Closing it also closes its stream, without waiting for the guest.
type guestConn struct {
	net.Conn
	stream io.Closer
}

func (c guestConn) Close() error {
	_ = c.stream.Close()
	return c.Conn.Close()
}

// A pipeSocket adds the CloseWrite method that Splice needs to an end of a [net.Pipe]. Such a pipe cannot be
// half-closed, so CloseWrite closes both directions.
type pipeSocket struct{ net.Conn }

func (p pipeSocket) CloseWrite() error { return p.Close() }
