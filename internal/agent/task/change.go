package task

import (
	"context"
	"database/sql"
	"fmt"
	"os"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// Change reads the task with exactly the given ID, calls edit on it, and stores and returns the result.
// All of that is one transaction, so no other change comes between. If edit fails, nothing is stored.
//
// Change also stores nothing if the task awaits recovery: its machine has ended, and its work is still on the guest's
// disk. Only the next keeper may change such a task.
func (q *Queue) Change(ctx context.Context, id string, edit func(*Task) error) (*Task, error) {
	var t *Task
	err := transact(ctx, q.db, func(tx *sql.Tx) error {
		found, err := queryTasksTx(tx, "WHERE id = ?", id)
		if err != nil {
			return err
		}
		if len(found) == 0 {
			return fmt.Errorf("%w: %s", ErrNoTask, id)
		}

		t = found[0]
		q.reconcile(t)
		if err := edit(t); err != nil {
			return err
		}
		if t.awaitsRecovery {
			return nil
		}
		return storeTask(tx, t)
	})
	if err != nil {
		return nil, err
	}
	q.Publish(Event{Type: Changed, Task: id})
	return t, nil
}

// claim marks an agent's next queued task as running, and returns the task, or nil if the agent has no queued task.
// Tasks are taken by priority, and then oldest first. A task is passed over while its parent, the task that
// [Task.After] names, has not finished.
//
// claim skips the tasks in skipIDs. The caller passes the IDs of the tasks that it is still running, because a task can
// be queued again while its last run is still cleaning up.
func (q *Queue) claim(ctx context.Context, agent string, skipIDs ...string) (*Task, error) {
	// Only a task's first run starts from its parent's result, so only that run waits.
	const waitsForParent = `tasks.task ->> 'runs' = 0 AND EXISTS (
		SELECT 1 FROM tasks AS parent WHERE parent.id = tasks.task ->> 'after' AND parent.state IN (?, ?, ?))`
	const next = `WHERE state = ? AND agent = ? AND instr(?, id) = 0 AND NOT (` + waitsForParent + `)
		ORDER BY priority DESC, number LIMIT 1`
	var t *Task
	err := transact(ctx, q.db, func(tx *sql.Tx) error {
		skipped := strings.Join(skipIDs, " ") // The query searches this text with instr.
		// The last three arguments are for waitsForParent: they are the states of a parent that has not finished.
		found, err := queryTasksTx(tx, next, Queued, agent, skipped, Queued, Running, Waiting)
		if err != nil {
			return err
		}
		if len(found) == 0 {
			return nil
		}
		t = found[0]
		t.State = Running
		return storeTask(tx, t)
	})
	if err != nil {
		return nil, err
	}
	if t == nil {
		return nil, nil
	}
	q.Publish(Event{Type: Changed, Task: t.ID})
	return t, nil
}

// Remove deletes a finished task and its directory. It keeps the task's branch and the record of its model calls.
func (q *Queue) Remove(ctx context.Context, id string) error {
	err := transact(ctx, q.db, func(tx *sql.Tx) error {
		found, err := queryTasksTx(tx, "WHERE id = ?", id)
		if err != nil {
			return err
		}
		if len(found) == 0 { // The task has been removed already.
			return nil
		}
		t := found[0]
		q.reconcile(t)
		if !t.Finished() {
			return hint.Wrap(fmt.Errorf("task %s has not finished", id), "cancel it first, or pass --force")
		}
		_, err = tx.Exec("DELETE FROM tasks WHERE id = ?", id)
		return err
	})
	if err != nil {
		return err
	}
	return os.RemoveAll(q.Path(id, ""))
}
