package project

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/fileserver"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/layout"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// This file lists, accepts and rejects the guest's changes that wait for the user's review. There are two kinds. A held
// file is the guest's change to a protected file in a live share, kept aside so that the host does not see it. A
// flagged commit is a commit of the guest's that would change a protected file if the user checked it out.

// Rules returns the rules that say which of a sandbox's files are protected.
// It uses the sandbox as it was last applied, or as it is declared if it was never applied.
func (p *Project) Rules(ctx context.Context, dir state.Dir) *pathrule.Rules {
	sandbox, shares := p.sharesOf(dir)
	return ScanRules(ctx, sandbox, shares, quarantine.FilesDir(dir.Path(state.HeldDir)))
}

// sharesOf returns a sandbox and its resolved shares as they were last applied, or else as they are declared.
// If neither is known, it returns an empty sandbox in the project's directory.
func (p *Project) sharesOf(dir state.Dir) (*config.Sandbox, []config.Share) {
	last, _ := dir.Applied()
	if last != nil {
		return last.Sandbox, last.Shares
	}

	sandbox, err := p.withLastInputs(dir, nil /* last */).Sandbox()
	if err != nil {
		return &config.Sandbox{Dir: filepath.Dir(dir.Config)}, nil
	}
	shares := sandbox.Mounts()
	for i := range shares {
		path, _ := sandbox.HostPath(shares[i].Source)
		shares[i].Source = hostfs.Resolve(cmp.Or(path, sandbox.Dir))
	}
	return sandbox, shares
}

// ScanRules scans resolved shares, and returns the rules that say which of their files are protected.
// heldFiles is the directory of a guest's held files, or "" for none.
func ScanRules(ctx context.Context, sandbox *config.Sandbox, shares []config.Share, heldFiles string) *pathrule.Rules {
	scanner := scan.New(layout.New(sandbox, shares).Scope, heldFiles)
	result, _ := scanner.Current(ctx, true /* force */) // after an error, the result still covers all that could be read
	return result.Rules()
}

// Waiting holds the files and the commits that wait for the user's review.
type Waiting struct {
	Files   []quarantine.Change `json:"held"`
	Commits []quarantine.Commit `json:"commits"`
	store   quarantine.Store
}

// Waiting lists a sandbox's files and commits that wait for review, whether or not its guest is running.
func (p *Project) Waiting(ctx context.Context, dir state.Dir) (Waiting, error) {
	// The slices are never nil, so that --json prints them as [].
	w := Waiting{Files: []quarantine.Change{}, Commits: []quarantine.Commit{}}
	if !dir.Has(state.HeldDir) {
		return w, nil
	}
	rules := sync.OnceValue(func() *pathrule.Rules { return p.Rules(ctx, dir) })
	w.store = quarantine.Store{Dir: dir.Path(state.HeldDir), Rules: rules}

	files, err := w.store.Changes()
	if err != nil {
		return w, err
	}
	w.Files = append(w.Files, files...)

	commits, err := w.store.Commits(ctx)
	w.Commits = append(w.Commits, commits...)
	return w, err
}

// MarkShown records that the user has been shown the files.
func (w Waiting) MarkShown() error { return w.store.MarkShown(w.Files) }

// Select returns the files and commits that args name. Each argument is a host path or the start of a commit's ID.
func (w Waiting) Select(args []string) (Waiting, error) {
	selected := Waiting{store: w.store}
	var paths []string
	for _, arg := range args {
		path, err := resolveParent(arg)
		if err != nil {
			return selected, err
		}
		if len(quarantine.Select(w.Files, []string{path})) > 0 {
			paths = append(paths, path)
			continue
		}

		commit, ok := w.findCommit(arg)
		if !ok {
			return selected, hint.Wrap(fmt.Errorf("nothing is held at %s", arg),
				"`vivarium diff` lists what is held; to get the work in a clone, use `vivarium pull`")
		}
		selected.Commits = append(selected.Commits, commit)
	}
	selected.Files = quarantine.Select(w.Files, paths)
	return selected, nil
}

// findCommit returns the first waiting commit whose ID starts with prefix.
func (w Waiting) findCommit(prefix string) (quarantine.Commit, bool) {
	const minPrefixLength = 4
	i := slices.IndexFunc(w.Commits, func(c quarantine.Commit) bool { return strings.HasPrefix(c.ID, prefix) })
	if i < 0 || len(prefix) < minPrefixLength {
		return quarantine.Commit{}, false
	}
	return w.Commits[i], true
}

// Accept puts the files on the host, and stops flagging the commits.
func (w Waiting) Accept(force bool) error {
	if err := w.store.Accept(w.Files, force); err != nil {
		return err
	}
	w.waitForGuestCache()

	for _, commit := range w.Commits {
		if commit.ID == "" { // not a real commit: it stands for staged changes, or for a history that git cannot read
			continue
		}
		if err := w.store.Unflag(commit.ID); err != nil {
			return err
		}
	}
	return nil
}

// Reject discards the held files. It fails if w has any commit, because a commit cannot be rejected.
func (w Waiting) Reject() error {
	if len(w.Commits) > 0 {
		return hint.Wrap(errors.New("a commit is in your repository already"),
			"drop it with git reset or git rebase; it is flagged until no ref leads to it")
	}
	if err := w.store.Reject(w.Files); err != nil {
		return err
	}
	w.waitForGuestCache()
	return nil
}

// BrokenRepositories returns the git directories that the guest has broken. A directory is listed if the guest has
// deleted its config file and git no longer recognizes it as a repository.
func (w Waiting) BrokenRepositories() []string {
	var broken []string
	for _, change := range w.Files {
		deletesGitConfig := change.Status == git.Deleted &&
			filepath.Base(change.Path) == "config" && change.Why == pathrule.WhyGit
		if !deletesGitConfig {
			continue
		}
		dir := filepath.Dir(change.Path)
		if !git.IsGitDir(dir) {
			broken = append(broken, dir)
		}
	}
	return broken
}

// waitForGuestCache sleeps until a running guest's file cache has expired, so that the guest sees the effect of
// accepting or rejecting the files.
func (w Waiting) waitForGuestCache() {
	if len(w.Files) > 0 && w.store.InUse() {
		time.Sleep(fileserver.CacheTTL)
	}
}

// hasHeldFiles reports whether a sandbox has held files, judging by the built-in rules alone.
// If it cannot tell, it returns true.
func hasHeldFiles(dir state.Dir) bool {
	builtin := pathrule.Compile(nil, pathrule.Findings{})
	store := quarantine.Store{Dir: dir.Path(state.HeldDir), Rules: func() *pathrule.Rules { return builtin }}
	files, err := store.Changes()
	unreadable := err != nil && !errors.Is(err, os.ErrNotExist)
	return len(files) > 0 || unreadable
}
