package hostfs

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// WriteFile atomically replaces the file at path with a file that only its owner can access. It creates missing parent
// directories.
func WriteFile(path string, content []byte) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	temporary, err := os.CreateTemp(dir, filepath.Base(path)+".*.new")
	if err != nil {
		return err
	}

	_, writeErr := temporary.Write(content)
	if err := errors.Join(writeErr, temporary.Sync(), temporary.Close()); err != nil {
		_ = os.Remove(temporary.Name())
		return err
	}
	if err := os.Rename(temporary.Name(), path); err != nil {
		_ = os.Remove(temporary.Name())
		return err
	}
	return nil
}

// scratchSuffix is appended to a path to get the temporary path at which [MakeOnce] builds.
const scratchSuffix = ".new"

// MakeOnce makes sure that a file or directory exists at path. If nothing is there, MakeOnce calls build to create it
// at the temporary path scratch, and then renames scratch to path. Other processes wait for the build, and never see a
// partial result.
func MakeOnce(ctx context.Context, path string, build func(scratch string) error) error {
	if exists(path) {
		return nil
	}

	lock, err := Lock(ctx, path+lockSuffix, nil)
	if err != nil {
		return err
	}
	defer lock.Close()

	// The previous holder of the lock may have finished the build.
	if exists(path) {
		return nil
	}

	scratch := path + scratchSuffix
	if err := os.RemoveAll(scratch); err != nil {
		return err
	}
	if err := build(scratch); err != nil {
		_ = os.RemoveAll(scratch)
		return err
	}
	return os.Rename(scratch, path)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// ReadHead returns up to the first 4 MiB of a regular file. It returns "" if the file cannot be opened or is of any
// other type, such as a symlink or a pipe.
func ReadHead(path string) string {
	const maxSize = 4 << 20

	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if err != nil {
		return ""
	}
	defer file.Close()

	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return ""
	}
	content, _ := io.ReadAll(io.LimitReader(file, maxSize))
	return string(content)
}

// IsBeingMade reports whether [MakeOnce] is making path. path may be the final path or MakeOnce's temporary path.
func IsBeingMade(path string) bool {
	return IsLocked(strings.TrimSuffix(path, scratchSuffix) + lockSuffix)
}

// RemoveMade removes a file or directory that [MakeOnce] has made. path may be the final path or MakeOnce's temporary
// path. If MakeOnce is still running for that path, RemoveMade waits for it. Even if RemoveMade is interrupted, nothing
// partial stays at path.
func RemoveMade(ctx context.Context, path string) error {
	final := strings.TrimSuffix(path, scratchSuffix)
	lock, err := Lock(ctx, final+lockSuffix, nil)
	if err != nil {
		return err
	}
	defer lock.Close()

	scratch := final + scratchSuffix
	if path == final {
		// Clear the temporary path, and move the file there before removing it. The rename is atomic, so an interrupted
		// removal leaves its remains at the temporary path.
		if err := errors.Join(RemoveAll(scratch), os.Rename(final, scratch)); err != nil {
			return err
		}
	}
	return errors.Join(RemoveAll(scratch), os.Remove(lock.Name()))
}

// Rewrite is like [WriteFile], but for one of the user's own files. It keeps the file's mode, and if path is a symbolic
// link, it replaces the file that the link points to.
func Rewrite(path string, content []byte) error {
	path = Resolve(path)
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return WriteFile(path, content)
	}
	if err != nil {
		return err
	}
	if err := WriteFile(path, content); err != nil {
		return err
	}
	return os.Chmod(path, info.Mode())
}
