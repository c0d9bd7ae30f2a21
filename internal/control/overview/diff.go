package overview

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/landing"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// This file presents three kinds of change as a [Diff]: a task's work, a held item (changes to protected files that
// await review), and the changes since a checkpoint.

const (
	// maxFilePatch limits the patch of each file in a page of several files.
	maxFilePatch = 32 << 10
	// maxPagePatch limits all the patches of a page together. It is enough for the whole patch of any held file.
	maxPagePatch = 4 << 20
)

// A DiffRequest selects a page of a diff.
type DiffRequest struct {
	// Offset and Limit count files.
	Offset, Limit int
	// Contains, unless it is "", selects only the files whose names contain it.
	Contains string
	// File, unless it is "", selects only the file with that ID, and raises the limit on its patch.
	File string
}

// A Diff is a page of changed files. Its fields appear in the HTTP API.
type Diff struct {
	Files []FileDiff `json:"files"`
	// Total counts the selected files on all pages.
	Total int `json:"total"`
	// Protected counts the changed files that could run on the host, whether or not the request selects them.
	// FirstProtected lists the first few, without their patches.
	Protected      int        `json:"protected"`
	FirstProtected []FileDiff `json:"first_protected,omitempty"`
	// Version identifies what was shown: a task's commit, or a held item's version. A client sends it back with its
	// decision about the diff.
	Version string `json:"version,omitempty"`
}

// A FileDiff is one changed file. Its fields appear in the HTTP API.
type FileDiff struct {
	clone.Change
	ID string `json:"id"`
	// Name is the path relative to the workspace, or the absolute path of a file outside the workspace.
	Name  string `json:"name"`
	Patch string `json:"diff"`
	// Clipped means that Patch is incomplete, or is missing because the page is full.
	Clipped bool `json:"clipped,omitempty"`
}

// newDiff returns the page of changes that a request selects, without patches. Names are relative to workspace.
func newDiff(changes []clone.Change, workspace string, request DiffRequest) (Diff, error) {
	const maxFirstProtected = 20
	diff := Diff{Files: []FileDiff{}}
	for _, change := range changes {
		name := strings.TrimPrefix(change.Path, workspace+"/")
		describe := func() FileDiff { return FileDiff{Change: change, ID: hostfs.Key(change.Path), Name: name} }
		isProtected := change.Why != ""
		if isProtected {
			diff.Protected++
		}
		if isProtected && diff.Protected <= maxFirstProtected {
			diff.FirstProtected = append(diff.FirstProtected, describe())
		}

		if !strings.Contains(name, request.Contains) {
			continue
		}
		if request.File != "" && request.File != hostfs.Key(change.Path) {
			continue
		}
		if diff.Total >= request.Offset && len(diff.Files) < request.Limit {
			diff.Files = append(diff.Files, describe())
		}
		diff.Total++
	}
	if request.File != "" && diff.Total == 0 {
		return diff, errkind.NotFound.Mark(fmt.Errorf("the diff has no file with the ID %q", request.File))
	}
	return diff, nil
}

// setPatch stores a file's patch, as far as the request allows, and counts its lines. isWhole is false if the patch has
// already been clipped.
func (f *FileDiff) setPatch(patch string, isWhole bool, request DiffRequest) {
	if _, hunks, hasHunks := strings.Cut(patch, "\n@@"); hasHunks && isWhole {
		f.Added = strings.Count(hunks, "\n+")
		f.Removed = strings.Count(hunks, "\n-")
	}
	if request.File == "" && len(patch) > maxFilePatch {
		patch = patch[:maxFilePatch]
		isWhole = false
	}
	if !isWhole {
		// Drop the incomplete last line. Copying the string lets the rest of the long patch be freed.
		patch = strings.Clone(patch[:strings.LastIndexByte(patch, '\n')+1])
	}
	f.Patch = patch
	f.Clipped = !isWhole
}

// Diff returns a page of the task's changes. If the task is running, the diff is its work so far.
//
// To land a task is to put its work on the user's own branch. If the task can land, the diff is exactly what would
// land, and its Version is set.
func (t Task) Diff(ctx context.Context, request DiffRequest) (diff Diff, err error) {
	work, workErr := t.In.Tasks.Work(ctx, t.Task)
	canLand := workErr == nil
	if canLand {
		return t.landingDiff(ctx, work, request)
	}
	err = t.In.Tasks.WithWork(ctx, t.Task, func(work *clone.Work) error {
		diff, err = t.compare(ctx, work.Comparisons(), request)
		return err
	})
	return diff, err
}

// landingDiff returns the diff of the work that has not landed yet. If all of it has landed, that diff would be empty,
// so landingDiff returns the diff of the whole work instead.
func (t Task) landingDiff(ctx context.Context, work landing.Work, request DiffRequest) (Diff, error) {
	head, err := work.Repo.Resolve(ctx, "HEAD")
	if err != nil {
		return Diff{}, err
	}
	base, err := work.UnlandedBase(ctx, cmp.Or(head, work.Base)) // head is "" on a branch with no commits
	if err != nil {
		return Diff{}, err
	}
	if base == work.Tip {
		base = work.Base
	}
	comparison := clone.Comparison{Repo: work.Repo, From: base, To: work.Tip, Workspace: work.Repo.WorkTree}
	diff, err := t.compare(ctx, []clone.Comparison{comparison}, request)
	diff.Version = work.Tip
	return diff, err
}

// compare returns a page of the changes in a workspace, with their patches. There is one comparison for each of the
// workspace's repositories, and so at least one.
func (t Task) compare(ctx context.Context, comparisons []clone.Comparison, request DiffRequest) (Diff, error) {
	var changes []clone.Change
	comparisonOf := map[string]int{} // maps a changed path to its index in comparisons
	for i, comparison := range comparisons {
		listed, err := comparison.List(ctx, t.In.Tasks.Rules(ctx, t.Task))
		if err != nil {
			return Diff{}, err
		}
		changes = append(changes, listed...)
		for _, change := range listed {
			comparisonOf[change.Path] = i
		}
	}
	diff, err := newDiff(changes, comparisons[0].Workspace, request)
	if err != nil {
		return diff, err
	}

	for i, comparison := range comparisons {
		var files []*FileDiff
		for j := range diff.Files {
			if comparisonOf[diff.Files[j].Path] == i {
				files = append(files, &diff.Files[j])
			}
		}
		if err := readPatches(ctx, comparison, files, request); err != nil {
			return diff, err
		}
	}
	return diff, nil
}

// readPatches fills in the patches of some files of one repository.
func readPatches(ctx context.Context, comparison clone.Comparison, files []*FileDiff, request DiffRequest) error {
	if len(files) == 0 {
		return nil
	}
	var paths []string
	for _, file := range files {
		paths = append(paths, file.Path)
	}
	patch, isClipped, err := comparison.Patch(ctx, paths, maxPagePatch)
	if err != nil {
		return err
	}

	patches := map[string]string{}
	lastName := ""
	for name, part := range git.SplitPatch(patch) {
		patches[name] += part
		lastName = name
	}
	for _, file := range files {
		// If the patch was clipped, the last file in it is incomplete, and any later file is missing.
		isCutOff := isClipped && file.Name == lastName
		isWhole := patches[file.Name] != "" && !isCutOff
		file.setPatch(patches[file.Name], isWhole, request)
	}
	return nil
}

// HeldDiff returns a page of a held item's changes.
func (s *Sandbox) HeldDiff(item project.HeldItem, request DiffRequest) (Diff, error) {
	var changes []clone.Change
	for _, file := range item.Files {
		changes = append(changes, clone.Change{Path: file.Path, Status: file.Status, Why: file.Why})
	}
	diff, err := newDiff(changes, s.ProjectDir(), request)
	for i := range diff.Files {
		file := &diff.Files[i]
		// The search cannot fail, because every file of the diff comes from item.Files.
		j := slices.IndexFunc(item.Files, func(held quarantine.Change) bool { return held.Path == file.Path })
		file.setPatch(item.Files[j].Patch(termtext.Line(file.Name)), true /* isWhole */, request)
	}
	diff.Version = item.Version
	return diff, err
}

// DiffSince returns a page of what an undo to a checkpoint would take back. It leaves out git's own files.
func (s *Sandbox) DiffSince(ctx context.Context, checkpoint string, request DiffRequest) (Diff, error) {
	opts := project.UndoOptions{To: checkpoint}
	// Project.DiffSince asks a function for each path's display name, and makes no patch if that name is "". So this first
	// call only lists the changes. A second call, below, makes the patches for just the files on the page.
	nameNothing := func(string) string { return "" }
	listed, err := s.Project.DiffSince(ctx, s.Dir, opts, nameNothing)
	if err != nil {
		return Diff{}, err
	}
	var changes []clone.Change
	for _, change := range listed.Changes {
		if !change.Directory && !strings.Contains(change.Path, "/.git/") {
			changes = append(changes, clone.Change{Path: change.Path, Status: change.Status})
		}
	}
	diff, err := newDiff(changes, s.ProjectDir(), request)
	if err != nil {
		return diff, err
	}

	names := map[string]string{}
	for _, file := range diff.Files {
		names[file.Path] = termtext.Line(file.Name)
	}
	shown, err := s.Project.DiffSince(ctx, s.Dir, opts, func(path string) string { return names[path] })
	patches := map[string]string{}
	for name, part := range git.SplitPatch(shown.Patch) {
		patches[name] += part
	}
	for i, file := range diff.Files {
		diff.Files[i].setPatch(patches[names[file.Path]], true /* isWhole */, request)
	}
	return diff, err
}
