package doctor

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

const (
	workDirPrefix = "vivarium-doctor"
	// workDirLock is the file in a work directory that is locked while the directory is in use.
	workDirLock = "lock"
)

// makeWorkDir returns a directory for the files of a throwaway guest, and the function that removes the directory.
// The directory cannot be a [hostfs.Scratch], because scratch directories are in the cache,
// which no guest may share.
func makeWorkDir() (dir string, remove func(), err error) {
	removeAbandonedWorkDirs()
	dir, err = os.MkdirTemp("", workDirPrefix)
	if err != nil {
		return "", nil, err
	}
	lock, err := hostfs.TryLock(filepath.Join(dir, workDirLock))
	if err != nil {
		return "", nil, errors.Join(err, os.RemoveAll(dir))
	}

	remove = func() {
		defer lock.Close()
		_ = os.RemoveAll(dir) // if this fails, the next run tries again
	}
	return dir, remove, nil
}

// removeAbandonedWorkDirs removes the work directories that this user's killed doctor processes left behind.
func removeAbandonedWorkDirs() {
	entries, _ := os.ReadDir(os.TempDir()) // MkdirTemp reports a missing directory
	for _, entry := range entries {
		if !entry.IsDir() || !strings.HasPrefix(entry.Name(), workDirPrefix) {
			continue
		}
		dir := filepath.Join(os.TempDir(), entry.Name())
		lock := filepath.Join(dir, workDirLock)
		info, err := os.Lstat(lock)
		if err != nil {
			continue
		}
		owner := int(info.Sys().(*syscall.Stat_t).Uid)
		if owner == os.Getuid() && !hostfs.IsLocked(lock) {
			_ = os.RemoveAll(dir)
		}
	}
}
