package hostfs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// lockSuffix turns a path into the path of the lock file that guards it.
const lockSuffix = ".lock"

// ErrLocked is the error that [TryLock] returns when the lock is already held.
var ErrLocked = errors.New("locked by another process")

// TryLock takes an exclusive lock on the file at path without waiting, and creates the file if necessary. The lock is
// held until the returned file is closed or the process exits.
func TryLock(path string) (*os.File, error) {
	for {
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return nil, err
		}
		file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
		if errors.Is(err, os.ErrNotExist) {
			continue // Another process has just removed the directory.
		}
		if err != nil {
			return nil, err
		}

		if err := takeLock(file); err != nil {
			_ = file.Close()
			if err == unix.EAGAIN || err == unix.EACCES {
				return nil, ErrLocked
			}
			return nil, fmt.Errorf("locking %s: %w", path, err)
		}

		// The previous holder may have deleted the file since we opened it. A lock on a deleted file guards nothing, so in
		// that case start again.
		if isAtPath(file, path) {
			return file, nil
		}
		_ = file.Close()
	}
}

// isAtPath reports whether path still leads to file.
func isAtPath(file *os.File, path string) bool {
	opened, _ := file.Stat()
	current, err := os.Stat(path)
	return err == nil && os.SameFile(opened, current)
}

// Lock is like [TryLock], but waits until the lock is free or ctx is cancelled. If it has to wait, it first calls
// onWait once. onWait may be nil.
func Lock(ctx context.Context, path string, onWait func()) (*os.File, error) {
	for {
		file, err := TryLock(path)
		if !errors.Is(err, ErrLocked) {
			return file, err
		}

		if onWait != nil {
			onWait()
			onWait = nil
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// IsLocked reports whether the lock at path is held. It neither creates the file nor keeps a lock.
func IsLocked(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return isLocked(file)
}
