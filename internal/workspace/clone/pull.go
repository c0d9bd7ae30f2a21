package clone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file puts a guest's work on branches of the user's repositories.

// A Branch is a branch that a pull has created, has moved, or has found to be up to date.
type Branch struct {
	// Repository is the top of the working tree of the repository that has the branch.
	Repository string `json:"repository"`
	Name       string `json:"name"`
	Commit     string `json:"commit"`
	// Moved is false if the branch was at Commit before the pull.
	Moved bool `json:"moved"`

	// report is the guest's report on the repository.
	report *report
	// guestState is the state of the guest's repository that Commit stands for.
	guestState repoState
	// oldCommit is where the branch was before the pull. It is empty if the branch did not exist.
	oldCommit string
}

// A BranchTakenError says why a pull refuses to move a branch.
type BranchTakenError struct{ Branch, Why string }

func (e BranchTakenError) Error() string { return "branch " + e.Branch + " " + e.Why }

// reflogMessage marks a pull in a branch's reflog, so that a later pull can tell that vivarium last moved the branch.
const reflogMessage = "vivarium pull"

// Pull puts the guest's work on the named branch, in each repository that has work. Each of the guest's other branches,
// tags, stashes and worktrees goes to a side branch. For example, in a pull to "work", the guest's branch "fix" becomes
// "work.fix". If any of these branches must not be moved, Pull moves none, and returns a [BranchTakenError].
func (w *Work) Pull(ctx context.Context, name string) ([]Branch, error) {
	if err := CheckName(ctx, name); err != nil {
		return nil, err
	}
	branches, err := w.planBranches(ctx, name)
	if err != nil {
		return nil, err
	}

	for i := range branches {
		if err := branches[i].check(ctx); err != nil {
			return nil, err
		}
	}
	for _, branch := range branches {
		updateErr := branch.update(ctx)
		saveErr := w.clone.save()
		if err := errors.Join(updateErr, saveErr); err != nil {
			return nil, err
		}
	}

	slices.Reverse(branches) // planBranches put nested repositories first, but the result lists their parents first.
	return branches, nil
}

// PullToUnique is like [Work.Pull], but if the wanted name is taken, it appends "-2", "-3" and so on until a name is
// free. It also returns the name that it used.
func (w *Work) PullToUnique(ctx context.Context, wanted string) ([]Branch, string, error) {
	name := wanted
	for suffix := 2; ; suffix++ {
		branches, err := w.Pull(ctx, name)
		if _, taken := errors.AsType[BranchTakenError](err); !taken {
			return branches, name, err
		}
		name = fmt.Sprint(wanted, "-", suffix)
	}
}

// planBranches returns the branches that a pull to name should set, and creates the commits that they need in each
// repository's temporary object directory. Nested repositories come first, because a submodule's commit goes into the
// tree of its parent.
func (w *Work) planBranches(ctx context.Context, name string) ([]Branch, error) {
	var branches []Branch
	for _, r := range slices.Backward(w.reports) {
		for _, side := range slices.Sorted(maps.Keys(r.sideRefs)) {
			branches = append(branches, Branch{
				Name:       name + "." + side,
				Commit:     r.sideRefs[side],
				report:     r,
				guestState: repoState{Head: r.sideRefs[side]},
			})
		}

		tree, err := w.treeWithSubmodules(ctx, r, name, branches)
		if err != nil {
			return nil, err
		}
		// A Dirty repository never counts as unchanged, because its base is a commit that the user's repository lacks.
		unchanged := r.current == r.Base && tree == r.Base.Tree && !r.Dirty
		alwaysGetsBranch := w.clone.ForTask && r.Path == ""
		if unchanged && !alwaysGetsBranch {
			continue
		}

		commit, err := w.commitFor(ctx, r, name, tree)
		if err != nil {
			return nil, err
		}
		branches = append(branches, Branch{Name: name, Commit: commit, report: r, guestState: r.current})
	}
	return branches, nil
}

// treeWithSubmodules returns the current tree of r, with each submodule set to the commit that has the submodule's
// work. planned has the branches that are planned so far, and name is the branch that gets each submodule's work.
func (w *Work) treeWithSubmodules(ctx context.Context, r *report, name string, planned []Branch) (string, error) {
	var entries strings.Builder
	for _, branch := range planned {
		child := branch.report
		if branch.Name != name || !child.Submodule || w.parentOf(child) != r {
			continue
		}
		if branch.Commit == child.current.Head {
			continue // the guest's own tree already has this commit
		}
		relative, _ := filepath.Rel(cmp.Or(r.Path, "."), child.Path)
		entries.WriteString(git.SubmoduleMode + " " + branch.Commit + "\t" + relative + "\x00")
	}
	if entries.Len() == 0 {
		return r.current.Tree, nil
	}

	withIndex := r.quarantine.WithEnv("GIT_INDEX_FILE=" + filepath.Join(w.scratch.Dir, "index"))
	if _, err := withIndex.Run(ctx, "read-tree", r.current.Tree); err != nil {
		return "", err
	}
	if _, err := withIndex.RunWithInput(ctx, entries.String(), "update-index", "-z", "--index-info"); err != nil {
		return "", err
	}
	return withIndex.Run(ctx, "write-tree")
}

// parentOf returns the report on the innermost repository that contains child, or nil for the top repository.
func (w *Work) parentOf(child *report) *report {
	var parent *report // Parents come first in w.reports, so the last match is the innermost.
	for _, r := range w.reports {
		if r != child && hostfs.Within("/"+child.Path, "/"+r.Path) {
			parent = r
		}
	}
	return parent
}

// commitFor returns a commit with the given tree, to put on branch. It reuses a commit that has this tree if it can:
// the guest's HEAD, or else the commit of the last pull if the guest has changed nothing since. Otherwise it creates a
// commit on top of the guest's HEAD.
func (w *Work) commitFor(ctx context.Context, r *report, branch, tree string) (string, error) {
	candidates := []string{r.current.Head}
	lastPull := r.Pulled[branch]
	if lastPull.repoState == r.current {
		candidates = append(candidates, lastPull.Commit)
	}

	for _, commit := range candidates {
		if commit == "" {
			continue
		}
		commitsTree, err := r.quarantine.Resolve(ctx, commit+"^{tree}")
		if err != nil {
			return "", err
		}
		if commitsTree == tree {
			return commit, nil
		}
	}

	message := cmp.Or(w.Message, "Uncommitted work from the sandbox")
	return commitTree(ctx, r.quarantine, w.Author, message, tree, r.current.Head)
}

// check fills in b.Repository, b.Moved and b.oldCommit, and returns an error if the pull must not set the branch.
func (b *Branch) check(ctx context.Context) error {
	userRepo := b.report.Git
	ref := "refs/heads/" + b.Name
	b.Repository = userRepo.WorkTree
	if _, err := userRepo.Run(ctx, "check-ref-format", ref); err != nil {
		return fmt.Errorf("the guest has a branch that cannot be pulled as %q", b.Name)
	}

	oldCommit, err := userRepo.Resolve(ctx, ref)
	if err != nil {
		return err
	}
	b.oldCommit = oldCommit
	b.Moved = oldCommit != b.Commit
	if !b.Moved {
		return nil
	}
	return b.checkMovable(ctx)
}

// checkMovable returns a [BranchTakenError] if the branch is checked out, or if moving it could lose work.
// A pull may replace only the result of this clone's last pull, or an earlier sandbox's work that has been merged.
func (b *Branch) checkMovable(ctx context.Context) error {
	userRepo := b.report.Git
	ref := "refs/heads/" + b.Name
	worktrees, err := userRepo.Run(ctx, "worktree", "list", "--porcelain")
	if err != nil {
		return err
	}
	if strings.Contains(worktrees+"\n", "\nbranch "+ref+"\n") {
		return BranchTakenError{Branch: b.Name, Why: "is checked out"}
	}
	isNew := b.oldCommit == ""
	isAtOwnLastPull := b.oldCommit == b.report.Pulled[b.Name].Commit
	if isNew || isAtOwnLastPull {
		return nil
	}

	// The reflog shows whether an earlier sandbox's pull put the branch where it is.
	lastMove, _ := userRepo.Run(ctx, "log", "--walk-reflogs", "--max-count=1", "--format=%H %gs", ref, "--")
	if lastMove != b.oldCommit+" "+reflogMessage {
		return BranchTakenError{Branch: b.Name, Why: "has commits that no pull put there"}
	}

	// Every commit on the branch must stay reachable, either from the new commit or from another ref.
	lost, err := b.report.quarantine.Run(ctx, "rev-list", "--max-count=1", b.oldCommit,
		"--not", b.Commit, "--exclude="+b.Name, "--branches", "--tags", "--remotes")
	if err != nil {
		return err
	}
	if lost != "" {
		return BranchTakenError{Branch: b.Name, Why: "holds an earlier sandbox's work, which is not merged"}
	}
	return nil
}

// update moves the branch if it has to move, and notes the pull in the clone's record, which the caller must save.
func (b Branch) update(ctx context.Context) error {
	if b.Moved {
		if err := b.move(ctx); err != nil {
			return err
		}
	}

	b.report.recordPull(b.Name, pullRecord{repoState: b.guestState, Commit: b.Commit})
	return nil
}

// move points the branch at b.Commit, but only after the user's repository has everything that the commit needs.
func (b Branch) move(ctx context.Context) error {
	r := b.report
	missing, store, err := r.missingLFS(ctx, b.Commit)
	if err != nil {
		return err
	}
	if len(missing) > 0 {
		if err := r.fetchLFS(ctx, missing, store); err != nil {
			return err
		}
	}

	usersObjectDir := r.Git.ObjectDirs()[0] // The repository's own directory always comes first.
	if err := r.copyNewObjects(ctx, usersObjectDir, b.Commit); err != nil {
		return err
	}
	// rev-list fails if the user's repository still lacks an object that the commit needs.
	_, err = r.Git.Run(ctx, "rev-list", "--objects", "--quiet", "--missing=allow-promisor", b.Commit, "--not", "--all")
	if err != nil {
		return fmt.Errorf("checking the copy of the guest's work: %w", err)
	}

	// With the old commit as its last argument, update-ref fails if the branch has moved since it was checked.
	durable := r.Git.WithEnv(ownIdentity...).WithSetting("core.fsync=reference")
	_, err = durable.Run(ctx,
		"update-ref", "--no-deref", "--create-reflog", "-m", reflogMessage, "refs/heads/"+b.Name, b.Commit, b.oldCommit)
	return err
}

// copyNewObjects copies the guest's objects from their temporary object directory to the object directory dir. It
// copies every object that the commits or trees in revisions need, unless it is already reachable from the user's refs.
func (r *report) copyNewObjects(ctx context.Context, dir string, revisions ...string) error {
	args := []string{"rev-list", "--objects", "--no-object-names", "--missing=allow-promisor"}
	args = append(args, revisions...)
	args = append(args, "--not", "--all")
	ids, err := r.quarantine.Run(ctx, args...)
	if err != nil {
		return err
	}
	if ids == "" {
		return nil
	}
	return r.quarantine.CopyObjects(ctx, ids, dir)
}

// recordPull notes what is now on a branch.
func (r *repo) recordPull(branch string, pulled pullRecord) {
	if r.Pulled == nil {
		r.Pulled = map[string]pullRecord{}
	}
	r.Pulled[branch] = pulled
}
