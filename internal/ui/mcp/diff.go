package mcp

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// These limits clip the result of the tool task_diff, because an MCP client limits the size of a result.
// Claude Code accepts 25,000 tokens.
const (
	maxPageBytes     = 32 << 10
	maxListedChanges = 100
)

type diffInput struct {
	taskInput
	Path   string `json:"path,omitempty" jsonschema:"Show only this file or directory: absolute, or workspace-relative."`
	Offset uint32 `json:"offset,omitempty" jsonschema:"The previous next_offset, to read on in a clipped diff."`
}

// A DiffPage is a part of a task's changes. It is the result of the tool task_diff.
type DiffPage struct {
	view.Diff
	// NextOffset is set if the diff is clipped.
	NextOffset int `json:"next_offset,omitempty"`
	// OmittedChanges counts the changed files that are not listed.
	OmittedChanges int `json:"omitted_changes,omitempty"`
}

func diffTask(ctx context.Context, local *tasks.Local, in diffInput) (DiffPage, error) {
	t, err := local.Find(ctx, in.ID)
	if err != nil {
		return DiffPage{}, err
	}

	diff := view.NewDiff()
	rules := local.Rules(ctx, t)
	err = local.WithWork(ctx, t, func(work *clone.Work) error { return diff.ReadWork(ctx, work, rules) })
	if err != nil {
		return DiffPage{}, err
	}
	if in.Path == "" {
		return pageOf(diff, int(in.Offset))
	}

	taskClone, err := tasks.QueueOf(t).Clone(t.ID)
	if err != nil {
		return DiffPage{}, err
	}
	workspace := taskClone.Source // the directory on the host that the task's clone was made from
	diff, err = narrowDiff(diff, workspace, in.Path)
	if err != nil {
		return DiffPage{}, err
	}
	return pageOf(diff, int(in.Offset))
}

// narrowDiff keeps the changes at or below path, which is absolute or relative to the workspace.
func narrowDiff(diff view.Diff, workspace, path string) (view.Diff, error) {
	wanted := filepath.Clean(path)
	if !filepath.IsAbs(wanted) {
		wanted = filepath.Join(workspace, wanted)
	}

	isOutside := func(change clone.Change) bool { return !hostfs.Within(change.Path, wanted) }
	diff.Changes = slices.DeleteFunc(slices.Clone(diff.Changes), isOutside)
	if len(diff.Changes) == 0 {
		return diff, fmt.Errorf("the task has changed nothing at %q; leave out path to list its changes", path)
	}

	var patch strings.Builder
	for name, part := range git.SplitPatch(diff.Patch) {
		if hostfs.Within(filepath.Join(workspace, name), wanted) {
			patch.WriteString(part)
		}
	}
	diff.Patch = patch.String()
	return diff, nil
}

// pageOf clips the list of changes, and returns the part of the patch that starts at offset.
func pageOf(diff view.Diff, offset int) (DiffPage, error) {
	if offset > len(diff.Patch) {
		return DiffPage{}, fmt.Errorf("offset %d is beyond the end of the diff, which has %d bytes; "+
			"pass the next_offset of a result for the same path", offset, len(diff.Patch))
	}

	var page DiffPage
	if len(diff.Changes) > maxListedChanges {
		page.OmittedChanges = len(diff.Changes) - maxListedChanges
		diff.Changes = protectedFirst(diff.Changes)[:maxListedChanges]
	}
	diff.Patch = diff.Patch[offset:]
	if len(diff.Patch) > maxPageBytes {
		diff.Patch = diff.Patch[:pageEnd(diff.Patch)]
		page.NextOffset = offset + len(diff.Patch)
	}
	page.Diff = diff
	return page, nil
}

// protectedFirst moves protected files, which the host could run, to the front, so that clipping the list keeps them.
func protectedFirst(changes []clone.Change) []clone.Change {
	var protected, others []clone.Change
	for _, change := range changes {
		if change.Why != "" { // Why is the reason that the file is protected.
			protected = append(protected, change)
		} else {
			others = append(others, change)
		}
	}
	return append(protected, others...)
}

// pageEnd returns where to cut a patch that is longer than a page: after a line, or else between two characters.
func pageEnd(patch string) int {
	if newline := strings.LastIndexByte(patch[:maxPageBytes], '\n'); newline >= 0 {
		return newline + 1
	}
	end := maxPageBytes // Step back to the start of a character. The bound is for text that is not valid UTF-8.
	for end > maxPageBytes-utf8.UTFMax && !utf8.RuneStart(patch[end]) {
		end--
	}
	return end
}
