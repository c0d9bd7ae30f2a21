package quarantine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file records when guests can write to the user's repositories, so that only the commits that were made during
// those times are flagged for review.

// lockSuffix turns the path of a session's record into the path of its lock file.
const lockSuffix = ".lock"

// A Session is the period during which one guest can write to the shares. It goes through three states:
//
//  1. It is running for as long as its lock is held.
//  2. It has ended once the lock is released.
//  3. It is finalized once its commits have been checked; see [Store.Finalize].
type Session struct {
	lock *os.File
}

// A sessionRecord is the file that one [Session] leaves in the store's commits directory.
type sessionRecord struct {
	// Before maps each working tree to the object IDs that its refs named when the session began. The map is dropped
	// when the session is finalized.
	Before map[string][]string `json:"before,omitempty"`
	// Staged maps each working tree to the [stagedKey] of each protected change that was staged when the session began.
	// If a record lacks the field, all staged changes to protected paths are flagged.
	Staged map[string][]string `json:"staged,omitempty"`
	Began  time.Time           `json:"began,omitzero"`
	// Flagged has the commits that needed review when the session was finalized.
	Flagged []Commit `json:"flagged,omitempty"`
	// Accepted has the IDs of the commits that the user has accepted.
	Accepted []string `json:"settled,omitempty"`
}

// Stored implements [hostfs.Stored].
func (sessionRecord) Stored() {}

// recordPaths returns the paths of all session records in the store.
func (s Store) recordPaths() []string {
	dir := filepath.Join(s.Dir, "commits")
	entries, _ := os.ReadDir(dir)

	var paths []string
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), ".json") {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

// isRunning reports whether the session that a record belongs to has not ended yet.
func isRunning(recordPath string) bool { return hostfs.IsLocked(recordPath + lockSuffix) }

// Begin starts a session. It records where the refs of the repositories stand, before a guest can move them.
func (s Store) Begin(ctx context.Context, repos []git.Repo) (*Session, error) {
	if err := s.finalizeEndedSessions(ctx); err != nil {
		return nil, err
	}
	path := filepath.Join(s.Dir, "commits", rand.Text()+".json")
	lock, err := hostfs.TryLock(path + lockSuffix)
	if err != nil {
		return nil, err
	}

	record := sessionRecord{Before: map[string][]string{}, Staged: map[string][]string{}, Began: time.Now()}
	// Without git on the host, nobody can run `git checkout` on a guest's commit, so there is nothing to record.
	if _, err := hostcmd.Find("git"); err == nil {
		for _, repo := range repos {
			s.recordRepo(ctx, record, repo)
		}
	}
	if err := hostfs.Save(path, formatVersion, record); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return &Session{lock: lock}, nil
}

// recordRepo adds the current state of a repository to the record of a new session. It ignores errors, which is safe:
// whatever is missing from the record is later checked as if the guest had added it.
func (s Store) recordRepo(ctx context.Context, record sessionRecord, repo git.Repo) {
	// Every `vivarium run` waits for these git commands, so they run at the same time.
	var tips, head string
	var staged []git.Change
	var wg sync.WaitGroup
	wg.Go(func() { tips, _ = repo.Run(ctx, "for-each-ref", "--format=%(objectname)") })
	wg.Go(func() { head, _ = repo.Resolve(ctx, "HEAD") })
	wg.Go(func() { staged, _ = s.stagedProtected(ctx, repo) })
	wg.Wait()

	record.Before[repo.WorkTree] = strings.Fields(tips + " " + head)
	for _, change := range staged {
		record.Staged[repo.WorkTree] = append(record.Staged[repo.WorkTree], stagedKey(change))
	}
}

// stagedKey identifies a staged change by its content, its mode and its path. The content alone would not do, because a
// guest could stage the same content at another protected path.
func stagedKey(change git.Change) string {
	return fmt.Sprintf("%s %v %t %q", change.ID, change.Kind, change.Executable, change.Path)
}

// End ends the session, so that [Store.Finalize] can check the session's commits. The exit of this process ends the
// session too.
func (s *Session) End() error { return s.lock.Close() }

// Finalize freezes the list of flagged commits of each session that has ended, so that the user's own later commits
// are not flagged. If no session is still running, Finalize also removes the held files that need no review.
func (s Store) Finalize(ctx context.Context) error {
	if err := s.finalizeEndedSessions(ctx); err != nil {
		return err
	}
	if s.InUse() {
		return nil
	}

	changes, err := s.Changes()
	if err != nil {
		return err
	}
	return s.removeUnchanged(changes)
}

// InUse reports whether a guest that can add to the store is running.
func (s Store) InUse() bool {
	return s.Dir != "" && slices.ContainsFunc(s.recordPaths(), isRunning)
}

// finalizeEndedSessions finalizes every session that is no longer running.
func (s Store) finalizeEndedSessions(ctx context.Context) error {
	for _, path := range s.recordPaths() {
		if isRunning(path) {
			continue
		}
		err := s.finalizeSession(ctx, path)
		if err != nil && !errors.Is(err, os.ErrNotExist) { // another process may have finalized it first
			return err
		}
	}
	return nil
}

// finalizeSession reduces the record at path to the session's flagged commits, or removes the record if no commit
// is flagged.
func (s Store) finalizeSession(ctx context.Context, path string) error {
	record, err := hostfs.Load[sessionRecord](path, formatVersion)
	if err != nil {
		return err
	}
	flagged, err := s.flaggedCommits(ctx, record)
	if err != nil {
		return err
	}

	if slices.ContainsFunc(flagged, Commit.isPlaceholder) {
		return nil // the session is finalized once git can read the repository again
	}
	if len(flagged) > 0 {
		// Accepted is no longer needed, because flagged leaves out the accepted commits.
		return hostfs.Save(path, formatVersion, sessionRecord{Flagged: flagged})
	}
	recordErr := os.RemoveAll(path)
	lockErr := os.RemoveAll(path + lockSuffix)
	return errors.Join(recordErr, lockErr)
}
