package project

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file keeps stop, destroy and apply from cutting off an agent, or losing its work.

// forceTimeout is the total time that a command with --force waits before it ends the keeper. An interrupted task uses
// that time to deliver its work, which means to copy it to the host. Work that is not delivered by then stays on the
// guest's disk, and the next start fetches it.
const forceTimeout = time.Minute

// drain keeps a sandbox's agents from starting until resume is called. Unless forced, it refuses to
// interrupt an agent, and also refuses if it cannot tell whether an agent is running.
func drain(ctx context.Context, dir state.Dir, force bool) (resume func(), err error) {
	if force {
		return interrupt(ctx, dir)
	}
	if status := keeperclient.For(dir).Status(ctx); !status.Running() {
		return func() {}, refuseIfUnresponsive(dir, status)
	}
	resume, err = keeperclient.For(dir).Drain(ctx, false /* force */)
	if err != nil {
		return func() {}, explainKeeperRefusal(err)
	}
	return resume, nil
}

// checkIdle returns the error that an unforced drain would return, and changes nothing.
func checkIdle(ctx context.Context, dir state.Dir, status keeperapi.Status) error {
	if !status.Running() {
		return refuseIfUnresponsive(dir, status)
	}
	return explainKeeperRefusal(keeperclient.For(dir).CheckIdle(ctx))
}

// explainKeeperRefusal adds a hint to the error of a keeper that is busy. It returns nil if err is nil, or if the
// sandbox has stopped meanwhile and so is idle.
func explainKeeperRefusal(err error) error {
	if errors.Is(err, keeperapi.ErrNotRunning) {
		return nil
	}
	return hint.Wrap(err, "wait for that, or interrupt it with --force, which keeps a task's work")
}

// refuseIfUnresponsive returns an error if a keeper does not answer and may be running something: an agent, a task, or
// a `vivarium run` in a VM from its pool.
func refuseIfUnresponsive(dir state.Dir, status keeperapi.Status) error {
	if status.State != keeperapi.Unresponsive {
		return nil
	}
	last, _ := dir.Applied()
	mayBeBusy := last == nil || len(last.Sandbox.Agents) > 0 || last.Sandbox.Pool != 0 || task.Exists(dir)
	if !mayBeBusy {
		return nil
	}
	return hint.Wrap(fmt.Errorf("cannot tell whether agents or tasks are running: %s", status.Reason),
		"try again in a moment, or interrupt whatever runs with --force, which keeps a task's work")
}

// interrupt ends a sandbox's agents, and waits up to forceTimeout for their work to be delivered. It ignores a keeper
// that fails or hangs, and returns an error only if ctx is cancelled.
func interrupt(ctx context.Context, dir state.Dir) (resume func(), err error) {
	keeper.Thaw(dir) // The keeper may have been suspended with SIGSTOP.
	limited, cancel := context.WithTimeout(ctx, forceTimeout)
	defer cancel()
	resume, err = keeperclient.For(dir).Drain(limited, true /* force */)
	if err == nil {
		return resume, nil
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return nil, context.Cause(ctx)
	}
	return func() {}, nil
}

// checkDelivered returns an error if a task has work that is only on the sandbox's disk.
func checkDelivered(ctx context.Context, dir state.Dir) error {
	return task.With(ctx, dir, func(q *task.Queue) error { return q.CheckAllDelivered(ctx) })
}

// refuseToLoseTaskWork is like checkDelivered, and adds to the hint that --force would drop the work.
func refuseToLoseTaskWork(ctx context.Context, dir state.Dir) error {
	err := checkDelivered(ctx, dir)
	if err == nil {
		return nil
	}
	advice := hint.Of(err)
	if advice == "" { // Undelivered work always comes with a hint, so this is a failure to read the task database.
		return err
	}
	return hint.Wrap(err, advice+", and --force drops it")
}

// checkTasksFinished returns an error if deleting a sandbox's state would lose a task or its work.
func checkTasksFinished(ctx context.Context, dir state.Dir) error {
	return task.With(ctx, dir, func(q *task.Queue) error {
		// A draft is a task that a command is still adding.
		if drafts := q.DraftIDs(ctx); len(drafts) > 0 {
			return hint.Wrap(fmt.Errorf("task %s is about to start", drafts[0]), "wait for it, or drop it with --force")
		}
		filter := task.Unfinished()
		filter.Limit = 1
		unfinished, _, err := q.List(ctx, filter)
		if err != nil {
			return err
		}
		if len(unfinished) > 0 {
			return hint.Wrap(fmt.Errorf("task %s has not finished", unfinished[0].ID),
				"see it through with `vivarium task wait`, cancel it, or drop it with --force")
		}
		return q.CheckAllDelivered(ctx)
	})
}
