//go:build linux

package fileserver

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"unsafe"

	"github.com/landlock-lsm/go-landlock/landlock"
	llsyscall "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/psx"

	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// namespaceAttr returns the attributes that start a server with no network, in a mount namespace that it can empty.
func namespaceAttr() *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET}
	uid := os.Geteuid()
	if uid == 0 {
		return attr
	}

	gid := os.Getegid()
	attr.Cloneflags |= unix.CLONE_NEWUSER
	attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
	attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
	attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN}
	return attr
}

// confine opens the exports, and then denies this process access to everything else, with every
// mechanism that the host offers. It returns the file system and the names of the mechanisms that it used.
func confine(config serverConfig) (*fileSystem, []string, error) {
	isolated := false
	if config.Namespace {
		isolated = prepareMountNamespace()
	}
	const writable = false
	fdDir, err := openRoot(fmt.Sprintf("/proc/%d/fd", os.Getpid()), writable, isolated)
	if err != nil {
		return nil, nil, err
	}
	fs, err := openExports(config.Exports, isolated)
	if err != nil {
		return nil, nil, err
	}
	rules := fs.landlockRules()

	var mechanisms []string
	if isolated {
		if err := pivotToEmptyRoot(); err != nil {
			return nil, nil, fmt.Errorf("emptying the mount namespace: %w", err)
		}
		mechanisms = append(mechanisms, "mount namespace")
	}

	// A confined server cannot reach /proc/self/fd by its path, so make it the working directory. See [procFDDir].
	procFDDir = "./"
	if err := errors.Join(unix.Fchdir(fdDir.fd), dropCapabilities()); err != nil {
		return nil, nil, err
	}

	if HasLandlock() {
		if err := landlock.V11.BestEffort().Restrict(rules...); err != nil {
			return nil, nil, err
		}
		mechanisms = append(mechanisms, "Landlock")
	}
	return fs, mechanisms, nil
}

// prepareMountNamespace keeps this process's mounts from propagating to the host, and reports whether the process can
// use its mount namespace. Having the namespace is not enough: Ubuntu lets a process create a user namespace, and then
// denies every use of that namespace.
func prepareMountNamespace() bool {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return false
	}
	const writable, detach = false, true
	detached, err := openRoot("/proc", writable, detach) // This only tests whether a detached mount can be made.
	detached.close()
	return err == nil
}

// HasLandlock reports whether the kernel has Landlock version 2 or later. The server cannot use version 1, which
// forbids every rename from one directory to another.
func HasLandlock() bool {
	version, err := llsyscall.LandlockGetABIVersion()
	return err == nil && version >= 2
}

// landlockRules returns the rules that allow access to the trees that the file system has open.
func (fs *fileSystem) landlockRules() []landlock.Rule {
	var rules []landlock.Rule
	for _, x := range fs.exports {
		for _, root := range append(x.roots[:], x.bases) {
			if root != nil {
				rules = append(rules, landlockRule(root, x.Writable))
			}
		}
	}
	if fs.owners != nil {
		const writable = true
		rules = append(rules, landlockRule(fs.owners.dir, writable))
	}
	return rules
}

// landlockRule returns the rule that allows access to one tree. The rule names the tree by its descriptor in
// [threadsDir], because no other path is left once the mount namespace is empty.
func landlockRule(root *fileRef, writable bool) landlock.Rule {
	path := fmt.Sprintf("%s/%d/fd/%d", threadsDir(), os.Getpid(), root.fd)
	if writable {
		return landlock.RWDirs(path).WithRefer()
	}
	if !root.isDir() {
		return landlock.ROFiles(path)
	}
	return landlock.RODirs(path)
}

// threadsDir returns the directory in /proc that lists this process's threads.
func threadsDir() string { return fmt.Sprintf("/proc/%d/task", os.Getpid()) }

// dropCapabilities drops the capabilities of every thread. A server that runs as root keeps only the two capabilities
// that it needs to work in a repository that another user owns.
func dropCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData // capabilities 0 to 31, and 32 to 63
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}

	var kept uint32
	if os.Geteuid() == 0 {
		kept = sets[0].Permitted & (1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER)
	}
	sets = [2]unix.CapUserData{{Effective: kept, Permitted: kept}}
	_, _, errno := psx.Syscall3(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&sets)), 0)
	if errno != 0 {
		return fmt.Errorf("dropping capabilities: %w", errno)
	}
	return nil
}

// openRoot opens the top of a tree. The path was resolved earlier, so openRoot refuses any symbolic link that has been
// put on it since. If detach is set, the result is a detached mount: ".." cannot lead out of it, and the kernel keeps
// it read-only unless writable is set.
func openRoot(path string, writable, detach bool) (*fileRef, error) {
	rootFD, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
	if errors.Is(err, unix.ENOSYS) {
		return nil, errors.New("this kernel has no openat2, which came with Linux 5.6")
	}
	if err != nil {
		return nil, fmt.Errorf("opening %s: %w", termtext.Line(path), err)
	}
	if !detach {
		return newFileRef(rootFD, hostLayer)
	}
	defer unix.Close(rootFD)

	treeFD, err := detachedMount(rootFD, writable)
	if err != nil {
		return nil, fmt.Errorf("mounting %s: %w", termtext.Line(path), err)
	}
	return newFileRef(treeFD, hostLayer)
}

// detachedMount returns a descriptor for a copy of the mounts at and below rootFD, attached nowhere.
func detachedMount(rootFD int, writable bool) (int, error) {
	const wholeTree = unix.AT_EMPTY_PATH | unix.AT_RECURSIVE
	treeFD, err := unix.OpenTree(rootFD, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|wholeTree)
	if err != nil {
		return -1, err
	}

	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC}
	if !writable {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if err := unix.MountSetattr(treeFD, "", wholeTree, &attr); err != nil {
		return -1, errors.Join(err, unix.Close(treeFD))
	}
	return treeFD, nil
}

// pivotToEmptyRoot empties the mount namespace. It keeps only the directory in /proc that lists this process's threads,
// because each thread must still be found and confined.
func pivotToEmptyRoot() error {
	const newRoot = "/dev" // Any directory that is sure to exist would do.
	if err := unix.Mount("empty", newRoot, "tmpfs", 0, ""); err != nil {
		return err
	}

	threads := threadsDir()
	if err := os.MkdirAll(newRoot+threads, 0o700); err != nil {
		return err
	}
	if err := unix.Mount(threads, newRoot+threads, "", unix.MS_BIND, ""); err != nil {
		return err
	}

	if err := unix.Chdir(newRoot); err != nil {
		return err
	}
	// This form of pivot_root stacks the old root on top of the new one, and the unmount then removes the old root.
	if err := unix.PivotRoot(".", "."); err != nil {
		return err
	}
	return unix.Unmount(".", unix.MNT_DETACH)
}
