package clone

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/lfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file carries Git LFS objects to a guest's copy and back, so that the guest needs no LFS server.

// detectGuestLFS sets c.PointersOnly if the workspace uses Git LFS but the guest does not have git-lfs.
func (c *Clone) detectGuestLFS(ctx context.Context, guest transfer.ExecFunc) error {
	if !slices.ContainsFunc(c.Repos, func(r *repo) bool { return r.LFS }) {
		return nil
	}

	var answer termtext.Ring
	if err := guest.Script(ctx, nil, &answer, "if command -v git-lfs >/dev/null; then echo yes; fi"); err != nil {
		return err
	}
	c.PointersOnly = answer.Tail(1) != "yes"
	return nil
}

// lfsSettings returns the Git LFS settings for the guest's copy of a repository.
func (c *Clone) lfsSettings(r *repo) []git.Setting {
	if !r.LFS {
		return nil
	}
	if c.PointersOnly {
		// Empty commands turn the filter off. That must be explicit, because the guest's system-wide settings may ask for it.
		return []git.Setting{
			{Key: "filter.lfs.clean"},
			{Key: "filter.lfs.smudge"},
			{Key: "filter.lfs.process"},
			{Key: "filter.lfs.required", Value: "false"},
		}
	}
	// The guest has the objects of only one commit. A checkout of another commit should leave pointers, and not fail.
	return append(lfs.FilterSettings(), git.Setting{Key: "lfs.skipdownloaderrors", Value: "true"})
}

// sendLFS sends the Git LFS objects that revisions point to. revisions are trees or commits of repository i. It skips
// the objects that the host does not have.
func (c *Clone) sendLFS(ctx context.Context, archive transfer.Archive, i int, revisions ...string) error {
	r := c.Repos[i]
	if !r.LFS || c.PointersOnly {
		return nil
	}

	objects, err := lfs.Referenced(ctx, c.privateRepo(i), append([]string{"--no-walk"}, revisions...)...)
	if err != nil {
		return err
	}
	store, err := lfs.StoreOf(ctx, r.Git)
	if err != nil {
		return err
	}
	objects = store.Present(objects)
	if len(objects) == 0 {
		return nil
	}

	dir, err := os.OpenRoot(store.Dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	for _, object := range objects {
		if err := archive.File(path.Join(r.Path, ".git/lfs", object.Path()), dir, object.Path()); err != nil {
			return err
		}
	}
	return nil
}

// An lfsFetcher copies Git LFS objects into a store. It skips any object that its source does not have.
type lfsFetcher func(ctx context.Context, objects []lfs.Object, to lfs.Store) error

// packLFSScript reads the paths of Git LFS objects from its standard input, and writes a tar archive of those objects.
// It skips an object if the repository in $1 lacks it.
const packLFSScript = `cd "$1/.git" || exit 0
store=$(git config lfs.storage || echo lfs)
cd "$store" 2>/dev/null || exit 0
while read -r object; do
	if [ -f "$object" ]; then echo "$object"; fi
done | tar -cf - --hard-dereference -T -`

// lfsFromGuest returns a fetcher that copies from the guest's repository in dir.
// The fetcher accepts no more than limit bytes, counted over all its calls.
func lfsFromGuest(guest transfer.ExecFunc, dir string, limit int64) lfsFetcher {
	remaining := limit
	return func(ctx context.Context, objects []lfs.Object, to lfs.Store) error {
		wanted := map[string]lfs.Object{}
		var list strings.Builder
		for _, object := range objects {
			wanted[object.Path()] = object
			list.WriteString(object.Path() + "\n")
		}

		unpack := func(stream io.Reader) error { return unpackLFS(tar.NewReader(stream), wanted, to, &remaining) }
		return guest.Receive(ctx, strings.NewReader(list.String()), unpack, packLFSScript, dir)
	}
}

// unpackLFS adds the objects in a guest's archive to a store, and subtracts their sizes from remaining.
// It accepts only the objects in wanted, which is keyed by path, and accepts each of them only once.
func unpackLFS(archive *tar.Reader, wanted map[string]lfs.Object, to lfs.Store, remaining *int64) error {
	for {
		header, err := archive.Next()
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return fmt.Errorf("reading the guest's Git LFS objects: %w", err)
		}

		object, ok := wanted[header.Name]
		if !ok {
			return fmt.Errorf("the guest sent %q, which was not asked for", header.Name)
		}
		*remaining -= object.Size
		if *remaining < 0 {
			return errors.New("the guest's Git LFS objects are larger than its disk")
		}

		if err := to.Put(object, archive); err != nil {
			return err
		}
		delete(wanted, header.Name)
	}
}

// lfsFromStore returns a fetcher that copies from a store on the host.
func lfsFromStore(from lfs.Store) lfsFetcher {
	return func(_ context.Context, objects []lfs.Object, to lfs.Store) error {
		return from.CopyTo(to, objects)
	}
}

// missingLFS returns the Git LFS objects that the commits or trees in revisions point to, and that the user's
// repository lacks. If there are any, it also returns that repository's store. It returns no objects if r.fetchLFS is
// nil, because nothing could fetch them.
func (r *report) missingLFS(ctx context.Context, revisions ...string) ([]lfs.Object, lfs.Store, error) {
	objects, err := lfs.Referenced(ctx, r.quarantine, append(revisions, "--not", "--all")...)
	if err != nil {
		return nil, lfs.Store{}, err
	}
	if len(objects) == 0 || r.fetchLFS == nil {
		return nil, lfs.Store{}, nil
	}
	store, err := lfs.StoreOf(ctx, r.Git)
	return store.Missing(objects), store, err
}
