package supervisor

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

func writeFiles(files []proto.File) error {
	for _, file := range files {
		if err := writeFile(file); err != nil {
			return err
		}
	}
	return nil
}

// writeFile creates a file, link or directory. It replaces whatever is at the path, unless file.Keep is set.
func writeFile(file proto.File) error {
	existing, err := os.Lstat(file.Path)
	if isNew := err != nil; isNew {
		if err := os.MkdirAll(filepath.Dir(file.Path), 0o755); err != nil {
			return err
		}
		return createFile(file)
	}
	if file.Keep {
		return nil
	}
	if existing.IsDir() && file.Mode.IsDir() {
		return os.Chmod(file.Path, file.Mode)
	}

	// The old file is removed rather than overwritten. On NixOS it may be a link into the read-only store, or a mount
	// that systemd has made.
	err = os.Remove(file.Path)
	switch {
	case errors.Is(err, unix.EBUSY): // The path is a mount point.
		unmountErr := unix.Unmount(file.Path, unix.MNT_DETACH)
		err = errors.Join(unmountErr, os.Remove(file.Path))
	case errors.Is(err, unix.EROFS) && pid1.InContainer && file.Content != nil:
		return mountOverFile(file)
	}
	if err != nil {
		return err
	}
	return createFile(file)
}

// createFile creates a file, link or directory at a path that is free.
func createFile(file proto.File) error {
	switch {
	case file.CopyOf != "":
		return copyFile(file)
	case file.Link != "":
		return os.Symlink(file.Link, file.Path)
	case file.Mode.IsDir():
		return errors.Join(
			os.Mkdir(file.Path, 0o700),
			os.Chmod(file.Path, file.Mode),
		)
	case file.Private:
		return errors.Join(
			os.WriteFile(file.Path, file.Content, 0o400),
			pid1.Chown(file.Path, proto.UserID),
		)
	default:
		return os.WriteFile(file.Path, file.Content, cmp.Or(file.Mode, 0o644))
	}
}

// copyFile creates a file with the content of file.CopyOf, followed by file.Content. The file belongs to root and to
// the user's group.
func copyFile(file proto.File) error {
	content, err := os.ReadFile(file.CopyOf)
	if err != nil {
		return err
	}
	if err := os.WriteFile(file.Path, append(content, file.Content...), 0o700); err != nil {
		return err
	}
	if !pid1.InContainer { // A container has only one group.
		if err := os.Chown(file.Path, 0, proto.UserID); err != nil {
			return err
		}
	}
	return os.Chmod(file.Path, file.Mode)
}

// mountOverFile replaces a file on a read-only mount, by mounting a file with the new content over it.
func mountOverFile(file proto.File) error {
	replacement, err := os.CreateTemp("/run/vivarium", "cover")
	if err != nil {
		return err
	}
	_, writeErr := replacement.Write(file.Content)
	const readOnly = true
	return errors.Join(
		writeErr,
		replacement.Chmod(0o644),
		replacement.Close(),
		bindMount(replacement.Name(), file.Path, readOnly),
	)
}
