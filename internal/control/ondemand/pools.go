package ondemand

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/pool"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file keeps spares, which are machines that are booted ahead of time, for the templates that have a pool.

// An ownPool is a pool in this process, as opposed to a keeper's pool.
type ownPool struct {
	*pool.Pool
	// size is how many spares the template asks for, and memory is what each spare takes.
	size   int
	memory config.Size
}

// acquire takes a machine from the keeper's pool if that pool has the template's settings, and otherwise from this
// process's own pool.
func (m *Manager) acquire(ctx context.Context, c *project.Change, opts runner.Options) (machine, error) {
	own := m.keepSpares(c, opts) // This also empties the process's own pool if a keeper's pool is to be used.
	if m.project.FitsKeepersPool(c) {
		return m.project.AcquireFromKeeper(ctx, c)
	}

	// The lease lasts until leaseCtx is cancelled. It must outlive ctx, so ctx cancels it only until acquire returns.
	leaseCtx, endLease := context.WithCancel(context.WithoutCancel(ctx))
	stopWatching := context.AfterFunc(ctx, endLease)
	defer stopWatching()
	request := pool.Request{Key: c.Blueprint.Key(), Secrets: c.Blueprint.Secrets()}
	lease, err := own.Acquire(leaseCtx, newID(), request, m.project.Progress)
	if err != nil {
		endLease()
		return nil, err
	}
	return localMachine{Machine: lease.Machine, stop: func() error {
		endLease()
		<-lease.Released()
		return nil
	}}, nil
}

// keepSpares creates or updates this process's pool for the template in c, whose image must have been built. It returns
// that pool. The pool stays empty if the template asks for no spares, if a keeper has them, or if pools are turned off.
func (m *Manager) keepSpares(c *project.Change, opts runner.Options) *ownPool {
	size := c.Next.Sandbox.Pool
	if m.project.FitsKeepersPool(c) || m.project.Cold {
		size = 0
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	own := m.pools[c.Dir.Name]
	if own == nil {
		// The pool needs no log. If spares cannot boot, the next launch without a spare fails too, and reports the reason.
		opts.Log = slog.New(slog.DiscardHandler)
		own = &ownPool{Pool: pool.New(opts)}
		m.pools[c.Dir.Name] = own
	}
	own.size = size
	own.memory = c.Next.Sandbox.Memory
	m.limitPools()
	if size > 0 {
		own.SetTemplate(c.Blueprint.WithoutSecrets())
	}
	return own
}

// claimSpare is called for a starting sandbox, whose memory has just been reserved. It shrinks the pools to fit the
// memory that is left, but lets the template's pool keep one extra spare until end is called. Otherwise the pool could
// discard the very spare that the sandbox is about to take. Calling end again does nothing.
func (m *Manager) claimSpare(template string) (end func()) {
	change := func(difference int) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.claims[template] += difference
		m.limitPools()
	}
	change(1)
	return sync.OnceFunc(func() { change(-1) })
}

// limitPools shares the memory that the sandboxes leave free among the pools. m.mu must be held.
func (m *Manager) limitPools() {
	free := m.memoryLimit - m.reserved
	for _, name := range slices.Sorted(maps.Keys(m.pools)) {
		own := m.pools[name]
		sparesThatFit := min(config.Size(own.size), free/own.memory)
		// The memory of a claimed spare is part of m.reserved already.
		own.SetLimit(min(own.size, int(sparesThatFit)+m.claims[name]))
		free -= sparesThatFit * own.memory
	}
}
