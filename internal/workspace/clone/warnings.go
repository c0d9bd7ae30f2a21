package clone

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// Warnings returns the ways in which the guest's copy differs from what the user would expect.
func (c *Clone) Warnings() []string {
	var warnings, leftOut []string
	for _, r := range c.Repos {
		if r.Unfinished != "" {
			const format = "the copy was made during an unfinished %[1]s in %[2]s, " +
				"so its files may hold conflict markers, and its git does not know of the %[1]s"
			warnings = append(warnings, fmt.Sprintf(format, r.Unfinished, cmp.Or(r.Path, "the workspace")))
		}
		for _, name := range r.LeftOut {
			leftOut = append(leftOut, path.Join(r.Path, name))
		}
	}

	if len(leftOut) > 0 {
		const format = "the copy lacks any unstaged change to %s, because vivarium runs no git filter on the host; " +
			"`git add` such a file to include it"
		warnings = append(warnings, fmt.Sprintf(format, abbreviateList(leftOut)))
	}
	if c.PointersOnly {
		const warning = "the copy has pointers in place of Git LFS files, because the guest lacks git-lfs; " +
			`add "git-lfs" to tools`
		warnings = append(warnings, warning)
	}
	return warnings
}

// Warnings returns what the user should know about a task's work after a pull.
// branch is the task's own branch, and pulled lists every branch that the pull returned.
func (w *Work) Warnings(ctx context.Context, branch string, pulled []Branch) []string {
	warnings := w.clone.Warnings()

	var sideBranches []string
	for _, b := range pulled {
		if b.Name != branch {
			sideBranches = append(sideBranches, b.Name)
		}
	}
	if len(sideBranches) > 0 && !w.Plain() {
		warnings = append(warnings, "it has more work on "+abbreviateList(sideBranches))
	}

	if slices.ContainsFunc(w.reports, func(r *report) bool { return r.unmerged }) {
		warnings = append(warnings, "it left a merge or rebase unfinished, so its files may hold conflict markers")
	}

	top := w.top()
	if top.Dirty {
		const format = "its branch starts with what you had not committed (%s); " +
			"`vivarium task land` takes only its own work"
		// Base.Head is the commit that vivarium made of the user's uncommitted work.
		names, _ := top.quarantine.Run(ctx,
			"diff-tree", "-r", "-z", "--root", "--no-commit-id", "--name-only", top.Base.Head)
		warnings = append(warnings, fmt.Sprintf(format, abbreviateList(git.SplitNUL(names))))
	}
	return warnings
}

// abbreviateList joins the first few names with commas, and says how many more there are.
func abbreviateList(names []string) string {
	const maxNames = 8
	if len(names) <= maxNames {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s, and %d more", strings.Join(names[:maxNames], ", "), len(names)-maxNames)
}
