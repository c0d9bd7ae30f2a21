package quarantine

import (
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// This file formats held changes as a unified diff.

// gitBulkPattern matches the paths of a git directory's objects, index and sample hooks.
var gitBulkPattern = regexp.MustCompile(
	`/(objects/[0-9a-f]{2}/[0-9a-f]{38,62}|objects/pack/pack-[0-9a-f]+\.[a-z]+|index|hooks/[a-z-]+\.sample)$`,
)

// Patches returns the changes as a unified diff, in which nameOf gives the name to show for each path.
//
// The diff leaves out the objects, index and sample hooks of a new repository, which would bury the repository's
// settings. If any change is a symlink, the diff includes those files after all. Otherwise a symlink could make the
// host run a file that the user has not seen.
func Patches(changes []Change, nameOf func(path string) string) string {
	hasSymlink := slices.ContainsFunc(changes, func(c Change) bool {
		return c.guest != nil && c.guest.mode.Type() == fs.ModeSymlink
	})

	var out strings.Builder
	for _, c := range changes {
		isGitBulk := c.Why == pathrule.WhyGit && c.Group != "" && gitBulkPattern.MatchString(c.Path)
		if hasSymlink || !isGitBulk {
			out.WriteString(c.patch(nameOf(c.Path)))
		}
	}
	return out.String()
}

// patch returns the change as a diff in git's format, with name as the file's name.
func (c Change) patch(name string) string {
	oldLabel := "a/" + name
	newLabel := "b/" + name
	header := "diff --git " + oldLabel + " " + newLabel + "\n"
	switch {
	case c.host == nil:
		header += "new file mode " + gitMode(c.guest.mode) + "\n"
		oldLabel = os.DevNull
	case c.guest == nil:
		header += "deleted file mode " + gitMode(c.host.mode) + "\n"
		newLabel = os.DevNull
	case gitMode(c.host.mode) != gitMode(c.guest.mode):
		header += "old mode " + gitMode(c.host.mode) + "\nnew mode " + gitMode(c.guest.mode) + "\n"
	}

	var texts [2]string // the old text and the new text
	for i, v := range []*version{c.host, c.guest} {
		if v == nil {
			continue
		}
		if v.size > maxText || strings.ContainsRune(v.text, 0) {
			const notShown = "Not shown: the file is binary or over 1 MiB (%d bytes), but the host may still run it\n"
			return header + fmt.Sprintf(notShown, v.size)
		}
		texts[i] = v.text
	}
	return header + udiff.Unified(oldLabel, newLabel, texts[0], texts[1])
}
