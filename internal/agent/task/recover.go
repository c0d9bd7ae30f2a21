package task

// This file deals with tasks that are stored as running although the process that ran them has ended.

import (
	"context"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// runLockFile is a file in the directory of a standalone task, which is a task of `vivarium task run`. That command
// keeps the file locked for as long as it runs the task.
const runLockFile = "run.lock"

// isAbandoned reports whether a task is stored as running or waiting, although no process runs the task.
func (q *Queue) isAbandoned(t *Task) bool {
	if !t.State.active() {
		return false
	}
	if t.control.Standalone {
		return !hostfs.IsLocked(q.Path(t.ID, runLockFile))
	}
	return !q.stateDir.KeeperAlive()
}

// reconcile corrects the state of an abandoned task, whose process ended before it could store the true state.
// reconcile changes only t, and not the database. It does nothing to a task that is not abandoned.
func (q *Queue) reconcile(t *Task) {
	if !q.isAbandoned(t) {
		return
	}
	t.Question = ""
	switch {
	case t.control.Standalone:
		t.State = Interrupted
		t.Error = "its `task run` was killed, which also ended its VM"
	case !t.control.Begun:
		t.State = Queued
	default:
		t.State = Interrupted
		t.awaitsRecovery = true
		t.Error = "the sandbox ended while it ran; its work is fetched at the next start, as by `vivarium task wait`"
	}
}

// Recover updates the tasks that the last machine left running. A keeper calls it before it boots the next machine.
func (q *Queue) Recover(ctx context.Context) error {
	active, err := q.activeTasks(ctx)
	if err != nil {
		return err
	}
	for _, t := range active {
		if t.control.Standalone {
			continue
		}
		if _, err := q.Change(ctx, t.ID, (*Task).recoverFromCrash); err != nil {
			return err
		}
	}
	return nil
}

// recoverFromCrash updates a task that was active when its machine ended. If the agent had not begun, the task goes
// back to the queue. Otherwise the task stays running, so that [StartScheduler] fetches its work.
func (t *Task) recoverFromCrash() error {
	t.Question = ""
	if !t.control.Begun {
		t.State = Queued
		if t.control.Cancel { // The machine ended before the run could act on the user's cancellation.
			return t.Cancel()
		}
		return nil
	}

	t.State = Running
	if t.control.Verdict == "" {
		t.control.Verdict = Interrupted
		t.Error = errMachineEnded.Error()
	}
	return nil
}
