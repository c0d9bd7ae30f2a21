package git

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file finds the directories of a repository by following gitrepository-layout(5), mostly without running git.

// ReadPointer returns the path that a pointer file such as .git or commondir contains, without resolving it. It returns
// "" if path is not a regular file, as when .git is a directory.
func ReadPointer(path string) string {
	return strings.TrimRight(strings.TrimPrefix(hostfs.ReadHead(path), "gitdir: "), "\r\n")
}

// Join makes path absolute by joining it to dir. Unlike [filepath.Join], it does not clean the result, because removing
// "link/.." changes where a path leads if link is a symlink.
func Join(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return dir + "/" + path
}

var validHead = lazy.Regexp(`^(ref:\s*refs/|[0-9a-fA-F]{40})`)

// HasHead reports whether git would accept the HEAD file in dir.
func HasHead(dir string) bool {
	target, _ := os.Readlink(dir + "/HEAD") // git also accepts a symlink to a ref
	return strings.HasPrefix(target, "refs/") || validHead().MatchString(hostfs.ReadHead(dir+"/HEAD"))
}

// IsGitDir reports whether git would treat dir as a git directory.
func IsGitDir(dir string) bool {
	common := Repo{Dir: dir}.CommonDir()
	return HasHead(dir) &&
		unix.Access(common+"/objects", unix.X_OK) == nil &&
		unix.Access(common+"/refs", unix.X_OK) == nil
}

// Open returns the repository whose working tree starts at dir, and reports whether that repository exists.
func Open(dir string) (Repo, bool) {
	r := Repo{Dir: dir + "/.git", WorkTree: dir}
	if pointer := ReadPointer(r.Dir); pointer != "" {
		r.Dir = Join(dir, pointer)
	}
	r.Dir = hostfs.Resolve(r.Dir)
	return r, IsGitDir(r.Dir)
}

// Enclosing returns the innermost repository whose working tree contains dir, and reports whether there is one.
// Like git, it does not trust a repository that another user has planted in a parent directory.
func Enclosing(dir string) (Repo, bool) {
	for {
		repo, ok := Open(dir)
		if ok && hasTrustedOwner(repo.Dir) {
			return repo, true
		}
		if dir == "/" {
			return Repo{}, false
		}
		dir = filepath.Dir(dir)
	}
}

// hasTrustedOwner reports whether the current user owns gitDir. Root trusts every owner.
func hasTrustedOwner(gitDir string) bool {
	var stat unix.Stat_t
	if err := unix.Stat(gitDir, &stat); err != nil {
		return false
	}
	return int(stat.Uid) == os.Geteuid() || os.Geteuid() == 0
}

// CommonDir returns the git directory that all the repository's worktrees share.
func (r Repo) CommonDir() string {
	if pointer := ReadPointer(r.Dir + "/commondir"); pointer != "" {
		return hostfs.Resolve(Join(r.Dir, pointer))
	}
	return r.Dir
}

// LinkedTree returns the working tree that r.Dir points back to, if r was made by `git worktree add`. For any other
// repository it returns "".
func (r Repo) LinkedTree() string {
	if pointer := ReadPointer(r.Dir + "/gitdir"); pointer != "" {
		return filepath.Dir(hostfs.Resolve(Join(r.Dir, pointer)))
	}
	return ""
}

// OwnsWorkTree reports whether the git directory itself names r.WorkTree as its working tree. Anyone can write a .git
// file that points at a git directory, but only the directory's owner can make the git directory point back.
func (r Repo) OwnsWorkTree(ctx context.Context) bool {
	isLinkedWorktree := r.CommonDir() != r.Dir
	if isLinkedWorktree {
		return r.LinkedTree() == r.WorkTree && filepath.Dir(r.Dir) == r.CommonDir()+"/worktrees"
	}

	settings, _ := r.Config(ctx, `^core\.worktree$`, "--local")
	return slices.ContainsFunc(settings, func(s Setting) bool {
		return hostfs.Resolve(Join(r.Dir, s.Value)) == r.WorkTree
	})
}

// ObjectDirs returns the repository's object directory, followed by its alternates:
// the object directories that it borrows from, directly or indirectly.
func (r Repo) ObjectDirs() []string {
	dirs := []string{hostfs.Resolve(r.CommonDir() + "/objects")}
	for i := 0; i < len(dirs); i++ { // dirs grows during the loop
		for line := range strings.Lines(hostfs.ReadHead(dirs[i] + "/info/alternates")) {
			line = strings.TrimSuffix(line, "\n")
			if line == "" || line[0] == '#' {
				continue
			}

			dir := hostfs.Resolve(Join(dirs[i], line))
			if _, err := os.Stat(dir); err != nil {
				continue
			}
			if !slices.Contains(dirs, dir) {
				dirs = append(dirs, dir)
			}
		}
	}
	return dirs
}

// OperationInProgress returns the name of the unfinished operation in the working tree, such as "merge".
// It returns "" if no operation is under way.
func (r Repo) OperationInProgress() string {
	operations := []struct{ marker, name string }{
		{"rebase-merge", "rebase"},
		{"rebase-apply", "rebase"},
		{"MERGE_HEAD", "merge"},
		{"CHERRY_PICK_HEAD", "cherry-pick"},
		{"REVERT_HEAD", "revert"},
	}
	for _, operation := range operations {
		if _, err := os.Lstat(r.Dir + "/" + operation.marker); err == nil {
			return operation.name
		}
	}
	return ""
}
