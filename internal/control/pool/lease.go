package pool

import (
	"context"
	"errors"
	"time"

	"github.com/vivarium-sandbox/vivarium/runner"
)

// ErrEmpty means that the pool cannot serve a request, so the caller must launch a machine itself.
var ErrEmpty = errors.New("the pool has no such machine")

var errLeased = errors.New("a `vivarium run` is using a VM from its pool")

// A Request asks for a machine from the pool. Key is the [runner.Blueprint.Key] of the wanted blueprint.
type Request struct {
	Key     string         `json:"key"`
	Secrets runner.Secrets `json:"secrets,omitempty"`
}

// A Lease is a started machine from the pool.
type Lease struct {
	Machine  *runner.Machine
	released chan struct{}
}

// Released returns a channel that is closed once the lease has ended, and its machine has
// released its ports and shares.
func (l *Lease) Released() <-chan struct{} { return l.released }

// Acquire takes a spare, which is a machine that the pool has booted ahead of time, and starts it for the caller. id
// becomes the lease's ID, for use with [Pool.Machine]. The lease lasts until ctx is cancelled or the pool is closed.
// The pool then tears the machine down.
func (p *Pool) Acquire(ctx context.Context, id string, request Request, progress func(string)) (*Lease, error) {
	s := p.takeSpare(request.Key, id)
	if s == nil {
		return nil, ErrEmpty
	}
	defer p.busy.Done() // matches the Add in takeSpare

	// The next spare boots only after a delay, or once this lease has ended, so that the boot does not slow down a short
	// command.
	const refillDelay = time.Second
	delayedRefill := time.AfterFunc(refillDelay, p.refill)
	ctx, cancel := context.WithCancel(ctx)
	stopWatching := context.AfterFunc(p.ctx, cancel)
	forgetLease := func() {
		stopWatching()
		cancel()
		delayedRefill.Stop()
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.leased, id)
	}

	machine, err := s.Start(ctx, request.Secrets, progress)
	if err != nil {
		forgetLease()
		p.refill()
		return nil, p.explainStartError(err)
	}
	p.mu.Lock()
	p.leased[id] = machine
	p.mu.Unlock()

	lease := &Lease{Machine: machine, released: make(chan struct{})}
	p.busy.Go(func() {
		<-ctx.Done()
		p.busy.Go(func() { p.stopLeased(machine) })
		// The lease need not wait for the whole teardown. It is over once the machine is harmless, which means that the
		// machine has released its ports and shares.
		<-machine.Harmless()
		forgetLease()
		close(lease.released)
	})
	return lease, nil
}

// takeSpare removes a ready spare from the pool and reserves id for it, or returns nil.
// If it returns a spare, the caller must call p.busy.Done.
func (p *Pool) takeSpare(key, id string) *spare {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.template
	hasSpare := t != nil && t.key == key && len(t.ready) > 0 && t.ctx.Err() == nil
	if !hasSpare || p.drains > 0 {
		return nil
	}
	s := t.ready[0]
	t.ready = t.ready[1:]
	close(s.taken)
	p.leased[id] = nil // Acquire fills in the machine once it has started.
	p.busy.Add(1)
	return s
}

// explainStartError returns [ErrEmpty] if a spare failed before it ran any of the user's commands. The caller then
// launches a machine itself, which may still work. Any other error is returned unchanged.
func (p *Pool) explainStartError(err error) error {
	if !errors.Is(err, runner.ErrStale) {
		return err
	}
	p.opts.Log.Info("a VM of the pool was of no use", "error", err)
	return ErrEmpty
}

func (p *Pool) stopLeased(machine *runner.Machine) {
	// The error is only logged. If the failure cut a command short, that command has reported it.
	if err := machine.Stop(); err != nil {
		p.opts.Log.Warn("a VM that was leased ended", "error", err)
	}
	p.refill()
}

// Machine returns the machine of the lease with the given ID, or nil.
func (p *Pool) Machine(id string) *runner.Machine {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.leased[id]
}

// CheckIdle returns an error if a machine is leased.
func (p *Pool) CheckIdle() error {
	if p.Status().InUse > 0 {
		return errLeased
	}
	return nil
}

// Drain refuses new leases until resume is called. Unless forced, it fails if a machine is leased.
func (p *Pool) Drain(force bool) (resume func(), err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.leased) > 0 && !force {
		return nil, errLeased
	}
	p.drains++
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.drains--
	}, nil
}
