package clone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// seedScript unpacks its standard input in the directory $1, and flushes the files to the guest's disk.
const seedScript = `cd "$1"; tar -xpf -; sync -f .`

// Seed gives the guest its copy of the workspace, unless the guest has it already. The git directories are built on
// the host and sent along with the files, so the guest only has to unpack an archive.
//
// The guest's git ignores any path that matches a pattern in hide. If borrows is true, the guest reads the history from
// the directories that [Clone.History] lists. Otherwise Seed sends the history too.
func (c *Clone) Seed(ctx context.Context, guest transfer.ExecFunc, hide []string, borrows bool) error {
	if c.seeded {
		return nil
	}
	if err := c.detectGuestLFS(ctx, guest); err != nil {
		return err
	}
	source, err := os.OpenRoot(c.Source)
	if err != nil {
		return err
	}
	defer source.Close()

	fill := func(archive transfer.Archive) error {
		for i, r := range c.Repos {
			if err := c.sendSeedRepo(ctx, archive, i, gitDirOptions{hide: hide, borrows: borrows}); err != nil {
				return err
			}
			if err := c.sendFiles(archive, r, source); err != nil {
				return err
			}
		}
		return nil
	}
	if err := guest.Send(ctx, fill, seedScript, GuestDir); err != nil {
		return fmt.Errorf("copying the workspace: %w", err)
	}

	c.seeded = true
	return c.save()
}

// sendSeedRepo sends the git directory of c.Repos[i], with the same HEAD and index as the user has.
func (c *Clone) sendSeedRepo(ctx context.Context, archive transfer.Archive, i int, options gitDirOptions) error {
	r := c.Repos[i]
	head := r.Base.Head
	if branch, err := r.Git.Run(ctx, "symbolic-ref", "--quiet", "HEAD"); err == nil { // HEAD is not detached
		head = "ref: " + branch
	}
	headOrTree := cmp.Or(r.Base.Head, r.Base.Tree) // the repository may have no commit yet

	refIDs, err := c.sendGitDir(ctx, archive, r, options)
	if err != nil {
		return err
	}
	if !options.borrows { // --indexed-objects adds the content that the user has staged
		if err := c.sendPack(ctx, archive, i, append(refIDs, headOrTree), "--indexed-objects"); err != nil {
			return err
		}
	}

	gitDir := path.Join(r.Path, ".git")
	if err := archive.Text(gitDir+"/HEAD", head+"\n"); err != nil {
		return err
	}
	if err := sendMatching(archive, gitDir, r.Git.Dir, "index", "sharedindex.*"); err != nil {
		return err
	}
	return c.sendLFS(ctx, archive, i, r.Base.Tree, headOrTree)
}

// sendFiles sends the working tree of one repository. source is the top of the workspace.
func (c *Clone) sendFiles(archive transfer.Archive, r *repo, source *os.Root) error {
	for _, name := range r.files {
		err := c.sendFile(archive, r, source, name)
		// A tracked file may have been deleted, or its directory may have been replaced by a file.
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR) {
			return err
		}
	}
	return nil
}

// sendFile sends one file of a repository. If the file has a git filter that the guest lacks, sendFile sends the
// content that git stores for the file; see [storedForm].
func (c *Clone) sendFile(archive transfer.Archive, r *repo, source *os.Root, name string) error {
	stored, hasFilter := r.storedForms[name]
	if stored.absent {
		return nil
	}

	inWorkspace := path.Join(r.Path, name)
	guestHasFilter := stored.filter == lfsFilter && !c.PointersOnly
	if hasFilter && !guestHasFilter {
		return archive.Content(inWorkspace, source, stored.content)
	}
	return archive.File(inWorkspace, source, inWorkspace)
}
