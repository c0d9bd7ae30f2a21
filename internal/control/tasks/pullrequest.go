package tasks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/landing"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/lfs"
)

// A PullRequest is the result of [OpenPullRequest]. Its fields appear in --json.
type PullRequest struct {
	Task   string `json:"task"`
	Branch string `json:"branch"`
	// Commit is the tip of Branch on the remote.
	Commit string `json:"commit"`
	URL    string `json:"url"`
}

// PullRequestOptions are the options of [OpenPullRequest].
type PullRequestOptions struct {
	LandOptions
	// Remote is the name of the git remote to push to. The default is origin. A fleet's task is on its remote already.
	Remote string
	// Base is the branch to merge into. The default is the repository's default branch.
	Base  string
	Draft bool
}

// OpenPullRequest pushes a task's own changes with the user's git, and opens a pull request with the user's gh.
func OpenPullRequest(ctx context.Context, service Service, t Task, opts PullRequestOptions) (PullRequest, error) {
	result := PullRequest{Task: t.ID, Branch: t.Branch}
	if t.Fleet != nil && (opts.Squash || opts.Remote != "") {
		return result, errors.New("a fleet has pushed the task's branch already, so --squash and --push-to do not apply")
	}
	if _, err := hostcmd.Find("gh"); err != nil {
		return result, hint.Wrap(err, "install GitHub's command, from https://cli.github.com")
	}
	details, work, err := landableWork(ctx, service, t, opts.LandOptions)
	if err != nil {
		return result, err
	}
	plan, err := planOnOwnBase(ctx, details, work, opts.LandOptions)
	if err != nil {
		return result, err
	}

	var remoteURL string
	if t.Fleet != nil {
		remoteURL, result.Commit = t.Fleet.Remote, work.Tip
	} else {
		remoteURL, result.Commit, err = push(ctx, plan, work, cmp.Or(opts.Remote, "origin"), t.Branch)
		if err != nil {
			return result, err
		}
	}

	args := []string{
		"pr", "create", "--repo=" + pathrule.Redact(remoteURL), "--head=" + t.Branch,
		"--title=" + titleOf(t), "--body=" + describe(details),
	}
	if opts.Base != "" {
		args = append(args, "--base="+opts.Base)
	}
	if opts.Draft {
		args = append(args, "--draft")
	}
	// gh runs in "/", because inside the repository it would run git, which would obey the task's .gitattributes.
	url, err := hostcmd.Run(ctx, "/", "gh", args...)
	result.URL = strings.TrimSpace(url)
	return result, hint.Wrap(err, "branch "+t.Branch+" is pushed")
}

// planOnOwnBase plans to put a task's work on the user's last commit from before the task.
func planOnOwnBase(ctx context.Context, t Details, work landing.Work, opts LandOptions) (*landing.Plan, error) {
	onto := work.Base
	if work.BaseIsUncommitted { // Base is vivarium's commit of the user's uncommitted work, so take its parent.
		onto += "^"
	}
	onto, err := work.Repo.Resolve(ctx, onto)
	if err != nil {
		return nil, err
	}
	if onto == "" {
		return nil, fmt.Errorf("the repository had no commit when task %s was added", t.ID)
	}
	plan, err := planLanding(ctx, t, work, onto, opts)
	if err != nil {
		return nil, err
	}
	if plan.IsEmpty() {
		return nil, fmt.Errorf("task %s has changed nothing", t.ID)
	}
	return plan, nil
}

// push creates a plan's commits, and pushes them to a branch of a remote. It overwrites an earlier push of the same
// task, but fails if somebody else has pushed to the branch since.
func push(
	ctx context.Context, plan *landing.Plan, work landing.Work, remote, branch string,
) (url, tip string, err error) {
	url, _ = work.Repo.Run(ctx, "config", "--get", "remote."+remote+".url")
	if url == "" {
		return "", "", hint.Wrap(fmt.Errorf("the repository has no remote %q", remote), "name one with --push-to")
	}
	commits, err := plan.Commit(ctx)
	if err != nil {
		return "", "", err
	}

	tip = commits[len(commits)-1] // planOnOwnBase has refused an empty plan.
	if err := pushLFS(ctx, work.Repo, remote, tip); err != nil {
		return "", "", err
	}

	ref := "refs/heads/" + branch
	// The push may replace only the commit that vivarium last pushed, which pushedRef remembers. A remote-tracking ref
	// could not serve that purpose, because any fetch moves it.
	pushedRef := "refs/vivarium/pushed/" + branch
	pushed, err := work.Repo.Resolve(ctx, pushedRef)
	if err != nil {
		return "", "", err
	}
	if _, err := work.Repo.Run(ctx, "push", "--force-with-lease="+ref+":"+pushed, "--", remote, tip+":"+ref); err != nil {
		return "", "", err
	}
	_, err = work.Repo.Run(ctx, "update-ref", pushedRef, tip)
	return url, tip, err
}

// pushLFS uploads a commit's new Git LFS objects. Git's pre-push hook would do that, but vivarium runs no hook.
func pushLFS(ctx context.Context, repo git.Repo, remote, tip string) error {
	objects, err := lfs.Referenced(ctx, repo, tip, "--not", "--remotes="+remote)
	if err != nil {
		return err
	}
	store, err := lfs.StoreOf(ctx, repo)
	if err != nil {
		return err
	}
	return lfs.Push(ctx, repo, remote, store.Present(objects))
}

// describe returns the description of a task's pull request, as Markdown.
func describe(t Details) string {
	verdict := "The work was not verified."
	failedVerification := t.Verification != nil && !t.Verification.Passed
	if t.Verified() || failedVerification {
		verdict = codeBlock(t.Verification.Summary())
	}
	prompts := strings.Join(append([]string{t.Prompt}, t.FollowUps...), "\n\n")
	return fmt.Sprintf("## Prompt\n\n%s\n\n## Result, in the agent's words\n\n%s\n\n## Verdict\n\n%s\n\n"+
		"Agent `%s`, task `%s`: %s.\n", codeBlock(prompts), codeBlock(t.Result), verdict, t.Agent, t.ID, t.State)
}

// codeBlock returns text as an indented code block of Markdown, in which GitHub ignores "@name" and "fixes #1". It cuts
// the text so that the three blocks of [describe] fit in a pull request's description.
func codeBlock(text string) string {
	const maxLength = 20_000
	block := "    " + strings.ReplaceAll(termtext.Block(text), "\n", "\n    ")
	if len(block) > maxLength {
		return strings.ToValidUTF8(block[:maxLength], "") + "..."
	}
	return block
}
