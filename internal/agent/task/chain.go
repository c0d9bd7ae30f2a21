package task

// This file starts a task from the result of another task, which is called its parent.

import (
	"context"
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
)

// captureParent gives a draft the same files that its parent was given, instead of the user's current working tree.
// [run.followParent] adds the parent's work when the task starts.
func (d *Draft) captureParent(ctx context.Context) error {
	parent, err := d.queue.Get(ctx, d.spec.After)
	if err != nil {
		return err
	}
	if parent.Standalone() && !parent.Finished() {
		return hint.Wrap(fmt.Errorf("task %s belongs to a `vivarium task run`", parent.ID), "wait until it has finished")
	}
	record, err := d.queue.Clone(parent.ID)
	if err != nil {
		return err
	}
	if record == nil || record.Plain {
		return errors.New("a task can start from another only if the workspace is a git repository")
	}
	if err := record.CheckBranch(ctx, d.task.Branch); err != nil {
		return err
	}
	return record.CopyBase(d.queue.Path(d.task.ID, clone.DirName))
}

// followParent makes the task start from its parent's result. It fails unless the parent has succeeded.
func (r *run) followParent(ctx context.Context) error {
	if r.task.After == "" || r.task.Runs > 0 { // A retry starts where the first run did.
		return nil
	}
	parent, err := r.queue.Get(ctx, r.task.After)
	if errors.Is(err, ErrNoTask) {
		return fmt.Errorf("task %s, which it was to follow, has been removed", r.task.After)
	}
	if err != nil {
		return err
	}
	if parent.State != Succeeded {
		return hint.Wrap(fmt.Errorf("task %s, which it was to follow, is %s", parent.ID, parent.State),
			"once that task has succeeded, run `vivarium task retry "+r.task.ID+"`")
	}
	if r.clone == nil { // The task has no workspace.
		return nil
	}

	record, err := r.queue.Clone(parent.ID)
	if err != nil {
		return err
	}
	return r.clone.Follow(record, parent.Branch)
}
