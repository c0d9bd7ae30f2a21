// Package instance owns the life of one guest: its processes, its control connection, and the one
// context whose cancellation ends it.
//
// Whatever goes wrong, the code that notices calls [Instance.End] with the cause. The first cause wins.
// The runner then tears the guest down, and reports that cause to everyone who waits.
package instance

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/client"
	"github.com/vivarium-sandbox/vivarium/internal/sys/failpoint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// The causes for which an instance ends, apart from ordinary errors.
var (
	ErrStopped       = errors.New("the sandbox was stopped")
	ErrProcessExited = errors.New("a process of the sandbox ended")
	ErrNotReady      = errors.New("the guest was not ready")
)

// An Instance is one guest, from before its first process starts until its last process is gone.
type Instance struct {
	// Procs holds every host process that belongs to the guest.
	Procs *procgroup.Group
	// VM controls the VM or container from the outside, through its backend. It is nil until [Instance.Start] has
	// succeeded.
	VM backend.Guest
	// Guest makes requests of the supervisor inside the guest. It is nil until [Instance.Connect] has succeeded.
	Guest *client.Client
	// Timeout is how long the guest may take to boot, and how long it may leave the heartbeat unanswered.
	Timeout time.Duration

	ctx     context.Context
	cancel  context.CancelCauseFunc
	console termtext.Ring

	ready chan struct{}
	done  chan struct{}
	err   error // set before done is closed
}

// New returns an instance with no process. Its processes will have mark in their environment, so that [procgroup.Sweep]
// can find any that are left behind.
func New(mark string) (*Instance, error) {
	timeout, err := backend.GuestTimeout()
	if err != nil {
		return nil, err
	}
	procs, err := procgroup.New(mark)
	if err != nil {
		return nil, err
	}

	i := &Instance{Procs: procs, Timeout: timeout, ready: make(chan struct{}), done: make(chan struct{})}
	i.ctx, i.cancel = context.WithCancelCause(context.Background())
	go func() {
		select {
		case <-procs.Exited():
			i.End(ErrProcessExited)
		case <-i.ctx.Done():
		}
	}()
	return i, nil
}

// Context returns the context that is cancelled when the instance must be torn down. [context.Cause] says why.
func (i *Instance) Context() context.Context { return i.ctx }

// End cancels the instance's context. Only the first cause is kept.
func (i *Instance) End(cause error) { i.cancel(cause) }

// Ending reports whether [Instance.End] has been called.
func (i *Instance) Ending() bool { return i.ctx.Err() != nil }

// Check takes the result of one step of a launch, and returns an error if the launch must stop: because the step
// failed, because a test has injected a fault here, or because the instance is ending.
func (i *Instance) Check(stepErr error) error {
	if stepErr != nil {
		return stepErr
	}
	if err := failpoint.Step(); err != nil {
		return err
	}
	return context.Cause(i.ctx)
}

// WithTimeout runs steps that wait for the guest, and ends the instance if they take longer than its Timeout.
func (i *Instance) WithTimeout(steps func() error) error {
	timer := time.AfterFunc(i.Timeout, func() {
		err := fmt.Errorf("%w after %s", ErrNotReady, i.Timeout)
		i.End(guestError{hint.Wrap(err, "try again, or on a slow host allow more with VIVARIUM_GUEST_TIMEOUT=10m")})
	})
	defer timer.Stop()
	return steps()
}

// MarkReady records that the launch has finished.
func (i *Instance) MarkReady() { close(i.ready) }

// Ready returns a channel that is closed when the launch has finished.
func (i *Instance) Ready() <-chan struct{} { return i.ready }

// MarkDone records the result of the teardown, and wakes everyone who waits for it.
func (i *Instance) MarkDone(err error) {
	i.err = err
	close(i.done)
}

// Done returns a channel that is closed when the teardown has finished.
func (i *Instance) Done() <-chan struct{} { return i.done }

// Wait returns the result of the teardown, once the teardown has finished.
func (i *Instance) Wait() error {
	<-i.done
	return i.err
}
