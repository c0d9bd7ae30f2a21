package checkpoint

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A tree reaches the user's files by their absolute paths. It follows no symbolic link, because a guest can put a link
// anywhere in a share. The zero value is ready to use, and the caller must close it.
type tree struct {
	// dir is the directory at dirPath. It stays open, because the next path is usually in the same directory.
	dir     *os.File
	dirPath string
	// realPermissions has the permissions to restore for each directory that the tree has unlocked. To unlock a directory
	// is to give its owner full access temporarily; see [tree.unlockDir].
	realPermissions map[string]uint32
}

// locate returns a descriptor of the directory that contains a path, and the path's last element. The descriptor is
// valid until the next call of any method.
func (t *tree) locate(path string) (dirFD int, name string, err error) {
	if len(path) >= unix.PathMax {
		return -1, "", unix.ENAMETOOLONG
	}
	dirPath := filepath.Dir(path)
	if t.dir == nil || t.dirPath != dirPath {
		t.forgetDir()
		t.dir, err = hostfs.OpenDirPath(dirPath)
		if err != nil {
			return -1, "", err
		}
		t.dirPath = dirPath
	}
	return int(t.dir.Fd()), filepath.Base(path), nil
}

// forgetDir closes the open directory. Call it after any directory may have been removed or renamed.
func (t *tree) forgetDir() {
	if t.dir != nil {
		_ = t.dir.Close()
		t.dir = nil
	}
}

// stat returns the state of a path. If nothing is at the path, it returns the zero state and no error.
func (t *tree) stat(path string) (state, error) {
	dirFD, name, err := t.locate(path)
	if err != nil {
		return state{}, ignoreMissing(err)
	}
	fixed, err := statAt(dirFD, name)
	if err != nil {
		return state{}, ignoreMissing(&fs.PathError{Op: "reading", Path: path, Err: err})
	}

	s := state{fixedState: fixed}
	pathViaFD := fds.PathOf(t.dir) + "/" + name
	if s.isSymlink() {
		s.data, err = os.Readlink(pathViaFD)
		return s, err
	}
	s.data = readXattrs(pathViaFD, unix.Llistxattr, unix.Lgetxattr)
	if permissions, ok := t.realPermissions[path]; ok && s.isDir() { // Do not report the temporary permissions.
		s.Mode = unix.S_IFDIR | permissions
	}
	return s, nil
}

// ignoreMissing returns nil if err says that a path leads to nothing.
func ignoreMissing(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil
	}
	return err
}

// statFile returns the state of an open file.
func statFile(file *os.File) (state, error) {
	fixed, err := statAt(int(file.Fd()), "")
	s := state{fixedState: fixed}
	if s.isFile() || s.isDir() {
		s.data = readXattrs(fds.PathOf(file), unix.Listxattr, unix.Getxattr)
	}
	return s, err
}

// open returns a descriptor that identifies the file at a path, but can neither read nor write it.
func (t *tree) open(path string) (*os.File, error) {
	dirFD, name, err := t.locate(path)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Openat(dirFD, name, openPathOnly|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "opening", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// openContent opens the regular file at a path for reading or for writing, as [reopen] does.
func (t *tree) openContent(path string, access int) (*os.File, error) {
	file, err := t.open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return reopen(file, access)
}

// reopen opens a regular file again, for reading or for writing. If the file's permissions forbid that to its owner,
// reopen gives the owner access just long enough to open the file.
func reopen(file *os.File, access int) (*os.File, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() { // Opening a pipe would block.
		return nil, &fs.PathError{Op: "opening", Path: file.Name(), Err: unix.EINVAL}
	}

	path := fds.PathOf(file)
	fd, err := unix.Open(path, access|unix.O_CLOEXEC, 0)
	if err == unix.EACCES && os.Chmod(path, info.Mode()|0o600) == nil {
		fd, err = unix.Open(path, access|unix.O_CLOEXEC, 0)
		_ = os.Chmod(path, info.Mode()) // Restore the mode. A chmod of this file has just succeeded.
	}
	if err != nil {
		return nil, &fs.PathError{Op: "opening", Path: file.Name(), Err: err}
	}
	return os.NewFile(uintptr(fd), file.Name()), nil
}

// list returns the entries of the directory at a path.
func (t *tree) list(path string) ([]fs.DirEntry, error) {
	dir, err := hostfs.OpenDirPath(path)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return os.ReadDir(fds.PathOf(dir))
}

// walk calls visit with the path of everything below a directory. It goes on after a directory that cannot be listed,
// and returns the first such error at the end.
func (t *tree) walk(dir string, visit func(path string)) error {
	entries, firstErr := t.list(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		visit(path)
		if !entry.IsDir() {
			continue
		}
		if err := t.walk(path, visit); firstErr == nil {
			firstErr = err
		}
	}
	return firstErr
}

// findNames returns the paths of the regular files below some directories. It unlocks directories on its way, and
// leaves out any that it still cannot list.
func (t *tree) findNames(dirs []string) map[fileID][]string {
	names := map[fileID][]string{}
	for _, dir := range dirs {
		t.unlockDir(dir, canList)
		_ = t.walk(dir, func(path string) {
			s, _ := t.stat(path)
			switch {
			case s.isFile():
				names[s.ID] = append(names[s.ID], path)
			case s.isDir():
				t.unlockDir(path, canList)
			}
		})
	}
	return names
}

// canList has the permissions that a directory's owner needs to list and enter it.
const canList = 0o500

// unlockParents unlocks the directories above a path, from the top down.
func (t *tree) unlockParents(path string) {
	if dir := filepath.Dir(path); dir != "/" {
		t.unlockParents(dir)
		t.unlockDir(dir, canList)
	}
}

func (t *tree) chmod(path string, permissions uint32) error {
	file, err := t.open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := unix.Chmod(fds.PathOf(file), permissions); err != nil {
		return &fs.PathError{Op: "changing the mode of", Path: path, Err: err}
	}
	return nil
}

// unlockDir gives the user full access to a directory until [tree.close], if the directory lacks any of the needed
// permissions. A guest could otherwise block an undo with one chmod.
func (t *tree) unlockDir(path string, needed uint32) {
	s, _ := t.stat(path)
	if !s.isDir() || s.permissions()&needed == needed {
		return
	}
	if err := t.chmod(path, s.permissions()|0o700); err == nil { // Otherwise the next access reports the problem.
		t.setPermissionsLater(path, s.permissions())
	}
}

// setPermissionsLater makes [tree.close] set a directory's permissions. Until then, [tree.stat] reports the permissions
// as if they were already set.
func (t *tree) setPermissionsLater(dir string, permissions uint32) {
	if t.realPermissions == nil {
		t.realPermissions = map[string]uint32{}
	}
	t.realPermissions[dir] = permissions
}

// close gives each directory its real permissions, from the deepest directory up. The tree can be used again.
func (t *tree) close() error {
	var errs []error
	for _, dir := range slices.Backward(slices.Sorted(maps.Keys(t.realPermissions))) {
		errs = append(errs, ignoreMissing(t.chmod(dir, t.realPermissions[dir])))
	}
	t.realPermissions = nil
	t.forgetDir()
	return errors.Join(errs...)
}
