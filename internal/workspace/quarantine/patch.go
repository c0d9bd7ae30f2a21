package quarantine

import (
	"io/fs"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file formats held changes as a unified diff.

// gitBulkPattern matches the paths of a git directory's objects, index and sample hooks.
var gitBulkPattern = lazy.Regexp(
	`/(objects/[0-9a-f]{2}/[0-9a-f]{38,62}|objects/pack/pack-[0-9a-f]+\.[a-z]+|index|hooks/[a-z-]+\.sample)$`,
)

// Patches returns the changes as a unified diff, in which nameOf gives the name to show for each path.
//
// The diff leaves out the objects, index and sample hooks of a new repository, so that the user can spot the
// repository's settings. But if any change is a symlink, nothing is left out, because the symlink could point at an
// omitted file and make the host run it unseen.
func Patches(changes []Change, nameOf func(path string) string) string {
	hasSymlink := slices.ContainsFunc(changes, func(c Change) bool {
		return c.guest != nil && c.guest.mode.Type() == fs.ModeSymlink
	})

	var out strings.Builder
	for _, c := range changes {
		isInWholeGitDir := c.Why == pathrule.WhyGit && c.Group != "" // Group is set if a whole directory has changed
		isGitBulk := isInWholeGitDir && gitBulkPattern().MatchString(c.Path)
		if hasSymlink || !isGitBulk {
			out.WriteString(c.Patch(nameOf(c.Path)))
		}
	}
	return out.String()
}

// Patch returns the change as a unified diff of a file with the given name.
func (c Change) Patch(name string) string {
	return git.FormatPatch(name, c.host.forPatch(), c.guest.forPatch(), ", but the host may still run it")
}

// forPatch returns nil if v is nil.
func (v *version) forPatch() *git.PatchFile {
	if v == nil {
		return nil
	}
	return &git.PatchFile{Mode: v.mode, Size: v.size, Text: v.text}
}
