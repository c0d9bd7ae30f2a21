package quarantine

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file flags the commits that change protected paths, which are the paths that are held or hidden.

// A Commit is a flagged commit: it was made while a guest ran, and it changes protected paths. Its objects are already
// on the host, so a checkout would put those files in place without the user having accepted them.
type Commit struct {
	// Repository is the top of the working tree.
	Repository string `json:"repository"`
	// ID is empty for changes that are staged but not yet committed.
	ID      string `json:"id"`
	Subject string `json:"subject"`
	// Paths are the protected paths that the commit changes, relative to Repository.
	Paths []string `json:"paths"`
}

// placeholder returns an entry that is not a real commit, but says that git could not read a part of the repository.
func placeholder(repo git.Repo, problem string) Commit {
	return Commit{Repository: repo.WorkTree, Subject: problem, Paths: []string{}}
}

func (c Commit) isPlaceholder() bool { return len(c.Paths) == 0 }

// Commits lists the flagged commits that are still reachable from a ref.
func (s Store) Commits(ctx context.Context) ([]Commit, error) {
	var all []Commit
	for _, path := range s.recordPaths() {
		record, err := hostfs.Load[sessionRecord](path, formatVersion)
		if errors.Is(err, os.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}

		flagged, err := s.flaggedCommits(ctx, record)
		if err != nil {
			return nil, err
		}
		for _, commit := range flagged {
			isSame := func(other Commit) bool { return other.ID == commit.ID && other.Repository == commit.Repository }
			if !slices.ContainsFunc(all, isSame) {
				all = append(all, commit)
			}
		}
	}
	return all, nil
}

// Unflag records that the user has accepted a commit, so that [Store.Commits] no longer lists it.
func (s Store) Unflag(id string) error {
	for _, path := range s.recordPaths() {
		record, err := hostfs.Load[sessionRecord](path, formatVersion)
		if err != nil {
			return err
		}
		record.Accepted = append(record.Accepted, id)
		if err := hostfs.Save(path, formatVersion, record); err != nil {
			return err
		}
	}
	return nil
}

// flaggedCommits returns the commits that still need the user's review from one session, which is one run of a guest.
func (s Store) flaggedCommits(ctx context.Context, record sessionRecord) ([]Commit, error) {
	// A record has Flagged once its session is closed, and Before until then, so only one of these loops runs.
	//
	// A repository counts even if git.Open finds it invalid, because a guest may have broken it to hide a commit.
	var flagged []Commit
	for _, commit := range record.Flagged {
		repo, _ := git.Open(commit.Repository)
		if exists(repo.Dir) && s.isStillPresent(ctx, repo, commit) {
			flagged = append(flagged, commit)
		}
	}
	for _, workTree := range slices.Sorted(maps.Keys(record.Before)) {
		repo, _ := git.Open(workTree)
		if exists(repo.Dir) {
			flagged = append(flagged, s.commitsSince(ctx, repo, record)...)
		}
	}

	flagged = slices.DeleteFunc(flagged, func(c Commit) bool { return slices.Contains(record.Accepted, c.ID) })
	return flagged, context.Cause(ctx)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// isStillPresent reports whether a flagged commit is still reachable from a ref, or flagged changes are still staged.
// If git cannot tell, the answer is true.
func (s Store) isStillPresent(ctx context.Context, repo git.Repo, commit Commit) bool {
	if commit.ID == "" {
		staged, err := s.stagedProtected(ctx, repo)
		isFlagged := func(change git.Change) bool { return slices.Contains(commit.Paths, change.Path) }
		return err != nil || slices.ContainsFunc(staged, isFlagged)
	}

	// rev-list prints the commit's ID only if no ref leads to the commit.
	unreachableID, err := repo.Run(ctx, "rev-list", "--max-count=1", "--ignore-missing", commit.ID, "--not", "--all")
	id, _ := repo.Resolve(ctx, commit.ID+"^{commit}")
	if err == nil && id == "" {
		return false // the repository no longer has the commit at all
	}
	return unreachableID == ""
}

// isProtected reports whether a change is to a path that is held or hidden.
func (s Store) isProtected(repo git.Repo, change git.Change) bool {
	return s.Rules().At(repo.WorkTree+"/"+change.Path, change.Kind).Class() != pathrule.Shared
}

// hostAlreadyHad reports whether the host's own file at a held path is identical to the committed version, and has not
// changed since before the session began. If so, the guest has merely committed the user's uncommitted work, which
// needs no review.
func (s Store) hostAlreadyHad(ctx context.Context, repo git.Repo, change git.Change, began time.Time) bool {
	path := repo.WorkTree + "/" + change.Path
	info, err := os.Lstat(path)
	if err != nil || !info.Mode().IsRegular() || hostfs.Resolve(path) != path {
		return false
	}
	if s.Rules().At(path, change.Kind).Class() != pathrule.Held {
		return false
	}

	executable := info.Mode()&0o100 != 0
	if change.Kind != pathrule.KindOf(info.Mode()) || change.Executable != executable {
		return false
	}
	lastChanged := time.Unix(0, changeTime(info.Sys().(*syscall.Stat_t)))
	if !lastChanged.Before(began) {
		return false
	}

	id, _ := repo.Run(ctx, "hash-object", "--", path)
	return id == change.ID
}

// stagedProtected lists the differences between the index and HEAD that are at protected paths.
func (s Store) stagedProtected(ctx context.Context, repo git.Repo) ([]git.Change, error) {
	diffAgainst := func(base string) (string, error) {
		// Run adds --cached, so git compares base with the index, and not with the working tree.
		// Without the "--", git would refuse the command if the working tree had a file named HEAD.
		return repo.Run(ctx, "diff-index", "-z", "--raw", "--no-renames", "--no-abbrev", base, "--")
	}
	raw, err := diffAgainst("HEAD")
	if err != nil {
		// The usual cause is a repository without a commit. Then everything in the index counts as staged.
		emptyTree, _ := repo.EmptyTree(ctx) // If this fails, the diff below fails too.
		raw, err = diffAgainst(emptyTree)
	}
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(git.ParseRaw(raw), func(c git.Change) bool { return !s.isProtected(repo, c) }), nil
}

// commitsSince lists the changes to protected paths that were committed or staged after the session of record began.
//
// If git cannot read the history or the index, the list gets a placeholder that says so. Otherwise a guest could hide
// its changes by corrupting one file.
func (s Store) commitsSince(ctx context.Context, repo git.Repo, record sessionRecord) []Commit {
	// Every `vivarium run` waits for this check, so the index and the history are read at the same time.
	var staged []git.Change
	var indexErr error
	var wg sync.WaitGroup
	wg.Go(func() { staged, indexErr = s.stagedProtected(ctx, repo) })
	raw, historyErr := repo.RawDiffsSince(ctx, record.Before[repo.WorkTree], "--all")
	wg.Wait()

	var commits []Commit
	switch {
	case historyErr != nil:
		commits = append(commits, placeholder(repo, "its history cannot be checked: "+historyErr.Error()))
	case indexErr != nil:
		commits = append(commits, placeholder(repo, "its index cannot be checked: "+indexErr.Error()))
	}

	for _, change := range git.ParseRaw(raw) {
		if s.isProtected(repo, change) && !s.hostAlreadyHad(ctx, repo, change, record.Began) {
			commits = addChange(commits, repo, change, func() string { return repo.Subject(ctx, change.Commit) })
		}
	}
	for _, change := range staged {
		if !slices.Contains(record.Staged[repo.WorkTree], stagedKey(change)) {
			commits = addChange(commits, repo, change, func() string { return "staged for the next commit" })
		}
	}
	return commits
}

// addChange adds a change's path to commits. If the change is from the last commit in the list, the path is added to
// that commit. Otherwise addChange appends a new commit. It calls subject only for a new commit, since looking up a
// subject runs git. A staged change has no commit ID, like a [placeholder], but is never added to a placeholder.
func addChange(commits []Commit, repo git.Repo, change git.Change, subject func() string) []Commit {
	if len(commits) > 0 {
		last := &commits[len(commits)-1]
		if last.ID == change.Commit && !last.isPlaceholder() {
			last.Paths = append(last.Paths, change.Path)
			return commits
		}
	}
	return append(commits, Commit{
		Repository: repo.WorkTree,
		ID:         change.Commit,
		Subject:    subject(),
		Paths:      []string{change.Path},
	})
}
