package clone

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file describes a guest's work to the user, as a list of changes or as a patch.

// A Change is one file that the guest has changed since it got its copy.
type Change struct {
	// Path is the file's path on the host.
	Path   string     `json:"path"`
	Status git.Status `json:"status"`
	// Why is the reason that the file is protected. It is set if the host would run the file, or read the file as
	// configuration, after a checkout.
	Why string `json:"why,omitempty"`
	// Branch names the guest's branch that has the change. It is empty for a change in the guest's working tree.
	Branch string `json:"branch,omitempty"`
	// Added and Removed count lines. They are 0 for a binary file, and for a change on another branch.
	Added   int `json:"added,omitempty"`
	Removed int `json:"removed,omitempty"`
}

// Changes lists the changes to the guest's working trees, followed by the changes on the guest's other branches.
func (w *Work) Changes(ctx context.Context, rules *pathrule.Rules) ([]Change, error) {
	var changes []Change
	for _, r := range w.reports {
		workTree := filepath.Join(w.clone.Source, r.Path)
		found, err := diffTrees(ctx, r.quarantine, workTree, r.Base.Tree, r.current.Tree, rules)
		if err != nil {
			return nil, err
		}
		changes = append(changes, found...)
	}

	for _, r := range w.reports {
		for _, branch := range slices.Sorted(maps.Keys(r.sideRefs)) {
			raw, err := r.quarantine.RawDiffsSince(ctx, r.Tips, r.sideRefs[branch])
			if err != nil {
				return nil, err
			}
			changes = append(changes, parseChanges(raw, filepath.Join(w.clone.Source, r.Path), branch, rules)...)
		}
	}
	return slices.Compact(changes), nil // consecutive commits of a branch often change the same file
}

// ChangesBetween lists what differs between two commits or trees of one of the user's repositories.
func ChangesBetween(ctx context.Context, repo git.Repo, from, to string, rules *pathrule.Rules) ([]Change, error) {
	return diffTrees(ctx, repo, repo.WorkTree, from, to, rules)
}

func diffTrees(ctx context.Context, repo git.Repo, workTree, from, to string, rules *pathrule.Rules) ([]Change, error) {
	diff := func(format string) (string, error) {
		return repo.Run(ctx, "diff-tree", "-r", "-z", format, "--no-renames", "--ignore-submodules=none", from, to)
	}
	raw, err := diff("--raw")
	if err != nil {
		return nil, err
	}
	if raw == "" {
		return nil, nil
	}
	counts, err := diff("--numstat")
	if err != nil {
		return nil, err
	}

	// Both formats list the same files in the same order. A binary file has "-" for its counts, which leaves them at 0.
	changes := parseChanges(raw, workTree, "", rules)
	records := git.SplitNUL(counts)
	for i := range min(len(changes), len(records)) {
		_, _ = fmt.Sscan(records[i], &changes[i].Added, &changes[i].Removed)
	}
	return changes, nil
}

// parseChanges returns the changes in a raw diff from the repository whose working tree on the host is workTree. branch
// is the value for [Change.Branch].
func parseChanges(raw, workTree, branch string, rules *pathrule.Rules) []Change {
	var changes []Change
	for _, diff := range git.ParseRaw(raw) {
		hostPath := filepath.Join(workTree, diff.Path)
		state := rules.At(hostPath, diff.Kind)
		why := state.Reason()
		if state.Class() == pathrule.Hidden {
			why = "in the place of a hidden file"
		}
		changes = append(changes, Change{Path: hostPath, Status: diff.Status, Why: why, Branch: branch})
	}
	return changes
}

// Patch returns the changes to the guest's working trees as a unified diff.
// If binary is true, the diff includes the content of binary files, so that git can apply all of it.
func (w *Work) Patch(ctx context.Context, binary bool) (string, error) {
	var patch strings.Builder
	for _, r := range w.reports {
		args := patchArgs(r.Path)
		if binary {
			args = append(args, "--binary")
		}

		diff, err := r.quarantine.Run(ctx, append(args, r.Base.Tree, r.current.Tree)...)
		if err != nil {
			return "", err
		}
		if diff != "" {
			patch.WriteString(diff + "\n")
		}
	}
	return patch.String(), nil
}

// Changed reports whether the guest has done any work.
func (w *Work) Changed() bool {
	return slices.ContainsFunc(w.reports, func(r *report) bool {
		return r.current != r.Base || len(r.sideRefs) > 0 || len(r.strayDirs) > 0
	})
}

// UnpullableDirs returns the host paths of the directories whose work cannot be pulled.
func (w *Work) UnpullableDirs() []string {
	var paths []string
	for _, r := range w.reports {
		for _, dir := range r.strayDirs {
			paths = append(paths, filepath.Join(w.clone.Source, dir))
		}
	}
	return paths
}

// StartedDirty reports whether the guest's copy included work that the user had not committed.
func (w *Work) StartedDirty(ctx context.Context) bool {
	top := w.top()
	committedTree, _ := top.quarantine.Resolve(ctx, top.Base.Head+"^{tree}")
	differedFromHead := top.Base.Head != "" && committedTree != top.Base.Tree
	// For a task, the uncommitted work has become the commit Base.Head, so only Dirty shows it.
	return differedFromHead || top.Dirty
}

// Plain reports whether the workspace is not a repository, and so has no branch to pull to.
func (w *Work) Plain() bool { return w.clone.Plain }

// MarkPatchSaved records that the work's patch is safely on the host. It is for a workspace that is not a repository,
// whose work comes back as a patch.
func (w *Work) MarkPatchSaved() error {
	if w.clone.ForTask {
		return nil // a task already has its work on a branch of the clone's own repository
	}
	top := w.top()
	top.Pulled = map[string]pullRecord{"": {repoState: top.current}} // A patch has no branch, so the name is empty.
	return w.clone.save()
}
