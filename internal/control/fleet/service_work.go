package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"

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
	resolved, _ := repo.Resolve(ctx, t.Commit+"^{commit}")
	if resolved == "" { // The user's repository does not have the task's commit yet.
		_, err := withObjectChecks(repo).Run(ctx,
			"fetch", "--no-tags", "--no-write-fetch-head", "--", r.Order.Remote, "refs/heads/"+r.Status.Branch)
		if err != nil {
			return landing.Work{}, err
		}
	}
	return landing.Work{Repo: repo, Base: r.Order.Commit, Tip: t.Commit, Rules: s.Rules(ctx)}, nil
}

// Rebase implements [tasks.Service]. The new run starts at the user's current commit, and reads its sandbox's settings
// from that commit too.
func (s *Service) Rebase(ctx context.Context, t tasks.Task, instructions string) (tasks.Task, error) {
	order, err := s.rebaseOrder(ctx, t, instructions)
	if err != nil {
		return t, err
	}
	if !isPushed(ctx, s.Checkout.Repo, order.Commit) {
		return t, hint.Wrap(fmt.Errorf("commit %.12s is not pushed, so no worker can rebase onto it", order.Commit),
			"push your branch first")
	}
	return wrapResult(s.queueNextRun(ctx, order))
}

// rebaseOrder returns the order for a run that brings a task's work over to the user's current commit.
func (s *Service) rebaseOrder(ctx context.Context, t tasks.Task, instructions string) (Order, error) {
	r := runOf(t)
	order := r.Order
	// The last run may have been a rebase that failed before its agent began, for example on a mistake in the user's
	// vivarium.hcl. Its order already has the prompt and the work to rebase, so only the commit needs updating.
	isFailedRebase := t.Finished && t.Commit == "" && order.EarlierWork != ""
	if isFailedRebase && s.Checkout.Found {
		var err error
		order.Commit, err = landing.Head(ctx, s.Checkout.Repo)
		return order, err
	}

	work, err := s.Work(ctx, t)
	if err != nil {
		return order, err
	}
	head, prompt, err := tasks.PlanRebase(ctx, t, work, instructions)
	if err != nil {
		return order, err
	}
	order.Prompts = append(slices.Clip(order.Prompts), prompt)
	order.Branch = r.Status.Branch
	order.Commit = head
	order.From = ""
	order.Continues = false
	order.EarlierWork = work.Tip
	return order, nil
}

// startAfter makes an order start from the final commit of another task, its parent. If the parent has not succeeded
// yet, a worker looks that commit up later. See [Order.AwaitsParent].
func (s *Service) startAfter(ctx context.Context, order Order, parentID string) (Order, error) {
	parent, err := s.Fleet.Find(ctx, parentID)
	if err != nil {
		return order, err
	}
	order.After = parent.Order.ID
	order.Remote = parent.Order.Remote
	order.Commit = parent.Order.Commit
	if parent.Status.State == task.Succeeded {
		order.From = parent.Status.Commit
	}
	return order, nil
}
