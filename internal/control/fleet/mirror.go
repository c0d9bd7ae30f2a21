package fleet

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file keeps a worker's mirror of each remote, from which the checkouts of its jobs are cloned.

func (h *Host) mirrorOf(remote string) git.Repo {
	return git.Repo{Dir: filepath.Join(h.Dir, "mirrors", hostfs.Key(remote))}
}

// withObjectChecks returns a repository whose fetches refuse malformed objects.
// It allows three harmless flaws that old tools have left in many histories.
func withObjectChecks(repo git.Repo) git.Repo {
	for _, flaw := range []string{"badTimezone", "missingSpaceBeforeDate", "zeroPaddedFilemode"} {
		repo = repo.WithSetting("fetch.fsck." + flaw + "=ignore")
	}
	return repo.WithSetting("fetch.fsckObjects=true")
}

// clone creates a repository in dir that has the current branches and tags of a remote, and nothing checked out.
func (h *Host) clone(ctx context.Context, remote, dir string) error {
	mirror := h.mirrorOf(remote)
	err := hostfs.MakeOnce(ctx, mirror.Dir, func(scratch string) error {
		_, err := withObjectChecks(git.Repo{}).Run(ctx,
			"clone", "--quiet", "--bare", "--no-local", "--template=", "--", remote, scratch)
		return err
	})
	if err != nil {
		return err
	}

	lock, err := hostfs.Lock(ctx, mirror.Dir+".lock", nil /* waiting */)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := updateMirror(ctx, mirror, remote); err != nil {
		return err
	}

	// The clone must not have hard links to the mirror's files. Through such a link, a guest could change the mirror, and
	// so change what the next task gets.
	_, err = git.Repo{}.Run(ctx,
		"clone", "--quiet", "--no-checkout", "--no-hardlinks", "--template=", "--origin", "origin", "--", mirror.Dir, dir)
	return err
}

// updateMirror fetches a remote's branches and tags. The caller holds the mirror's lock.
func updateMirror(ctx context.Context, mirror git.Repo, remote string) error {
	if err := removeStaleLocks(mirror.Dir); err != nil {
		return err
	}

	// Package git turns automatic garbage collection off, so it is turned back on for the mirror. It runs in the
	// foreground, because a background collection would remove files while a clone is copying them.
	mirror = mirror.
		WithSetting("maintenance.auto=true").
		WithSetting("gc.auto=6700"). // git's default
		WithSetting("gc.autoDetach=false").
		WithSetting("maintenance.autoDetach=false")
	_, err := withObjectChecks(mirror).Run(ctx,
		"fetch", "--quiet", "--prune", "--", remote, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
	return err
}

// removeStaleLocks deletes the lock files that a killed git has left in a repository.
// The caller must make sure that no git is running there.
func removeStaleLocks(gitDir string) error {
	return filepath.WalkDir(gitDir, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.Name() == "objects":
			return filepath.SkipDir
		case filepath.Ext(path) == ".lock":
			return os.Remove(path)
		}
		return nil
	})
}
