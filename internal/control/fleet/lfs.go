package fleet

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/lfs"
)

// This file moves a task's Git LFS objects between the worker and the remote, with the worker's git-lfs.

// lfsClient returns an empty repository in which to run git-lfs. It also returns that repository's LFS store, which
// caches the remote's objects. git-lfs must not run in the task's checkout, because there it would obey .lfsconfig. A
// commit could use that file to send the worker to any address.
func (j *Job) lfsClient(ctx context.Context) (git.Repo, lfs.Store, error) {
	if _, err := hostcmd.Find("git-lfs"); err != nil {
		return git.Repo{}, lfs.Store{}, fmt.Errorf("%w: %s", err, hint.Of(err))
	}

	dir := j.host.mirrorOf(j.Order.Remote).Dir + ".lfs"
	err := hostfs.MakeOnce(ctx, dir, func(scratch string) error {
		_, err := git.Repo{Dir: scratch}.Run(ctx, "init", "--bare", "--quiet", "--template=")
		return err
	})
	if err != nil {
		return git.Repo{}, lfs.Store{}, err
	}

	// git-lfs has to read the task's commits, so the empty repository borrows the checkout's git objects.
	client := git.Repo{Dir: dir}.
		WithEnv("GIT_OBJECT_DIRECTORY=" + filepath.Join(j.repo.Dir, "objects")).
		WithSetting("remote.origin.url=" + j.Order.Remote)
	cache, err := lfs.StoreOf(ctx, client)
	return client, cache, err
}

// fetchLFS puts a commit's LFS objects in the checkout's store, from which the task gets them.
func (j *Job) fetchLFS(ctx context.Context, commit string) error {
	objects, err := lfs.Referenced(ctx, j.repo, "--no-walk", commit)
	if err != nil {
		return err
	}
	if len(objects) == 0 {
		return nil
	}
	client, cache, err := j.lfsClient(ctx)
	if err != nil {
		return err
	}
	checkoutStore, err := lfs.StoreOf(ctx, j.repo)
	if err != nil {
		return err
	}

	// Even if the fetch fails, the task gets the objects that the cache has.
	var fetchErr error
	if len(cache.Missing(objects)) > 0 {
		_, fetchErr = client.Run(ctx, "lfs", "fetch", "origin", commit)
	}
	if err := cache.CopyTo(checkoutStore, checkoutStore.Missing(objects)); err != nil {
		return err
	}
	return fetchErr
}

// pushLFS uploads the objects that the task has added.
// It runs before the push, so that no branch points to an object that the remote lacks.
func (j *Job) pushLFS(ctx context.Context, commit string) error {
	// Find the objects of the commits that the remote lacks, on the task's branch or on any other branch of the guest's.
	sideBranches := "--branches=" + j.Order.Branch + ".*"
	objects, err := lfs.Referenced(ctx, j.repo, commit, sideBranches, "--not", "--remotes", "--tags")
	if err != nil {
		return err
	}
	if len(objects) == 0 {
		return nil
	}
	checkoutStore, err := lfs.StoreOf(ctx, j.repo)
	if err != nil {
		return err
	}
	objects = checkoutStore.Present(objects) // only the objects that the checkout has can be uploaded
	if len(objects) == 0 {
		return nil
	}

	client, cache, err := j.lfsClient(ctx)
	if err != nil {
		return err
	}
	if err := checkoutStore.CopyTo(cache, cache.Missing(objects)); err != nil {
		return err
	}
	return lfs.Push(ctx, client, "origin", objects)
}
