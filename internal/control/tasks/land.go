package tasks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/landing"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// This file lands a task's work, which means putting it on the user's own branch. Only the user's own commands do that.

// LandOptions are the options of [Land] and [OpenPullRequest].
type LandOptions struct {
	// Squash makes one commit of the whole work.
	Squash bool
	// AllowFailed allows the work of a task that has not succeeded. AllowProtected allows changes to protected files.
	AllowFailed, AllowProtected bool
	// Commit, unless it is "", is the commit that the user has reviewed. Any other tip of the task's branch is refused.
	Commit string
	// Warn is called with each warning for the user.
	Warn func(string)
}

// Landed is the result of [Land]. Its fields appear in --json.
type Landed struct {
	Task string `json:"task"`
	// Commits are the new commits, oldest first. The list is empty if the branch had all of the work already.
	Commits []string       `json:"commits"`
	Changes []clone.Change `json:"changes"`
	// Removed holds the IDs of the other attempts that were removed.
	Removed []string `json:"removed,omitempty"`
}

// Land puts a task's own changes on the current branch of the user's repository. If it fails, it has changed nothing.
func Land(ctx context.Context, service Service, t Task, opts LandOptions) (Landed, error) {
	landed := Landed{Task: t.ID, Commits: []string{}, Changes: []clone.Change{}}
	details, work, err := landableWork(ctx, service, t, opts)
	if err != nil {
		return landed, err
	}
	head, err := landing.Head(ctx, work.Repo)
	if err != nil {
		return landed, err
	}
	plan, err := planLanding(ctx, details, work, head, opts)
	if err != nil {
		return landed, err
	}
	if plan.IsEmpty() {
		markLanded(ctx, t, nil /* approved */)
		return landed, nil
	}

	commits, err := plan.Land(ctx)
	if _, collides := errors.AsType[landing.CollisionError](err); collides {
		return landed, hint.Wrap(fmt.Errorf("task %s cannot land: %w", t.ID, err),
			"nothing has changed; commit or stash those files, and land again")
	}
	if err != nil {
		return landed, err
	}
	if filtered := plan.Filtered(ctx); len(filtered) > 0 {
		opts.Warn("warning: vivarium runs no git filter, so these files are as git stores them:\n  " +
			termtext.Block(strings.Join(filtered, "\n  ")) + "\nhint: for Git LFS, run `git lfs checkout`")
	}
	landed.Commits = commits
	landed.Changes = plan.Changes
	var approved []string
	if len(plan.Protected) > 0 { // planLanding has checked that the user allows these changes.
		approved = commits
	}
	markLanded(ctx, t, approved)
	return landed, nil
}

// markLanded takes a local task out of the dashboard's inbox, and records the commits in approved as reviewed.
//
// While a guest is running, any new commit that changes a protected file is flagged for review, because the guest may
// have made it. approved holds the landed commits that the user has already allowed to change such files.
//
// markLanded ignores errors. At worst, the user has to dismiss the task or accept the commits by hand.
func markLanded(ctx context.Context, t Task, approved []string) {
	q, isLocal := t.Handle.(*Queue)
	if !isLocal {
		return
	}
	_, _ = q.Change(ctx, t.ID, (*task.Task).MarkLanded)
	for _, commit := range approved {
		_ = quarantine.Store{Dir: q.Dir.Path(state.HeldDir)}.Unflag(commit)
	}
}

// landableWork returns a task's details and its work. It refuses a task that has not succeeded, unless opts.AllowFailed
// is set, and a branch that has moved away from opts.Commit.
func landableWork(ctx context.Context, service Service, t Task, opts LandOptions) (Details, landing.Work, error) {
	work, err := service.Work(ctx, t)
	if err != nil {
		return Details{}, work, err
	}
	if opts.Commit != "" && opts.Commit != work.Tip {
		err := errkind.VersionChanged.Mark(fmt.Errorf("branch %s has changed since it was shown", t.Branch))
		return Details{}, work, hint.Wrap(err, "open the task's changes, and land it from there")
	}
	details, err := service.Details(ctx, t)
	if err != nil {
		return details, work, err
	}
	if details.State != task.Succeeded && !opts.AllowFailed {
		err := fmt.Errorf("task %s has not succeeded: %s", t.ID, task.Summary(details.State, details.Error, ""))
		return details, work, hint.Wrap(errkind.NotSucceeded.Mark(err), "to take its work anyway, pass --allow-failed")
	}
	if details.Verified() && details.Verification.Commit != work.Tip {
		opts.Warn("warning: branch " + t.Branch + " has changed since it was verified")
	}
	return details, work, nil
}

// planLanding plans to put a task's work on a commit, and refuses protected files unless opts allows them.
func planLanding(
	ctx context.Context, t Details, work landing.Work, onto string, opts LandOptions,
) (*landing.Plan, error) {
	plan, err := landing.NewPlan(ctx, work, onto, opts.Squash, titleOf(t.Task)+"\n\nVivarium-Task: "+t.ID)
	if _, conflicts := errors.AsType[landing.ConflictError](err); conflicts {
		err = errkind.MergeConflict.Mark(fmt.Errorf("task %s cannot land: %w", t.ID, err))
		return nil, hint.Wrap(err, conflictHint(t.Task, work))
	}
	if err != nil {
		return nil, err
	}
	if len(plan.Protected) == 0 || opts.AllowProtected {
		return plan, nil
	}

	var lines []string
	for _, change := range plan.Protected {
		lines = append(lines, termtext.Line(change.Path)+" ("+change.Why+")")
	}
	err = fmt.Errorf("task %s changes files that could run on the host:\n%s", t.ID, strings.Join(lines, "\n"))
	return nil, hint.Wrap(errkind.ProtectedFiles.Mark(err),
		"read them with `git log -p "+t.Branch+"`, and then pass --allow-protected")
}

func conflictHint(t Task, work landing.Work) string {
	advice := "nothing has changed; to have the agent resolve that, run `vivarium task continue --rebase " + t.ID + "`"
	if t.Fleet != nil {
		advice = strings.Replace(advice, "--rebase", "--fleet --rebase", 1)
	}
	if work.BaseIsUncommitted {
		advice += "; if the task builds on work that you had not committed, commit that work first"
	}
	return advice
}

// titleOf returns one line that says what a task was for.
func titleOf(t Task) string {
	const maxLength = 72
	return termtext.Summary(t.Prompt, maxLength)
}

// RemoveOtherAttempts cancels and removes the other attempts at a task's prompt, and returns their IDs. It also deletes
// the local branch of each, unless that branch may have commits of the user's.
func RemoveOtherAttempts(ctx context.Context, service Service, t Task) ([]string, error) {
	work, err := service.Work(ctx, t)
	if err != nil {
		return nil, err
	}
	changes, err := clone.ChangesBetween(ctx, work.Repo, work.Base, work.Tip, work.Rules)
	if err != nil {
		return nil, err
	}
	if len(changes) == 0 {
		return nil, fmt.Errorf("task %s has changed nothing, so the other attempts are kept", t.ID)
	}

	attempts, err := AttemptsOf(ctx, service, t)
	if err != nil {
		return nil, err
	}
	others := slices.DeleteFunc(attempts, func(other Task) bool { return other.ID == t.ID })
	if err := service.Cancel(ctx, others); err != nil {
		return nil, err
	}

	var removed []string
	for _, other := range others {
		if err := service.Remove(ctx, other); err != nil {
			return removed, err
		}
		removed = append(removed, other.ID)
		tip, _ := work.Repo.Resolve(ctx, "refs/heads/"+other.Branch)
		// The user may have committed to the branch. Usually the tip is then no longer the task's last commit. But a
		// follow-up builds on the user's commits and so hides them, which rules out any task with a follow-up.
		hasOnlyAgentCommits := tip == other.Commit && len(other.FollowUps) == 0
		if tip == "" || !hasOnlyAgentCommits {
			continue
		}
		if _, err := work.Repo.Run(ctx, "branch", "--delete", "--force", "--", other.Branch); err != nil {
			return removed, err
		}
	}
	return removed, nil
}

// CheckHasBranch returns an error unless a task has finished and left a branch.
func CheckHasBranch(t Task) error {
	switch {
	case !t.Finished:
		return hint.Wrap(fmt.Errorf("task %s has not finished", t.ID), "wait for it with `vivarium task wait`")
	case t.Patch != "":
		return hint.Wrap(errors.New("the workspace is not a git repository"), "the task's work is in "+t.Patch)
	case t.Commit == "":
		return hint.Wrap(fmt.Errorf("task %s has left no branch", t.ID), "`vivarium task show "+t.ID+"` says why")
	}
	return nil
}

// Work implements [Service]. The work includes any commits that the user has added to the task's branch.
func (l *Local) Work(ctx context.Context, t Task) (landing.Work, error) {
	if err := CheckHasBranch(t); err != nil {
		return landing.Work{}, errkind.WrongState.Mark(err)
	}
	record, err := QueueOf(t).Clone(t.ID)
	if err != nil {
		return landing.Work{}, err
	}
	if record.HasNestedWork(t.Branch) {
		return landing.Work{}, hint.Wrap(clone.ErrNestedWork, "merge branch "+t.Branch+" in each repository with git")
	}

	top := record.Repos[0] // A task with a branch has a clone, and a clone's first repository is the top-level one.
	tip, err := top.Git.Resolve(ctx, "refs/heads/"+t.Branch)
	work := landing.Work{
		Repo:              top.Git,
		Base:              top.Base.Head,
		Tip:               cmp.Or(tip, t.Commit),
		BaseIsUncommitted: top.Dirty,
		Rules:             l.Rules(ctx, t),
	}
	return work, err
}

// Rebase implements [Service].
func (l *Local) Rebase(ctx context.Context, t Task, instructions string) (Task, error) {
	work, err := l.Work(ctx, t)
	if err != nil {
		return t, err
	}
	head, prompt, err := PlanRebase(ctx, t, work, instructions)
	if err != nil {
		return t, err
	}
	if err := project.CheckKeeperIsCurrent(ctx, QueueOf(t).Dir); err != nil {
		return t, err
	}
	return l.change(ctx, t, "continued", prompt, func(t *task.Task) error { return t.Rebase(prompt, head, work.Tip) })
}

// PlanRebase returns the user's current commit, and the prompt that has an agent bring a task's work over to it.
func PlanRebase(ctx context.Context, t Task, work landing.Work, instructions string) (head, prompt string, err error) {
	head, err = landing.Head(ctx, work.Repo)
	if err != nil {
		return "", "", err
	}
	base, err := work.UnlandedBase(ctx, head)
	if err != nil {
		return "", "", err
	}
	if base == work.Tip {
		return "", "", fmt.Errorf("task %s has no work that the current branch lacks", t.ID)
	}

	prompt = fmt.Sprintf("The user's branch has moved, and your checkout is now at its newest commit, without your "+
		"earlier work. Bring that work over with:\n\ngit cherry-pick %s..%s\n\n"+
		"Resolve every conflict so that both your changes and the user's keep working, and finish the cherry-pick.",
		base, work.Tip)
	return head, strings.TrimSpace(prompt + "\n\n" + instructions), nil
}
