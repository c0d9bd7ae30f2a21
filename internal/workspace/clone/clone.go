// Package clone gives a guest a private copy of the workspace on the guest's own disk, and brings the guest's work
// back as a branch or a patch.
//
// The host's git never runs in a directory that the guest wrote. The guest sends its work as a git pack, which is
// checked in a quarantine before the user's repository gets any of it. In this package "quarantine" has git's meaning:
// a temporary object directory. It is unrelated to package quarantine, which keeps held files.
//
// The layout of a clone's directory on the host is a stored format:
//
//	clone.json   The [Clone] record.
//	objects-N/   The git objects that the user's uncommitted work added to repository N.
//	plain.git/   A repository with a single commit, for a workspace that is not a repository itself.
package clone

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

const (
	formatVersion = 1

	// DirName is the name of the host's directory that holds a clone's record. The directory sits beside the guest's disk
	// image. The cloned files themselves are inside that image.
	DirName = "clone"
	// GuestDir is a second path at which the guest sees the clone. Unlike the workspace's path, it never has other shares
	// mounted inside it.
	GuestDir = "/run/vivarium/clone"
	// guestHistoryDir is the directory in which the guest sees the host's object directories.
	guestHistoryDir = "/run/vivarium/history/"
)

// A Clone is the host's record of one copy of the workspace.
type Clone struct {
	// ID is the name of the directory on the guest's disk that has the copy.
	ID string `json:"id"`
	// Source is the workspace's path on the host.
	Source string `json:"source"`
	// Plain is true if the clone has none of the user's history, and its work comes back as a patch. A clone is plain if
	// Source is not the top of a repository, or if the repository's git directory is hidden from the guest.
	Plain bool `json:"plain,omitempty"`
	// ForTask is true if the clone belongs to a task. A task always gets a branch, even if it changes nothing.
	ForTask bool `json:"for_task,omitempty"`
	// Repos lists the workspace's repositories. It is never empty: the top repository comes first, and each parent comes
	// before the repositories that are nested in it.
	Repos []*repo `json:"repos"`
	// PointersOnly is true if the guest lacks git-lfs, and so got pointers in place of large files.
	PointersOnly bool `json:"pointers_only,omitempty"`

	// dir is the clone's directory on the host.
	dir string
	// seeded is true once the guest has its files and this record is on disk.
	seeded bool
}

// Stored implements [hostfs.Stored].
func (Clone) Stored() {}

// A repo is one repository of the workspace: the top one, a submodule, or another repository nested in the workspace.
type repo struct {
	// Path is relative to the workspace. It is empty for the top repository.
	Path string `json:"path"`
	// Git is the repository on the host.
	Git git.Repo `json:"git"`
	// Borrowed lists the repository's object directories on the host, which the guest uses as git alternates to read the
	// history. The first entry is the repository's own object directory.
	Borrowed []string `json:"borrowed"`
	// Submodule is true if the parent repository records this repository's commit in its tree.
	Submodule bool `json:"submodule,omitempty"`
	// Base is the state that the guest was given.
	Base repoState `json:"base"`
	// Tips are the commits that the guest's refs pointed to when it got its copy.
	Tips []string `json:"tips,omitempty"`
	// Dirty is true if Base.Head is a commit that vivarium made of the user's uncommitted work, for a task.
	Dirty bool `json:"dirty,omitempty"`
	// Start is set if a task continues from a later commit than Base.Head. It is the ID of that commit.
	Start string `json:"start,omitempty"`
	// Earlier is set if a task has been rebased. It is the commit that has the work from before the rebase.
	Earlier string `json:"earlier,omitempty"`
	// Pulled maps the name of a branch to what a pull last put on that branch.
	Pulled map[string]pullRecord `json:"pulled,omitempty"`
	// Unfinished names the operation, such as a merge or a rebase, that was under way when the copy was made.
	Unfinished string `json:"unfinished,omitempty"`
	// LeftOut lists the files whose unstaged changes are missing from the copy, because the files have a git filter.
	LeftOut []string `json:"left_out,omitempty"`
	// LFS is true if the repository has files in Git LFS.
	LFS bool `json:"lfs,omitempty"`

	// The remaining fields are not stored, so they are empty in a clone that was loaded from disk. They are needed only to
	// seed the guest, which means to send it its files.

	// files lists the files to send to the guest, relative to the repository.
	files []string
	// nestedRepos lists the untracked directories that are repositories of their own.
	nestedRepos []string
	// storedForms maps each name in files that has a git filter to the content that git stores for the file.
	storedForms map[string]storedForm
}

// ownObjectDir returns the object directory on the host that belongs to the repository itself.
func (r *repo) ownObjectDir() string { return r.Borrowed[0] }

// startCommit returns the commit that the guest starts from.
func (r *repo) startCommit() string { return cmp.Or(r.Start, r.Base.Head) }

// A repoState describes a repository and its files at one moment.
type repoState struct {
	// Head is the commit that is checked out. It is empty if the repository has no commit yet.
	Head string `json:"head,omitempty"`
	// Tree is the tree of the files as they are, with any uncommitted changes.
	Tree string `json:"tree,omitempty"`
}

// A pullRecord describes one pull to a branch: the state that the guest's repository was in, and the commit that the
// branch was set to.
type pullRecord struct {
	repoState
	Commit string `json:"commit,omitempty"`
}

// top returns the repository at the top of the workspace, which every clone has.
func (c *Clone) top() *repo { return c.Repos[0] }

func recordPath(dir string) string { return filepath.Join(dir, "clone.json") }

// Load returns the clone whose record is in dir, or nil if dir has no record.
func Load(dir string) (*Clone, error) {
	c, err := hostfs.Load[Clone](recordPath(dir), formatVersion)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	c.dir = dir
	c.seeded = true
	return &c, nil
}

// Exists reports whether dir has the record of a clone that a guest was given.
func Exists(dir string) bool {
	_, err := os.Lstat(recordPath(dir))
	return err == nil
}

// Seeded reports whether the guest has its copy.
func (c *Clone) Seeded() bool { return c.seeded }

func (c *Clone) save() error { return hostfs.Save(recordPath(c.dir), formatVersion, c) }

// objectsDir returns the clone's own object directory for c.Repos[i]. It has the objects of the user's uncommitted
// work, and it borrows all other objects from the user's repository.
func (c *Clone) objectsDir(i int) string { return filepath.Join(c.dir, fmt.Sprint("objects-", i)) }

// privateRepo returns repository i with the clone's own object directory, so that git sees the user's uncommitted work
// and adds no objects to the user's repository.
func (c *Clone) privateRepo(i int) git.Repo {
	return git.Repo{Dir: c.Repos[i].Git.Dir}.WithEnv("GIT_OBJECT_DIRECTORY=" + c.objectsDir(i))
}

// withObjectDir returns repository i with dir as a temporary object directory on top of the clone's own object
// directory. Git sees every object that the clone has, and writes new objects only to dir.
func (c *Clone) withObjectDir(i int, dir string) (git.Repo, error) {
	return git.Repo{Dir: c.Repos[i].Git.Dir}.WithObjectDir(dir, c.objectsDir(i))
}

// History returns the host's object directories that the guest must be able to read, keyed by their paths in the guest.
func (c *Clone) History() map[string]string {
	var dirs []string
	for _, r := range c.Repos {
		dirs = append(dirs, r.Borrowed...)
	}
	return byGuestPath(dirs)
}

// HistoryOf is like [Clone.History] for the top repository of source, but needs no clone. A guest's shares are
// fixed at boot, so a sandbox with a live workspace shares these directories in advance, for its tasks' clones.
func HistoryOf(source string, rules *pathrule.Rules) map[string]string {
	top, isRepo := git.Open(source)
	if !isRepo || hidesHistory(source, rules) {
		return nil
	}
	return byGuestPath(top.ObjectDirs())
}

// hidesHistory reports whether the user hides the git directory of a working tree from the guest.
func hidesHistory(workTree string, rules *pathrule.Rules) bool {
	return rules.At(workTree+"/.git", pathrule.Directory).Class() == pathrule.Hidden
}

// byGuestPath returns hostDirs as a map, in which each directory's key is its path in the guest.
func byGuestPath(hostDirs []string) map[string]string {
	dirs := map[string]string{}
	for _, hostDir := range hostDirs {
		dirs[guestHistoryPath(hostDir)] = hostDir
	}
	return dirs
}

// guestHistoryPath returns the path at which the guest sees one of the host's object directories.
func guestHistoryPath(hostDir string) string { return guestHistoryDir + hostfs.Key(hostDir) }
