package tasks

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file gives access to the files that a local task has changed.

// Rules returns the rules that say which files are protected in the workspace of a task. It scans each sandbox's shares
// only once.
func (l *Local) Rules(ctx context.Context, t Task) *pathrule.Rules {
	q := QueueOf(t)
	if q.rules == nil {
		q.rules = l.project.Rules(ctx, q.Dir)
	}
	return q.rules
}

// Changes lists the files that a task has changed.
func (l *Local) Changes(ctx context.Context, t Task) ([]clone.Change, error) {
	var changes []clone.Change
	err := l.WithWork(ctx, t, func(work *clone.Work) (err error) {
		changes, err = work.Changes(ctx, l.Rules(ctx, t))
		return err
	})
	return changes, err
}

// WithWork calls use with the work that a task has delivered. If the task is still running, use gets its work so far.
func (l *Local) WithWork(ctx context.Context, t Task, use func(*clone.Work) error) error {
	if t.State == task.Interrupted && !t.Finished {
		return hint.Wrap(fmt.Errorf("the work of task %s is not fetched yet", t.ID), "`vivarium task wait` fetches it")
	}
	if err := t.CheckDelivered(); err != nil {
		return err
	}
	if t.SavedWork() != "" { // The work could not be put on the task's branch, and was saved on the host instead.
		return project.WithSavedWork(t.SavedWork(), func(_ *clone.Saved, work *clone.Work) error { return use(work) })
	}

	work, err := openWork(ctx, t)
	if err != nil {
		return err
	}
	return errors.Join(use(work), work.Close())
}

// openWork returns a task's work. It collects the work from the guest if the task is running in a keeper's sandbox, and
// otherwise returns the work that was last delivered to the task's branch.
func openWork(ctx context.Context, t Task) (*clone.Work, error) {
	q := QueueOf(t)
	record, err := q.Clone(t.ID)
	if err != nil {
		return nil, err
	}
	if record == nil {
		return nil, fmt.Errorf("task %s had no workspace", t.ID)
	}

	applied, _ := q.Dir.Applied()
	hasJail := !t.Started.IsZero() && (t.State == task.Running || t.State == task.Waiting)
	if applied == nil || t.Standalone() || !hasJail {
		return record.Delivered(ctx, t.Branch)
	}
	jail := proto.Jail{ID: t.ID}
	return record.Collect(ctx, keeperclient.For(q.Dir).Scripts(t.ID), jail.Work(), int64(applied.Sandbox.Disk))
}

// Pull implements [Service]. When a task ends, it normally delivers its work to its branch by itself. So Pull is needed
// only to create that branch again, to put the work somewhere else, or to repeat a delivery that has failed.
func (l *Local) Pull(ctx context.Context, t Task, opts project.PullOptions) (project.Pulled, error) {
	if !t.Finished {
		return project.Pulled{}, hint.Wrap(fmt.Errorf("task %s has not finished", t.ID),
			"its branch comes when it has; `vivarium diff "+t.ID+"` shows its work so far")
	}
	if t.SavedWork() != "" {
		// The work could not be put on the task's branch, and was saved on the host instead.
		return l.project.PullSaved(ctx, t.SavedWork(), opts, func(work *clone.Work, top clone.Branch) error {
			return markDelivered(ctx, t, work, top)
		})
	}

	t, err := l.redeliver(ctx, t, opts.Branch)
	if err != nil {
		return project.Pulled{}, err
	}
	opts.Branch = cmp.Or(opts.Branch, t.Branch)
	var pulled project.Pulled
	err = l.WithWork(ctx, t, func(work *clone.Work) (err error) {
		pulled, err = project.PullWork(ctx, work, l.Rules(ctx, t), opts)
		return err
	})
	return pulled, err
}

// markDelivered records that a task's saved work is on a branch now, so that the saved copy can be deleted. top is the
// branch in the workspace's top-level repository.
func markDelivered(ctx context.Context, t Task, saved *clone.Work, top clone.Branch) error {
	q := QueueOf(t)
	record, err := q.Clone(t.ID)
	if err != nil {
		return err
	}
	if record == nil { // the task has no clone
		return nil
	}
	if err := record.AdoptPulls(saved); err != nil {
		return err
	}
	_, err = q.Change(ctx, t.ID, func(t *task.Task) error { return t.DeliveredLate(top.Name, top.Commit) })
	return err
}

// redeliver fetches the work of a finished task, if that work is still only on the guest's disk.
// If branch is not empty, it becomes the task's branch.
func (l *Local) redeliver(ctx context.Context, t Task, branch string) (Task, error) {
	isDelivered := t.CheckDelivered() == nil
	if isDelivered {
		return t, nil
	}
	q := QueueOf(t)
	if err := checkBranchName(ctx, branch); err != nil {
		return t, err
	}
	checkBranch := func(target project.Target) error { return checkBranchFree(ctx, target.Shares, branch) }
	err := l.project.EnsureRunningWithChecks(ctx, q.Dir, project.Checks{BeforeUse: checkBranch})
	if err != nil {
		return t, err
	}

	l.project.Progress(fmt.Sprintf("Fetching the work of task %s from the guest's disk", t.ID))
	t, err = l.change(ctx, t, "fetching", "", func(t *task.Task) error { return t.Redeliver(branch) })
	if err != nil {
		return t, err
	}
	awaited := []Task{t} // wait updates this element.
	if err := l.wait(ctx, awaited, false /* stopAtQuestion */); err != nil {
		return t, err
	}
	t = awaited[0]
	if t.DeliveryFailed() {
		return t, fmt.Errorf("task %s: %s", t.ID, t.Error)
	}
	return t, nil
}

// checkBranchFree refuses a branch that the workspace's repository already has.
func checkBranchFree(ctx context.Context, shares []config.Share, branch string) error {
	if branch == "" {
		return nil
	}
	for _, share := range shares {
		if share.Name != "" { // only the workspace has no name
			continue
		}
		if repo, isRepo := git.Open(share.Source); isRepo {
			return clone.CheckFree(ctx, repo, branch)
		}
	}
	return nil
}
