package hostfs

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// A Scratch is a private temporary directory that lasts as long as the process that created it. If that process is
// killed, the next call of [NewScratch] or [SweepScratch] removes the directory.
type Scratch struct {
	Dir string
	// lock is held for as long as the directory is in use.
	lock *os.File
}

// NewScratch creates a scratch directory. It uses vivarium's cache directory, because the system's temporary directory
// is often kept in memory.
func NewScratch() (*Scratch, error) {
	SweepScratch()
	dir, err := CacheDir("scratch", rand.Text())
	if err != nil {
		return nil, err
	}

	// SweepScratch in another process may see the new lock file and take the lock first. It releases the lock at once, so
	// keep trying.
	lock, err := TryLock(dir + lockSuffix)
	for errors.Is(err, ErrLocked) {
		lock, err = TryLock(dir + lockSuffix)
	}
	if err != nil {
		return nil, err
	}

	scratch := &Scratch{Dir: dir, lock: lock}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, errors.Join(err, scratch.Close())
	}
	return scratch, nil
}

// Close removes the scratch directory. It does nothing if s is nil.
func (s *Scratch) Close() error {
	if s == nil {
		return nil
	}
	defer s.lock.Close()

	if err := RemoveAll(s.Dir); err != nil {
		return err
	}
	return os.Remove(s.Dir + lockSuffix)
}

// SweepScratch removes the scratch directories of processes that have exited.
func SweepScratch() {
	parent, err := CacheDir("scratch")
	if err != nil {
		return
	}

	entries, _ := os.ReadDir(parent) // The directory may not exist yet.
	for _, entry := range entries {
		dir, isLock := strings.CutSuffix(filepath.Join(parent, entry.Name()), lockSuffix)
		if !isLock {
			continue
		}
		lock, err := TryLock(dir + lockSuffix)
		if err != nil {
			continue // The directory is still in use.
		}
		abandoned := &Scratch{Dir: dir, lock: lock}
		_ = abandoned.Close() // If the removal fails, the next sweep tries again.
	}
}
