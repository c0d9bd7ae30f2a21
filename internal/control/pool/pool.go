// Package pool keeps machines booted ahead of time for `vivarium run`. A booted machine that is waiting to be used is
// called a spare. A command takes a spare as a [Lease], and the machine is discarded when the lease ends, so no machine
// is used twice.
package pool

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Pool holds the spares of one sandbox. It boots one spare at a time, so that it takes at most one core
// from the commands that are running. Its methods are safe for concurrent use.
type Pool struct {
	opts   runner.Options
	ctx    context.Context
	cancel context.CancelFunc
	// wake holds a value if the pool should check whether it needs another spare.
	wake chan struct{}
	// busy counts the goroutines that own a machine, or may start one. Close waits for them.
	busy sync.WaitGroup

	mu sync.Mutex
	// template is nil until [Pool.SetTemplate] is called.
	template *template
	// leased has the machine of each lease, by the lease's ID. The value is nil while the machine is starting.
	leased map[string]*runner.Machine
	// drains counts the calls of [Pool.Drain] that have not been resumed.
	drains int
	// limit is the most spares to keep, whatever the template asks for.
	limit int
}

// A template is a blueprint, which describes a built sandbox, together with the spares that were booted from it.
type template struct {
	blueprint *runner.Blueprint
	key       string
	ready     []*spare
	// Cancelling ctx discards the spares.
	ctx    context.Context
	cancel context.CancelFunc
}

type spare struct {
	*runner.Spare
	// taken is closed when the spare is leased.
	taken chan struct{}
	// discard makes [Pool.watchSpare] remove the spare from the pool and stop it, unless it has been leased.
	discard context.CancelFunc
}

// New returns an empty pool, whose machines will get opts. opts must have a Log.
func New(opts runner.Options) *Pool {
	p := &Pool{opts: opts, wake: make(chan struct{}, 1), leased: map[string]*runner.Machine{}, limit: math.MaxInt}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.busy.Go(p.keepFull)
	return p
}

// SetTemplate makes the pool boot its spares from blueprint, which must have been built. The blueprint's PoolSize says
// how many spares to keep. SetTemplate discards the spares of any other blueprint.
func (p *Pool) SetTemplate(blueprint *runner.Blueprint) {
	key := blueprint.Key()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.template != nil {
		if p.template.key == key {
			return
		}
		p.template.cancel()
	}
	p.template = &template{blueprint: blueprint, key: key}
	p.template.ctx, p.template.cancel = context.WithCancel(p.ctx)
	p.refill()
}

// SetLimit makes the pool keep at most limit spares, and discards any others.
func (p *Pool) SetLimit(limit int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if limit > p.limit {
		p.refill() // keepFull takes p.mu, so it sees the new limit.
	}
	p.limit = limit
	if p.template != nil {
		p.template.discardAllBut(limit)
	}
}

// discardAllBut discards the newest spares, so that at most count remain. The pool's lock must be held.
func (t *template) discardAllBut(count int) {
	for _, s := range t.ready[min(count, len(t.ready)):] {
		s.discard()
	}
}

// refill wakes [Pool.keepFull], which checks whether the pool needs another spare. It does not block.
func (p *Pool) refill() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// keepFull boots spares until the pool is closed. After each failure, it waits twice as long before it tries again.
func (p *Pool) keepFull() {
	const firstDelay, maxDelay = time.Second, 10 * time.Minute
	delay := firstDelay
	for p.ctx.Err() == nil {
		t := p.templateThatNeedsSpare()
		if t == nil {
			p.sleep(nil) // until the next refill
			continue
		}
		err := p.addSpare(t)
		if err == nil || t.ctx.Err() != nil { // A boot that was cancelled does not count as a failure.
			delay = firstDelay
			continue
		}
		p.opts.Log.Warn("a VM for the pool did not start", "error", err)
		p.sleep(time.After(delay))
		delay = min(2*delay, maxDelay)
	}
}

// sleep returns when the pool is woken or closed, or when timer fires. timer may be nil.
func (p *Pool) sleep(timer <-chan time.Time) {
	select {
	case <-p.wake:
	case <-timer:
	case <-p.ctx.Done():
	}
}

func (p *Pool) templateThatNeedsSpare() *template {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.template == nil || len(p.template.ready) >= min(p.template.blueprint.PoolSize(), p.limit) {
		return nil
	}
	return p.template
}

func (p *Pool) addSpare(t *template) error {
	booted, err := t.blueprint.Spare(t.ctx, p.opts)
	if err != nil {
		return err
	}
	ctx, discard := context.WithCancel(t.ctx)
	s := &spare{Spare: booted, taken: make(chan struct{}), discard: discard}

	p.mu.Lock()
	defer p.mu.Unlock()
	t.ready = append(t.ready, s)
	t.discardAllBut(p.limit) // The limit may have fallen during the boot.
	p.busy.Go(func() { p.watchSpare(ctx, t, s) })
	return nil
}

// watchSpare waits until a spare is leased, dies, or is no longer wanted, which cancels ctx. Unless the spare has been
// leased, watchSpare then removes it from the pool and stops it.
func (p *Pool) watchSpare(ctx context.Context, t *template, s *spare) {
	defer s.discard() // releases ctx
	select {
	case <-s.taken:
	case <-s.Done():
	case <-ctx.Done():
	}

	p.mu.Lock()
	wasReady := slices.Contains(t.ready, s)
	t.ready = slices.DeleteFunc(t.ready, func(other *spare) bool { return other == s })
	p.mu.Unlock()
	if !wasReady { // a lease owns the spare now
		return
	}
	if err := s.Discard(); err != nil {
		p.opts.Log.Warn("a VM of the pool ended", "error", err)
	}
	p.refill()
}

// A Status counts a pool's machines. Its fields appear in --json.
type Status struct {
	Size  int `json:"size"`
	Ready int `json:"ready"`
	InUse int `json:"in_use"`
}

// Status returns the pool's current status.
func (p *Pool) Status() Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	status := Status{InUse: len(p.leased)}
	if p.template != nil {
		status.Size = p.template.blueprint.PoolSize()
		status.Ready = len(p.template.ready)
	}
	return status
}

// Close ends every machine, including the leased machines, and returns when all are gone.
func (p *Pool) Close() {
	// The lock ensures that no lease can begin between the cancellation and the wait.
	p.mu.Lock()
	p.cancel()
	p.mu.Unlock()
	p.busy.Wait()
}
