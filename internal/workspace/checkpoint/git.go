package checkpoint

import (
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file has the two exceptions that an undo makes for git, which the user and the guest run side by side.

// isGitIndex reports whether a path is the index of a working tree.
func isGitIndex(path string) bool {
	return strings.HasSuffix(path, "/index") && strings.Contains(path, "/.git/")
}

// isRefresh reports whether two states of a name look like the same git index. `git status` replaces the index with a
// new file of the same size, in which only timestamps differ. Editors run that command all the time, so such a
// replacement must not count as anybody's change.
func (c *change) isRefresh(a, b state) bool {
	return c.isGitIndex && a.isFile() && b.isFile() && a.Size == b.Size && a.ID != b.ID
}

// keepObjectsInUse keeps an undo from removing git objects that the user may need. If the user has moved a ref since
// the target checkpoint, that ref may lead to objects that the guest added. All the guest's objects in that repository
// then stay, since an unused object does no harm.
func (p *plan) keepObjectsInUse(steps []*step) {
	isInUse := map[string]bool{}
	for _, s := range steps {
		end := strings.LastIndex(s.path, "/objects/")
		removesFile := s.action == replace && s.have.isFile() && !s.want.exists()
		if end < 0 || !removesFile {
			continue
		}
		gitDir := strings.TrimSuffix(s.path[:end], "/lfs") // Objects are in GITDIR/objects or in GITDIR/lfs/objects.
		if _, isKnown := isInUse[gitDir]; !isKnown {
			isInUse[gitDir] = git.HasHead(gitDir) && p.hasUsersNewRef(gitDir)
		}
		if isInUse[gitDir] {
			s.action = leave
		}
	}
}

// hasUsersNewRef reports whether the host has written a ref or a reflog of a git directory since the target.
func (p *plan) hasUsersNewRef(gitDir string) bool {
	since := p.history.checkpoints[p.target].Time.UnixNano()
	found := false
	check := func(path string) {
		s, _ := p.tree.stat(path)
		events := p.history.names[path]
		isGuestVersion := len(events) > 0 && p.isAsTheGuestLeftIt(events, s)
		if s.isFile() && s.Modified > since && !isGuestVersion {
			found = true
		}
	}

	check(filepath.Join(gitDir, "HEAD"))
	check(filepath.Join(gitDir, "packed-refs"))
	for _, name := range []string{"refs", "reftable", "logs", "worktrees"} {
		_ = p.tree.walk(filepath.Join(gitDir, name), check) // A repository lacks some of these directories.
	}
	return found
}
