package hostfs

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
)

// This file works in directories that a guest can write to, and in which the guest may have planted symlinks.

// OpenDir opens a directory as an [os.Root]. Like [OpenDirPath], it fails if any component of path is a symlink.
func OpenDir(path string) (*os.Root, error) {
	dir, err := OpenDirPath(path)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	// Reopen the directory through its descriptor, because the guest could have put a symlink in path by now.
	return os.OpenRoot(fds.PathOf(dir))
}

// MakeDir is like [OpenDir], but first creates the directory and its parents if they are missing.
func MakeDir(path string) (*os.Root, error) {
	dir, err := OpenDir(path)
	if err == nil {
		return dir, nil
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}

	parent, err := MakeDir(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer parent.Close()

	if err := parent.Mkdir(filepath.Base(path), 0o777); err != nil {
		return nil, err
	}
	return OpenDir(path)
}

// Replace atomically puts a new file at name in dir. If a symlink has that name, Replace replaces the symlink and does
// not write through it. If mode describes a symlink, the new file is a symlink whose target is content.
func Replace(dir *os.Root, name string, mode fs.FileMode, content io.Reader) error {
	temporary := ".vivarium-" + rand.Text()
	if err := create(dir, temporary, mode, content); err != nil {
		_ = dir.Remove(temporary)
		return err
	}
	if err := dir.Rename(temporary, name); err != nil {
		_ = dir.Remove(temporary)
		return err
	}
	return nil
}

// create makes a regular file or a symlink in dir, depending on mode. It fails if name already exists.
func create(dir *os.Root, name string, mode fs.FileMode, content io.Reader) error {
	if mode.Type() == fs.ModeSymlink {
		target, _ := io.ReadAll(content)
		return dir.Symlink(string(target), name)
	}

	file, err := dir.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode.Perm())
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Close())
}

// RemoveAll is like [os.RemoveAll], but also removes a directory whose owner lacks the permission to change it. A
// container may leave such directories behind.
func RemoveAll(path string) error {
	err := os.RemoveAll(path)
	if !errors.Is(err, fs.ErrPermission) {
		return err
	}

	parent, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer parent.Close()

	makeWritable(parent, filepath.Base(path))
	return os.RemoveAll(path)
}

// makeWritable gives the owner full access to a directory and to every directory below it. It ignores errors, because
// the removal that follows reports them.
func makeWritable(parent *os.Root, name string) {
	_ = parent.Chmod(name, 0o700)
	dir, err := parent.OpenRoot(name)
	if err != nil {
		return
	}
	defer dir.Close()

	entries, _ := fs.ReadDir(dir.FS(), ".")
	for _, entry := range entries {
		if entry.IsDir() {
			makeWritable(dir, entry.Name())
		}
	}
}
