package scan

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// walk scans a directory and everything below it. state says how the path rules classify dir.
func (s *Scanner) walk(ctx context.Context, dir string, state pathrule.State) {
	entries, err := readDir(dir)
	// If an unreadable directory belongs to another user, it is harmless, because the guest cannot enter it either. If the
	// directory is the user's own, the guest may have made it unreadable to hide files from the scan.
	if errors.Is(err, fs.ErrPermission) && isOwnedByUser(dir) {
		err := fmt.Errorf("cannot look for files to protect in %s", dir)
		s.unreadableErr = hint.Wrap(err, "make it readable with chmod u+rx, or hide it")
	}

	isGitDir := false
	if slices.ContainsFunc(entries, suggestsGitDir) {
		isGitDir = s.inspectGitDir(ctx, dir)
	}

	for _, entry := range entries {
		name := entry.Name()
		path := filepath.Join(dir, name)
		kind := pathrule.KindOf(entry.Type())
		entryState := state.Step(name, kind)
		class := entryState.Class()

		// Some names show that there is more to protect.
		switch {
		case name == envrcName:
			s.readEnvrc(dir)
		case name == ".git" && class != pathrule.Hidden:
			s.inspectWorkTree(ctx, dir)
		case name == "refs" && !state.InGit() && s.hasHeldHead(dir): // The guest has made a bare repository here.
			s.hold(dir, pathrule.WhyGit)
		}

		// Whatever its name is, record the entry itself if it is guarded, or descend into it.
		switch {
		case kind == pathrule.Link && class != pathrule.Shared:
			s.addGuardedLink(path)
		case kind == pathrule.File && class == pathrule.Held:
			if inode, ok := InodeAt(path); ok {
				s.result.Inodes[inode] = true
			}
		case kind == pathrule.Directory && class != pathrule.Hidden:
			isGitData := isGitDir && pathrule.IsGitData(name)
			if !isGitData && ctx.Err() == nil {
				s.walk(ctx, path, entryState)
			}
		}
	}
}

// hasHeldHead reports whether the guest has written a git HEAD file in dir that is held for review.
func (s *Scanner) hasHeldHead(dir string) bool {
	return s.heldDir != "" && git.HasHead(s.heldDir+dir)
}

// addGuardedLink records a symbolic link at a held or hidden path, so that the same rules apply to its target.
func (s *Scanner) addGuardedLink(path string) {
	target := s.followLinks(path)
	isNew := s.markSeen("link", path, target)
	if isNew {
		s.result.Findings.Links = append(s.result.Findings.Links, pathrule.Symlink{From: path, To: target})
	}
}

// suggestsGitDir reports whether an entry is a file that every git directory has.
func suggestsGitDir(entry fs.DirEntry) bool {
	return !entry.IsDir() && (entry.Name() == "HEAD" || entry.Name() == "config")
}

func isOwnedByUser(path string) bool {
	var stat unix.Stat_t
	err := unix.Lstat(path, &stat)
	return err == nil && int(stat.Uid) == os.Geteuid()
}

// readDir lists a directory without following any symbolic link, because
// the guest may put a link in the place of a directory at any moment.
func readDir(path string) ([]fs.DirEntry, error) {
	dir, err := hostfs.OpenDirPath(path)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	// With the final dot, the call also needs permission to enter the directory.
	return os.ReadDir(fds.PathOf(dir) + "/.")
}
