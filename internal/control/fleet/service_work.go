package fleet

import (
	"context"
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/landing"
)

// This file brings the work of a fleet's task into the user's repository, and starts other tasks from that work.

// Work implements [tasks.Service]. It fetches the task's commits, and creates no branch.
func (s *Service) Work(ctx context.Context, t tasks.Task) (landing.Work, error) {
	r := runOf(t)
	if err := errors.Join(tasks.CheckHasBranch(t), r.Order.validate()); err != nil {
		return landing.Work{}, err
	}
	if !s.Checkout.Found {
		return landing.Work{}, errors.New("this directory is in no repository to fetch the task's work into")
	}

	repo := s.Checkout.Repo
	if known, _ := repo.Resolve(ctx, t.Commit+"^{commit}"); known == "" {
		_, err := withObjectChecks(repo).Run(ctx,
			"fetch", "--no-tags", "--no-write-fetch-head", "--", r.Order.Remote, "refs/heads/"+r.Status.Branch)
		if err != nil {
			return landing.Work{}, err
		}
	}
	return landing.Work{Repo: repo, Base: r.Order.Commit, Tip: t.Commit, Rules: s.Rules(ctx)}, nil
}

// Rebase implements [tasks.Service].
func (s *Service) Rebase(_ context.Context, t tasks.Task, _ string) (tasks.Task, error) {
	return t, hint.Wrap(errors.New("a task on a fleet cannot be rebased"),
		"push your branch, and tell the agent to merge it with `vivarium task continue --fleet`")
}

// startAfter makes an order start from the result of another task, which must have succeeded.
func (s *Service) startAfter(ctx context.Context, order Order, parentID string) (Order, error) {
	parent, err := s.Fleet.Find(ctx, parentID)
	if err != nil {
		return order, err
	}
	if parent.Status.State != task.Succeeded {
		return order, hint.Wrap(fmt.Errorf("task %s is %s, and on a fleet it must have succeeded already",
			parentID, parent.Status.State), "wait for it with `vivarium task wait --fleet "+parentID+"`")
	}
	order.After = parentID
	order.Remote = parent.Order.Remote
	order.Commit = parent.Order.Commit
	order.From = parent.Status.Commit
	return order, nil
}
