package project

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent"
	"github.com/vivarium-sandbox/vivarium/internal/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/secret"
	"github.com/vivarium-sandbox/vivarium/internal/store"
	"github.com/vivarium-sandbox/vivarium/internal/task"
	"github.com/vivarium-sandbox/vivarium/internal/text"
	"github.com/vivarium-sandbox/vivarium/internal/trust"
)

// This file gets agents ready to start, and keeps running ones from being cut off.

// readKeys fetches those of all a sandbox's agents. One that is missing stops nothing but its agent.
func (p *Project) readKeys(ctx context.Context, sandbox *config.Sandbox, warn bool) secret.Keys {
	keys, err := agent.ReadKeys(ctx, sandbox, sandbox.Agents, true)
	if err != nil && warn {
		p.Progress(fmt.Sprintf("warning: %v; the rest works without it", err))
	}
	return keys
}

// Ready boots a sandbox if need be, and returns one of its agents once that can start: for a task,
// or else for its own interface. The keeper gets the keys that this process can read.
func (p *Project) Ready(ctx context.Context, slot store.Slot, name string, forTask bool) (*store.Applied, config.Agent, error) {
	if !slot.WasApplied() { // a mistaken name need not wait for a boot
		if declared, err := p.as(slot, nil).Sandbox(); err == nil {
			if a, err := agent.Find(declared, name); err != nil {
				return nil, a, err
			}
		}
	}
	if err := p.Wake(ctx, slot); err != nil {
		return nil, config.Agent{}, err
	}
	last, err := slot.Applied()
	if err != nil || last == nil {
		return nil, config.Agent{}, cmp.Or(err, keeper.ErrNotRunning)
	}
	a, err := agent.Find(last.Sandbox, name)
	if err == nil { // approval may have been taken back since the boot
		err = p.consentTo(slot, trust.OfAgent(last.Sandbox, a))
	}
	if err != nil {
		return nil, a, err
	}
	// A command may be slow, or ask for a password, so it runs only if the keeper lacks its key.
	for _, runCommands := range []bool{false, true} {
		keys, unread := agent.ReadKeys(ctx, last.Sandbox, []config.Agent{a}, runCommands)
		if err = keeper.Prepare(slot, a.Name, forTask, keys); err == nil {
			break
		}
		err = cmp.Or(unread, err)
	}
	return last, a, err
}

func (p *Project) consentTo(slot store.Slot, grants []trust.Grant) (err error) {
	c := &Change{Slot: slot}
	if c.Pending, err = trust.Pending(p.Path, trust.Sort(grants)); err != nil {
		return err
	}
	return p.Consent(c)
}

// quiet keeps a sandbox's agents from starting until release is called. Unless forced, it refuses to interrupt one.
func quiet(ctx context.Context, slot store.Slot, force bool) (release func(), err error) {
	const hint = "wait for that, or interrupt it with --force, which keeps a task's work"
	status := keeper.Query(slot)
	if !status.Running() || force && !status.Responding { // what a hung guest has stays on its disk
		return func() {}, nil
	}
	if release, err = keeper.Pause(ctx, slot, force); errors.Is(err, keeper.ErrNotRunning) {
		return func() {}, nil
	} else if err != nil && !force {
		return nil, text.Hint(err, hint)
	}
	return release, err
}

// stranded returns why dropping a slot's disk could lose a task's work, or nil.
func stranded(ctx context.Context, slot store.Slot) error {
	return task.With(ctx, slot, func(q *task.Queue) error { return q.Stranded(ctx) })
}

// unfinished returns why forgetting a slot would lose a task, or nil.
func unfinished(ctx context.Context, slot store.Slot) error {
	return task.With(ctx, slot, func(q *task.Queue) error {
		filter := task.Unfinished()
		filter.Limit = 1
		tasks, _, err := q.List(ctx, filter)
		if len(tasks) > 0 {
			return text.Hint(fmt.Errorf("task %s has not finished", tasks[0].ID), "see it through with `vivarium task wait`, cancel it, or drop it with --force")
		}
		return cmp.Or(err, q.Stranded(ctx))
	})
}
