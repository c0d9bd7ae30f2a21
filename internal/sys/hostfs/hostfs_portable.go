//go:build !linux || portable

package hostfs

import (
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// This file is for systems that run no guests. Its checks need not be atomic, because no guest can change a file
// between a check and a use. The build tag "portable" selects this file on Linux too, so that it can be tested there.

// OpenUnnamed is zero, because only Linux can create a file with no name.
const OpenUnnamed = 0

// takeLock takes an exclusive lock without waiting.
func takeLock(file *os.File) error { return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) }

// isLocked reports whether another open file holds an exclusive lock on file. It finds out by trying to take a shared
// lock, which the caller releases by closing file.
func isLocked(file *os.File) bool {
	return unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) == unix.EWOULDBLOCK
}

// OpenDirPath opens a directory. It fails if any component of path is a symlink.
func OpenDirPath(path string) (*os.File, error) {
	if Resolve(path) != path {
		return nil, &fs.PathError{Op: "opening", Path: path, Err: unix.ELOOP}
	}
	return os.OpenFile(path, unix.O_DIRECTORY, 0)
}

// DisableCopyOnWrite does nothing on this system.
func DisableCopyOnWrite(*os.File) {}
