package testenv

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// AddTopDirectory makes a top-level directory such as /nix exist in the tests' own mount namespace, without changing
// the machine's root directory. To do so, it moves the process into a copy of the root that consists of bind mounts.
func AddTopDirectory(path string) {
	requireSealed()
	if _, err := os.Stat(path); err == nil {
		return
	}

	workDir, err := os.Getwd()
	ExitOnError(err)
	newRoot := mirrorRoot()

	// Unlike chroot, pivot_root still lets a process create user namespaces. pivot_root needs a directory to put the old
	// root in. The directory at path serves for that, and is left empty once the old root is unmounted.
	ExitOnError(os.Mkdir(newRoot+path, 0o755))
	ExitOnError(unix.PivotRoot(newRoot, newRoot+path))
	ExitOnError(unix.Unmount(path, unix.MNT_DETACH))
	ExitOnError(os.Chdir(workDir))
	ExitOnError(os.Remove(newRoot)) // The mount has moved to "/", so its former mount point is an empty directory.
}

// BindOverFile replaces the content of the file at path with a bind mount, which only the tests' own mount namespace
// sees.
func BindOverFile(path, content string) {
	requireSealed()
	file, err := os.CreateTemp("", "cover")
	ExitOnError(err)

	_, writeErr := file.WriteString(content)
	ExitOnError(errors.Join(
		writeErr,
		file.Chmod(0o644),
		file.Close(),
		unix.Mount(file.Name(), path, "", unix.MS_BIND, ""),
		os.Remove(file.Name()),
	))
}

// mirrorRoot mounts a tmpfs that mirrors the entries of the root directory, and returns the mount point.
func mirrorRoot() string {
	newRoot, err := os.MkdirTemp("", "vivarium-root")
	ExitOnError(err)
	ExitOnError(unix.Mount("root", newRoot, "tmpfs", 0, "mode=755"))

	// If the new root were bindable, the mirror of /tmp would contain the new root itself.
	ExitOnError(unix.Mount("", newRoot, "", unix.MS_UNBINDABLE, ""))
	entries, err := os.ReadDir("/")
	ExitOnError(err)
	for _, entry := range entries {
		mirror("/"+entry.Name(), filepath.Join(newRoot, entry.Name()), entry.Type())
	}
	ExitOnError(unix.Mount("", newRoot, "", unix.MS_PRIVATE, ""))
	return newRoot
}

// mirror makes a directory or a symlink appear at a second path. It skips other kinds of file.
func mirror(from, to string, kind fs.FileMode) {
	switch kind {
	case fs.ModeDir:
		ExitOnError(os.Mkdir(to, 0o755))
		ExitOnError(unix.Mount(from, to, "", unix.MS_BIND|unix.MS_REC, ""))
	case fs.ModeSymlink:
		target, err := os.Readlink(from)
		ExitOnError(err)
		ExitOnError(os.Symlink(target, to))
	}
}
