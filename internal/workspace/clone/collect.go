package clone

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file fetches a guest's work into a quarantine, and checks it there. "Quarantine" has git's meaning here: a
// temporary object directory, which keeps unchecked objects out of the user's repository.

// Work is what a guest had in its copy at one moment. Its git objects have been checked, and stay in temporary object
// directories until they are pulled or saved.
type Work struct {
	// Author and Message, if they are set, are used for the commit that a pull makes of the guest's uncommitted work.
	Author  config.Git
	Message string

	clone *Clone
	// reports describes the repositories, in the same order as clone.Repos.
	reports []*report
	// scratch is the temporary directory that has each repository's quarantine.
	scratch *hostfs.Scratch
}

// newWork builds a [Work]. For each repository, it calls describe with the repository's index in c.Repos and a path for
// the repository's quarantine.
func (c *Clone) newWork(describe func(i int, quarantineDir string) (*report, error)) (*Work, error) {
	scratch, err := hostfs.NewScratch()
	if err != nil {
		return nil, err
	}

	work := &Work{clone: c, scratch: scratch}
	for i := range c.Repos {
		r, err := describe(i, filepath.Join(scratch.Dir, fmt.Sprint(i)))
		if err != nil {
			return nil, errors.Join(err, work.Close())
		}
		work.reports = append(work.reports, r)
	}
	return work, nil
}

// top returns the report on the repository at the top of the workspace.
func (w *Work) top() *report { return w.reports[0] }

// Close removes the work's temporary object directories.
func (w *Work) Close() error { return w.scratch.Close() }

// Collect fetches the guest's work from the copy at guestDir. It reads no more than limit bytes for each repository.
// The caller must close the result.
func (c *Clone) Collect(ctx context.Context, guest transfer.ExecFunc, guestDir string, limit int64) (*Work, error) {
	return c.newWork(func(i int, quarantineDir string) (*report, error) {
		return c.collectRepo(ctx, i, guest, guestDir, quarantineDir, limit)
	})
}

// collectRepo fetches the guest's work in repository i into quarantineDir, and checks it.
func (c *Clone) collectRepo(
	ctx context.Context, i int, guest transfer.ExecFunc, guestDir, quarantineDir string, limit int64,
) (*report, error) {
	r := c.Repos[i]
	if _, err := os.Stat(r.Git.Dir); err != nil {
		err = fmt.Errorf("the guest's clone needs git objects from a repository of the host that is gone: %w", err)
		return nil, hint.Wrap(err, "put it back, or take the files with `vivarium cp`")
	}
	quarantine, err := c.withObjectDir(i, quarantineDir)
	if err != nil {
		return nil, err
	}

	readPack := func(pack io.Reader) error { return indexPack(ctx, quarantine, pack, limit) }
	result, err := c.requestReport(ctx, r, guest, guestDir, readPack)
	if err != nil {
		return nil, err
	}
	result.quarantine = quarantine
	result.fetchLFS = lfsFromGuest(guest, path.Join(guestDir, r.Path), limit)

	if err := result.checkObjects(ctx); err != nil {
		return nil, fmt.Errorf("checking the guest's work: %w", err)
	}
	return result, nil
}

// indexPack has git check a guest's pack of at most limit bytes, and store it in the quarantine.
func indexPack(ctx context.Context, quarantine git.Repo, pack io.Reader, limit int64) error {
	maxSize := fmt.Sprint("--max-input-size=", limit)
	err := quarantine.Stream(ctx, pack, io.Discard, "index-pack", "--stdin", "--strict", maxSize)
	if errors.Is(err, exec.ErrWaitDelay) {
		// Git has read the whole pack and succeeded. Only the wait for the guest to close the stream has timed out.
		return nil
	}
	return err
}

// checkObjects checks that each ID in the report names an object of the expected type. It also checks that no object
// reachable from those IDs is missing.
func (r *report) checkObjects(ctx context.Context) error {
	commits := slices.Collect(maps.Values(r.sideRefs))
	if r.current.Head != "" {
		commits = append(commits, r.current.Head)
	}
	ids := strings.Join(append([]string{r.current.Tree}, commits...), "\n") + "\n"
	wantTypes := "tree" + strings.Repeat("\ncommit", len(commits))

	types, err := r.quarantine.RunWithInput(ctx, ids, "cat-file", "--batch-check=%(objecttype)")
	if err != nil {
		return err
	}
	if types != wantTypes {
		return errors.New("the guest named objects that it did not send")
	}

	// rev-list fails if it cannot reach an object. "--not --all" spares it the history that the user's refs have already.
	_, err = r.quarantine.RunWithInput(ctx, ids,
		"rev-list", "--objects", "--quiet", "--missing=allow-promisor", "--stdin", "--not", "--all")
	return err
}

// Unpulled reports whether the guest has work that is nowhere on the host. If the check fails, Unpulled returns true
// along with the error.
func (c *Clone) Unpulled(ctx context.Context, guest transfer.ExecFunc) (bool, error) {
	for _, r := range c.Repos {
		result, err := c.requestReport(ctx, r, guest, GuestDir, nil) // With nil, the guest sends no pack.
		if err != nil {
			return true, err
		}
		if result.hasUnpulledWork() {
			return true, nil
		}
	}
	return false, nil
}

// hasUnpulledWork reports whether the guest's copy of the repository has work that no pull has brought to the host.
func (r *report) hasUnpulledWork() bool {
	if len(r.strayDirs) > 0 { // No pull can bring these directories to the host.
		return true
	}
	if r.current != r.Base && !r.wasPulled(r.current) {
		return true
	}
	for _, commit := range r.sideRefs {
		if !r.wasCommitPulled(commit) {
			return true
		}
	}
	return false
}

// wasPulled reports whether the latest pull to any branch brought the given state to the host.
func (r *repo) wasPulled(state repoState) bool {
	for _, pulled := range r.Pulled {
		if pulled.repoState == state {
			return true
		}
	}
	return false
}

// wasCommitPulled is like [repo.wasPulled] for a commit alone, without any uncommitted files.
func (r *repo) wasCommitPulled(commit string) bool {
	for _, pulled := range r.Pulled {
		if pulled.Commit == commit || pulled.repoState == (repoState{Head: commit}) {
			return true
		}
	}
	return false
}
