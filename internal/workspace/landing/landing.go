// Package landing lands a task: it recreates the task's own commits on top of another commit, as a rebase does, and
// moves the user's branch and files to the result. It runs no hook, filter or merge driver, so nothing that came from
// the task runs on the host.
package landing

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// Work is what a task has done, as commits in the user's repository.
type Work struct {
	Repo git.Repo
	// Base is the commit that the task started from, and Tip is the task's last commit.
	Base, Tip string
	// BaseIsUncommitted means that Base is the commit in which vivarium captured the user's uncommitted work.
	BaseIsUncommitted bool
	// Rules say which of the repository's files are protected.
	Rules *pathrule.Rules
}

// A ConflictError lists the files in which a task's changes conflict with the commit that the task is landed on.
type ConflictError struct{ Paths []string }

func (e ConflictError) Error() string {
	return "its changes conflict in:\n" + strings.Join(e.Paths, "\n")
}

// A step is one commit to create.
type step struct {
	// original is the task's commit, and parent is the commit that its changes are relative to.
	original, parent string
	// authorEnv holds the variables that give the new commit the author of the original.
	authorEnv []string
	message   string
	// tree is the new commit's tree.
	tree string
}

// A Plan holds the trees of the commits to create. Making a plan changes no ref and no file.
type Plan struct {
	work Work
	// onto is the commit that the work is landed on.
	onto  string
	steps []step
	// Changes lists what the landing as a whole changes.
	Changes []clone.Change
	// Protected lists the changes of protected files, including those that a later commit takes back.
	Protected []clone.Change
}

// IsEmpty reports whether the landing would change nothing, because all of the work is there already.
func (p *Plan) IsEmpty() bool { return len(p.Changes) == 0 }

// landedTrailer marks how much of a task has been landed, so that a later landing can leave that work out. The later
// landing may be of a follow-up prompt, or of another task that builds on this one. The trailer ends the message of the
// last commit that a landing creates, and its value is the ID of the task's own last commit.
const landedTrailer = "Vivarium-Landed: "

var landedLine = lazy.Regexp(`(?m)^` + landedTrailer + `(.*)\n?`)

// NewPlan works out the commits that put a task's work on top of onto, which is a commit. If squash is true, the plan
// has only one commit, with the given message. The same happens if the task's commits do not start at its base, as when
// the task has amended the commit that vivarium made of the user's uncommitted work.
func NewPlan(ctx context.Context, work Work, onto string, squash bool, message string) (*Plan, error) {
	const maxCommits = 500
	if err := work.checkKeepsHistory(ctx); err != nil {
		return nil, err
	}
	base, err := work.UnlandedBase(ctx, onto)
	if err != nil {
		return nil, err
	}
	steps, err := listSteps(ctx, work.Repo, base, work.Tip)
	if err != nil {
		return nil, err
	}
	startsAtBase := len(steps) > 0 && steps[0].parent == base
	if squash || !startsAtBase {
		steps = []step{{original: work.Tip, parent: base, message: message}}
	}
	if len(steps) > maxCommits {
		return nil, hint.Wrap(fmt.Errorf("the task has over %d commits", maxCommits), "pass --squash")
	}

	plan := &Plan{work: work, onto: onto}
	return plan, plan.merge(ctx, steps)
}

// checkKeepsHistory refuses work that has dropped a commit of the user's, because landing it would revert that commit.
func (w Work) checkKeepsHistory(ctx context.Context) error {
	usersCommit := w.Base
	if w.BaseIsUncommitted {
		usersCommit += "^@" // The user did not make Base, so check its parent instead, if it has one.
	}
	dropped, err := w.Repo.Run(ctx, "rev-list", "--max-count=1", usersCommit, "--not", w.Tip, "--")
	if err != nil {
		return err
	}
	if dropped == "" {
		return nil
	}
	return hint.Wrap(fmt.Errorf("the task's branch has dropped or rewritten your commit %.12s", dropped),
		"take the commits that you want with `git cherry-pick`")
}

// UnlandedBase returns the commit after which the task's work has yet to be landed on onto. That is the task's newest
// commit that an earlier landing has covered, or else the task's base.
func (w Work) UnlandedBase(ctx context.Context, onto string) (string, error) {
	messages, err := w.Repo.Run(ctx,
		"log", "--fixed-strings", "--grep="+landedTrailer, "--format=%B", onto, "--not", w.Base, "--")
	if err != nil {
		return "", err
	}
	commits, err := w.Repo.Run(ctx, "rev-list", "--first-parent", w.Tip, "--not", w.Base, "--")
	if err != nil {
		return "", err
	}
	isLanded := map[string]bool{}
	for _, trailer := range landedLine().FindAllStringSubmatch(messages, -1) {
		isLanded[trailer[1]] = true
	}
	for commit := range strings.FieldsSeq(commits) { // rev-list prints the newest commit first.
		if isLanded[commit] {
			return commit, nil
		}
	}
	return w.Base, nil
}

// listSteps returns the commits from base to tip, oldest first. A merge counts as one change to its first parent.
func listSteps(ctx context.Context, repo git.Repo, base, tip string) ([]step, error) {
	const format, fieldCount = "--format=%H%x00%P%x00%an%x00%ae%x00%aI%x00%B", 6
	listing, err := repo.Run(ctx, "log", "-z", "--reverse", "--first-parent", format, tip, "--not", base, "--")
	if err != nil {
		return nil, err
	}

	var steps []step
	for fields := range slices.Chunk(strings.Split(listing, "\x00"), fieldCount) {
		if len(fields) < fieldCount {
			break
		}
		id, parents, name, email, date, message := fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]
		firstParent, _, _ := strings.Cut(parents, " ")
		steps = append(steps, step{
			original:  id,
			parent:    firstParent,
			authorEnv: []string{"GIT_AUTHOR_NAME=" + name, "GIT_AUTHOR_EMAIL=" + email, "GIT_AUTHOR_DATE=" + date},
			message:   message,
		})
	}
	return steps, nil
}

// merge applies the steps in turn on top of p.onto, and records the resulting trees and changes in the plan. It leaves
// out each step that changes nothing.
func (p *Plan) merge(ctx context.Context, steps []step) error {
	scratch, err := hostfs.NewScratch()
	if err != nil {
		return err
	}
	defer scratch.Close()
	m := merger{repo: p.work.Repo, scratch: scratch.Dir}

	current := p.onto
	for _, s := range steps {
		tree, conflicts, err := m.mergeTrees(ctx, s.parent, current, s.original)
		if err != nil {
			return err
		}
		if len(conflicts) > 0 {
			return ConflictError{Paths: conflicts}
		}
		changes, err := clone.ChangesBetween(ctx, p.work.Repo, current, tree, p.work.Rules)
		if err != nil {
			return err
		}
		if len(changes) == 0 {
			continue
		}
		p.addProtected(changes)
		s.tree = tree
		p.steps = append(p.steps, s)
		current = tree
	}
	p.Changes, err = clone.ChangesBetween(ctx, p.work.Repo, p.onto, current, p.work.Rules)
	return err
}

func (p *Plan) addProtected(changes []clone.Change) {
	for _, change := range changes {
		isListed := slices.ContainsFunc(p.Protected, func(listed clone.Change) bool { return listed.Path == change.Path })
		isProtected := change.Why != ""
		if isProtected && !isListed {
			p.Protected = append(p.Protected, change)
		}
	}
}

var endsWithTrailer = lazy.Regexp(`\n\n([\w-]+: .*\n)+$`)

// Commit creates the plan's commits, and returns their IDs in order. The user is their committer, and signs them if
// git's commit.gpgSign says so. Commit moves no ref.
func (p *Plan) Commit(ctx context.Context) ([]string, error) {
	repo := p.work.Repo
	signs, err := repo.Run(ctx, "config", "--type=bool", "--default=false", "--get", "commit.gpgSign")
	if err != nil {
		return nil, err
	}

	var commits []string
	parent := p.onto
	for i, s := range p.steps {
		// Remove any landedTrailer from the task's own messages. Only the last new commit gets one.
		message := strings.TrimSpace(landedLine().ReplaceAllString(s.message, "")) + "\n"
		if i == len(p.steps)-1 {
			if !endsWithTrailer().MatchString(message) { // Trailers form a paragraph of their own.
				message += "\n"
			}
			message += landedTrailer + p.work.Tip + "\n"
		}
		args := []string{"commit-tree", s.tree, "-p", parent}
		if signs == "true" {
			args = append(args, "--gpg-sign")
		}
		parent, err = repo.WithEnv(s.authorEnv...).RunWithInput(ctx, message, args...)
		if err != nil {
			return nil, err
		}
		commits = append(commits, parent)
	}
	return commits, nil
}

// Head returns the commit that is checked out, if work can be landed on it.
func Head(ctx context.Context, repo git.Repo) (string, error) {
	if operation := repo.OperationInProgress(); operation != "" {
		return "", hint.Wrap(fmt.Errorf("a %s is under way in %s", operation, repo.WorkTree), "finish it, or abort it")
	}
	head, err := repo.Resolve(ctx, "HEAD^{commit}")
	if err != nil {
		return "", err
	}
	if head == "" {
		return "", hint.Wrap(errors.New("the current branch has no commit yet"), "commit your own files first")
	}
	return head, nil
}
