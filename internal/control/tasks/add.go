package tasks

import (
	"context"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// Add implements [Service]. It checks the task and captures the workspace first, and only then boots the
// sandbox. So a mistake costs no boot, and edits that the user makes during the boot stay out of the task.
func (l *Local) Add(ctx context.Context, spec task.Spec) (Task, error) {
	if err := checkBranchName(ctx, spec.Branch); err != nil {
		return Task{}, err
	}
	dir, err := l.project.StateDir()
	if err != nil {
		return Task{}, err
	}

	var q *Queue
	var draft *task.Draft
	capture := func(target project.Target, agent config.Agent) (err error) {
		q, err = l.openQueue(ctx, dir)
		if err != nil {
			return err
		}
		spec.Agent = agent.Name
		draft, err = q.NewDraft(ctx, spec, workspaceOf(ctx, target.Applied))
		return err
	}
	_, err = l.project.PrepareAgent(ctx, dir, project.AgentRequest{Name: spec.Agent, ForTask: true, BeforeBoot: capture})
	defer draft.Discard()
	if err != nil {
		return Task{}, err
	}
	l.project.WarnIfOutdated(dir)

	added, err := draft.Enqueue(ctx)
	if err != nil {
		return Task{}, err
	}
	l.project.WarnAboutClone(q.Path(added.ID, clone.DirName))
	q.notify(ctx, added)
	return q.wrap(added), nil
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
				Rules:  project.ScanRules(ctx, applied.Sandbox, applied.Shares, ""),
				Author: git.Identity(ctx, applied.Sandbox),
			}
		}
	}
	return task.Workspace{}
}
