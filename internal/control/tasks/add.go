package tasks

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// Add implements [Service].
func (l *Local) Add(ctx context.Context, spec task.Spec) (Task, error) { return AddOne(ctx, l, spec) }

// AddOne is [Service.Add] in terms of [Service.AddAll].
func AddOne(ctx context.Context, service Service, spec task.Spec) (Task, error) {
	added, err := service.AddAll(ctx, []task.Spec{spec})
	if err != nil {
		return Task{}, err
	}
	return added[0], nil // AddAll has returned one task for each spec.
}

// AddAll implements [Service]. It checks the tasks and copies the workspace first, and only then boots the sandbox. So
// a mistake costs no boot, and edits that the user makes during the boot stay out of the tasks.
func (l *Local) AddAll(ctx context.Context, specs []task.Spec) ([]Task, error) {
	dir, err := l.project.StateDir()
	if err != nil {
		return nil, err
	}
	if err := checkSpecs(ctx, dir, specs); err != nil {
		return nil, err
	}

	var q *Queue
	// A draft is a task that has its copy of the workspace, but is not queued yet.
	var drafts []*task.Draft
	defer func() {
		for _, draft := range drafts {
			draft.Discard() // does nothing if the draft has been queued
		}
	}()
	makeDrafts := func(target project.Target, _ config.Agent) (err error) {
		q, err = l.openQueue(ctx, dir)
		if err != nil {
			return err
		}
		drafts, err = newDrafts(ctx, q, target.Applied, specs)
		return err
	}
	for i, agent := range agentsOf(specs) {
		request := project.AgentRequest{Name: agent, ForTask: true}
		if i == 0 { // The first call boots the sandbox if necessary, so it makes the drafts of all the tasks.
			request.BeforeBoot = makeDrafts
		}
		if _, err := l.project.PrepareAgent(ctx, dir, request); err != nil {
			return nil, err
		}
	}
	l.project.WarnIfOutdated(dir)

	var added []Task
	for _, draft := range drafts {
		stored, err := draft.Enqueue(ctx)
		if err != nil && len(added) > 0 {
			return added, fmt.Errorf("%d of the tasks were queued, and then: %w", len(added), err)
		}
		if err != nil {
			return nil, err
		}
		q.notify(ctx, stored)
		added = append(added, q.wrap(stored))
	}
	// All the tasks have copied the same workspace, so the warnings about the first copy are enough.
	l.project.WarnAboutClone(q.Path(added[0].ID, clone.DirName))
	return added, nil
}

// checkSpecs refuses an invalid branch name, and any setting that the sandbox's keeper is too old to support.
func checkSpecs(ctx context.Context, dir state.Dir, specs []task.Spec) error {
	for _, spec := range specs {
		if err := checkBranchName(ctx, spec.Branch); err != nil {
			return err
		}
	}
	needsCurrentKeeper := func(s task.Spec) bool { return s.Verify != nil || s.Group != "" || s.After != "" }
	if slices.ContainsFunc(specs, needsCurrentKeeper) {
		return project.CheckKeeperIsCurrent(ctx, dir)
	}
	return nil
}

// agentsOf returns the names of the tasks' agents, each once.
func agentsOf(specs []task.Spec) []string {
	var names []string
	for _, spec := range specs {
		if !slices.Contains(names, spec.Agent) {
			names = append(names, spec.Agent)
		}
	}
	return names
}

// newDrafts copies the workspace for each task. Even if it fails, the caller must discard the drafts that it returns.
func newDrafts(ctx context.Context, q *Queue, applied *state.Applied, specs []task.Spec) ([]*task.Draft, error) {
	tree := workspaceOf(ctx, applied)
	var drafts []*task.Draft
	for i, spec := range specs {
		agent, err := manager.FindAgent(applied.Sandbox, spec.Agent)
		if err != nil {
			return drafts, err
		}
		spec.Agent = agent.Name
		draft, err := q.NewDraft(ctx, spec, tree)
		if err != nil {
			return drafts, err
		}
		drafts = append(drafts, draft)

		// The tasks of a group are attempts at the same prompt, so they must all start from the same files.
		isLaterAttempt := i > 0 && spec.Group != "" && spec.Group == specs[i-1].Group
		if isLaterAttempt && !draft.SameTree(drafts[i-1]) {
			return drafts, hint.Wrap(errors.New("the workspace changed while it was copied for the attempts"),
				"try again when nothing writes to it")
		}
	}
	return drafts, nil
}

// checkBranchName refuses a name that git does not accept for a branch. An empty name stands for the default.
func checkBranchName(ctx context.Context, branch string) error {
	if branch == "" {
		return nil
	}
	return hint.Wrap(clone.CheckName(ctx, branch), "`git help check-ref-format` has the rules")
}

// workspaceOf returns the workspace that is copied for a task. The result is empty if the sandbox has no workspace.
func workspaceOf(ctx context.Context, applied *state.Applied) task.Workspace {
	for _, share := range applied.Shares {
		if share.Name == "" { // only the workspace has no name
			return task.Workspace{
				Source: share.Source,
				Rules:  project.ScanRules(ctx, applied.Sandbox, applied.Shares, "" /* heldFiles */),
				Author: git.Identity(ctx, applied.Sandbox),
			}
		}
	}
	return task.Workspace{}
}
