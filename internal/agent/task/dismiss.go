package task

import (
	"context"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
)

// This file tracks which finished tasks still await the user's review. Dismissing a task takes it off that list.

// isUndismissed is the SQL condition for a task that [Task.Dismiss] has not been called on.
const isUndismissed = "control ->> 'dismissed' IS NULL"

// ForReview returns a filter for the tasks that have ended and have not been dismissed. It leaves out cancelled tasks,
// because the user has already decided against them.
func ForReview() Filter {
	return Filter{States: []State{Succeeded, Failed, TimedOut, OverBudget, Interrupted}, Undismissed: true}
}

// Dismiss records that the user has decided about a finished task. Queueing the task again undoes that.
func (t *Task) Dismiss() error {
	if !t.Finished() {
		return errkind.WrongState.Mark(fmt.Errorf("task %s has not finished", t.ID))
	}
	t.control.Dismissed = true
	return nil
}

// MarkLanded records that the task's work is on the user's branch, and dismisses the task.
func (t *Task) MarkLanded() error {
	t.control.Landed = true
	return t.Dismiss()
}

// Dismissed reports whether the user has dismissed or landed the task since its last run.
func (t *Task) Dismissed() bool { return t.control.Dismissed }

// Landed reports whether the work of the task's last run has landed.
func (t *Task) Landed() bool { return t.control.Landed }

// DismissAll dismisses every finished task.
func (q *Queue) DismissAll(ctx context.Context) error {
	// A task whose `vivarium task run` was killed has finished, but is still stored as running. The UPDATE below would
	// miss such tasks, so they are dismissed one by one.
	active, err := q.activeTasks(ctx)
	if err != nil {
		return err
	}
	for _, t := range active {
		wasKilled := t.Standalone() && q.isAbandoned(t)
		if !wasKilled {
			continue
		}
		if _, err := q.Change(ctx, t.ID, (*Task).Dismiss); err != nil {
			return err
		}
	}

	const update = `UPDATE tasks SET control = json_set(control, '$.dismissed', json('true'))
		WHERE state NOT IN (?, ?, ?) AND ` + isUndismissed
	_, err = q.db.ExecContext(ctx, update, Queued, Running, Waiting)
	return err
}
