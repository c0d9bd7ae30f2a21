package supervisor

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// An imageTree shows the files of a container image in a container's root, which is in memory.
//
// A VM shows the image through an overlay. But on gVisor, two processes can crash if they map the same file of an
// overlay at the same time. So a container gets a read-only bind mount for each entry of the image's root. To add or
// replace a file, the supervisor first unmounts the file's directory, which uncovers a writable directory in memory. It
// then mounts each of the image's entries in that directory separately.
type imageTree struct {
	// mounted is true for each directory that is a bind mount of the image. Other files are never unmounted.
	mounted map[string]bool
}

func mountImageTree() (*imageTree, error) {
	t := &imageTree{mounted: map[string]bool{}}
	return t, t.mountEntries("/")
}

// mountEntries shows the entries of one of the image's directories in the container's root. It skips an entry if the
// entry's path already exists there.
func (t *imageTree) mountEntries(dir string) error {
	entries, err := os.ReadDir(proto.ImageDir + dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if _, err := os.Lstat(path); err == nil {
			continue
		}
		if err := t.mountEntry(path, entry.Type()); err != nil {
			return err
		}
	}
	return nil
}

func (t *imageTree) mountEntry(path string, fileType fs.FileMode) error {
	if fileType == fs.ModeSymlink {
		target, err := os.Readlink(proto.ImageDir + path)
		if err != nil {
			return err
		}
		return os.Symlink(target, path)
	}
	t.mounted[path] = fileType.IsDir()
	const readOnly = true
	return bindMount(proto.ImageDir+path, path, readOnly)
}

// makeParentsWritable makes the parent directory of each file, and of each mount's target, writable. It does nothing if
// t is nil, as it is in a container with no container image.
func (t *imageTree) makeParentsWritable(files []proto.File, mounts []proto.Mount) error {
	if t == nil {
		return nil
	}
	var dirs []string
	for _, file := range files {
		if _, err := os.Lstat(file.Path); err == nil && file.Keep {
			continue
		}
		dirs = append(dirs, filepath.Dir(file.Path))
	}
	for _, mount := range mounts {
		dirs = append(dirs, filepath.Dir(hostfs.Resolve(mount.Target)))
	}

	for _, dir := range dirs {
		if err := t.makeWritable(hostfs.Resolve(dir)); err != nil {
			return err
		}
	}
	// Forget the directories that these mounts are about to cover. If makeWritable later unmounted such a path, it would
	// remove the new mount and not the image's.
	for _, mount := range mounts {
		delete(t.mounted, hostfs.Resolve(mount.Target))
	}
	return nil
}

// makeWritable replaces the bind mount of a directory with one mount for each of its entries, and does the same for
// each directory above it. The directories themselves are then in memory.
func (t *imageTree) makeWritable(dir string) error {
	path := ""
	for name := range strings.SplitSeq(strings.TrimPrefix(dir, "/"), "/") {
		path += "/" + name
		if !t.mounted[path] {
			continue
		}
		delete(t.mounted, path)
		if err := unix.Unmount(path, unix.MNT_DETACH); err != nil {
			return &fs.PathError{Op: "unmounting", Path: path, Err: err}
		}
		if err := t.mountEntries(path); err != nil {
			return err
		}
	}
	return nil
}
