package jail

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// This file mounts a jail's writable parts, which are "home", "work" (the workspace) and "tmp". Each part is stored on
// the guest's disk under storageDir, and mounted under [proto.JailDir]. The file bubblewrap.go arranges the parts into
// the jail's root.

// storageDir returns the directory on the guest's disk that keeps the jail's changes.
func (j *jail) storageDir() string { return proto.DiskDir + "/jails/" + j.ID }

// overrideFile returns the path at which the content of j.Isolation.Files[i] is kept.
func (j *jail) overrideFile(i int) string { return fmt.Sprint(proto.JailDir(j.ID), "/file-", i) }

// mountRootfs mounts the jail's parts. Unless j.Fresh is set, the parts keep the files that a jail with the same ID
// left in an earlier boot.
func (j *jail) mountRootfs() error {
	if j.Fresh {
		if err := os.RemoveAll(j.storageDir()); err != nil {
			return err
		}
	}
	dir := proto.JailDir(j.ID)
	err := errors.Join(
		os.MkdirAll(j.storageDir(), 0o700),
		os.MkdirAll(dir, 0o755),
		os.Chmod(dir, 0o700),
		pid1.Chown(dir, j.userID()),
	)
	if err != nil {
		return err
	}

	filesErr := j.writeOverrideFiles()
	inheritedDir := ""
	if j.Inherits {
		inheritedDir = proto.InheritedDir
	}
	if pid1.InContainer {
		return errors.Join(filesErr, j.mountCopies(inheritedDir))
	}
	return errors.Join(filesErr, j.mountOverlays(inheritedDir))
}

// writeOverrideFiles writes the files that an isolated jail sees in place of the guest's.
func (j *jail) writeOverrideFiles() error {
	if j.Isolation == nil {
		return nil
	}
	var errs []error
	for i, file := range j.Isolation.Files {
		path := j.overrideFile(i)
		errs = append(errs, os.WriteFile(path, file.Content, 0o400))
		errs = append(errs, pid1.Chown(path, j.userID()))
	}
	return errors.Join(errs...)
}

// mountOverlays mounts the jail's parts in a VM. The home is an overlay of the user's home. The workspace is an overlay
// of inheritedDir, or starts empty if inheritedDir is "".
func (j *jail) mountOverlays(inheritedDir string) error {
	var idmap *os.File
	if j.Isolation != nil {
		var err error
		idmap, err = j.openIDMap()
		if err != nil {
			return fmt.Errorf("making a user namespace: %w", err)
		}
		defer idmap.Close()
	}

	var errs []error
	for _, path := range j.Hide {
		errs = append(errs, j.whiteOut(path))
	}
	errs = append(errs,
		j.mountPart("home", proto.HomeDir, idmap),
		j.mountPart("work", inheritedDir, idmap),
		j.mountPlainPart("tmp"),
	)
	return errors.Join(errs...)
}

// openIDMap returns a user namespace for an ID-mapped mount, which shows the files of the guest's user as owned by the
// jail's user.
func (j *jail) openIDMap() (*os.File, error) {
	mapping := []syscall.SysProcIDMap{
		{ContainerID: 0, HostID: 0, Size: 1},
		{ContainerID: proto.UserID, HostID: j.userID(), Size: 1},
	}
	// A user namespace can be created only together with a process. This process never runs: with Ptrace set, it stops
	// before its first instruction, and so costs next to nothing.
	child, err := j.launcher.Reaper.Start([]string{"/bin/sh"}, &syscall.ProcAttr{
		Sys: &syscall.SysProcAttr{
			Cloneflags:  unix.CLONE_NEWUSER,
			UidMappings: mapping,
			GidMappings: mapping,
			Ptrace:      true,
		},
	})
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Kill(child.PID, unix.SIGKILL) }()
	return os.Open(fmt.Sprintf("/proc/%d/ns/user", child.PID))
}

// whiteOut hides a path of the user's home from the jail, even if the user creates the path later. It puts a whiteout,
// the marker with which an overlay hides a name, in the upper layer of the jail's home.
func (j *jail) whiteOut(path string) error {
	upperDir := j.storageDir() + "/home/upper"
	if err := os.MkdirAll(upperDir, 0o700); err != nil {
		return err
	}
	// An earlier run of the task may have left symbolic links in the upper layer, so use os.Root, which follows no link
	// out of the layer.
	upper, err := os.OpenRoot(upperDir)
	if err != nil {
		return err
	}
	defer upper.Close()

	parentPath := filepath.Dir(path)
	if err := upper.MkdirAll(parentPath, 0o755); err != nil {
		return nil // A directory above the path is already hidden or replaced.
	}
	// If a directory exists only in the upper layer, the overlay lists the whiteouts in that directory as if they were
	// files. So also create the directory in "bottom", an extra lower layer.
	errs := []error{os.MkdirAll(j.storageDir()+"/home/bottom/"+parentPath, 0o755)}
	for dir := parentPath; dir != "."; dir = filepath.Dir(dir) {
		errs = append(errs, upper.Lchown(dir, j.userID(), j.userID()))
	}
	parent, openErr := upper.Open(parentPath)
	errs = append(errs, openErr)
	if err := errors.Join(errs...); err != nil {
		return err
	}
	defer parent.Close()

	// To an overlay, a character device with the number 0 is a whiteout.
	err = unix.Mknodat(int(parent.Fd()), filepath.Base(path), unix.S_IFCHR, 0)
	if err == unix.EEXIST {
		return nil
	}
	return err
}

// mountPlainPart mounts one of the jail's parts with no overlay. The part's files are in its directory "upper".
func (j *jail) mountPlainPart(name string) error { return j.mountPart(name, "", nil) }

// mountPart mounts one of the jail's parts. The part is an overlay of the directory lower, or a plain directory if
// lower is "". If idmap is not nil, it is a user namespace from [jail.openIDMap], which maps the owners of the files in
// lower.
func (j *jail) mountPart(name, lower string, idmap *os.File) error {
	layersDir := j.storageDir() + "/" + name
	target := proto.JailDir(j.ID) + "/" + name
	err := errors.Join(
		os.MkdirAll(layersDir+"/upper", 0o755),
		os.MkdirAll(layersDir+"/work", 0o700),   // the overlay's scratch directory, unrelated to the part "work"
		os.MkdirAll(layersDir+"/bottom", 0o755), // an extra lower layer; see whiteOut
		pid1.Chown(layersDir+"/upper", j.userID()),
		os.Mkdir(target, 0o700),
	)
	if err != nil {
		return err
	}
	if lower == "" {
		return unix.Mount(layersDir+"/upper", target, "", unix.MS_BIND, "")
	}

	// Make a detached bind mount of lower, because an ID mapping can be set only on a mount that is not attached yet.
	tree, err := unix.OpenTree(unix.AT_FDCWD, lower, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("opening %s: %w", lower, err)
	}
	defer unix.Close(tree)
	if err := mountOverlayOfTree(tree, idmap, layersDir, target); err != nil {
		return fmt.Errorf("mounting the jail's %s, which needs Linux 5.19 or later: %w", name, err)
	}
	return nil
}

// mountOverlayOfTree mounts an overlay on target. The lower layer is tree, the descriptor of a detached mount. If idmap
// is not nil, it maps the owners of the files in tree.
func mountOverlayOfTree(tree int, idmap *os.File, layersDir, target string) error {
	// An overlay names its layers by path, so the tree is attached at lowerMount. It can be detached again afterwards,
	// because the overlay keeps its own reference.
	lowerMount := target + "-lower"
	defer func() { _ = unix.Unmount(lowerMount, unix.MNT_DETACH) }()

	var idmapErr error
	if idmap != nil {
		attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(idmap.Fd())}
		idmapErr = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, attr)
	}
	err := errors.Join(
		idmapErr,
		os.Mkdir(lowerMount, 0o700),
		unix.MoveMount(tree, "", unix.AT_FDCWD, lowerMount, unix.MOVE_MOUNT_F_EMPTY_PATH),
	)
	if err != nil {
		return err
	}
	return pid1.MountOverlay(lowerMount+":"+layersDir+"/bottom", layersDir, target, ",redirect_dir=on")
}

// tearDown unmounts the jail's parts and removes its process set. With discard, it also deletes the jail's files from
// the guest's disk.
func (j *jail) tearDown(discard bool) error {
	dir := proto.JailDir(j.ID)
	for _, name := range []string{"home", "work", "tmp", "pts"} {
		err := unix.Unmount(dir+"/"+name, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		notMounted := err == unix.EINVAL || err == unix.ENOENT
		if err != nil && !notMounted {
			return err
		}
	}

	err := errors.Join(os.RemoveAll(dir), j.processes.remove())
	if discard {
		return errors.Join(err, os.RemoveAll(j.storageDir()))
	}
	return err
}
