package hiddendir

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
)

// This file makes a hidden directory behave like an ordinary directory, although it is a mount point.

// errLeftToKernel means that the kernel is to run a system call as usual.
var errLeftToKernel = errors.New("the kernel runs the call")

// handleSyscall implements [pid1.SyscallHandler].
func (m *Manager) handleSyscall(call *pid1.Syscall) (result unix.Errno, handled bool) {
	err := m.runSyscall(call, m.signatures[call.Number])
	if err == nil {
		return 0, true
	}
	if errors.Is(err, errLeftToKernel) {
		return 0, false
	}
	errno, ok := errors.AsType[unix.Errno](err)
	if !ok {
		log.Print(err)
		return unix.EIO, true
	}
	return errno, true
}

// runSyscall carries out an intercepted call, or returns errLeftToKernel.
func (m *Manager) runSyscall(call *pid1.Syscall, sig signature) error {
	// The call's paths come first, each as one argument or as a descriptor and a path. Any mode or flags follow.
	argsPerPath := 1
	if sig.hasDirFD {
		argsPerPath = 2
	}
	at, inShare := m.locate(call, 0, sig.hasDirFD)
	if !inShare {
		return errLeftToKernel
	}

	switch sig.operation {
	case makeDir:
		mode := uint32(call.Args[argsPerPath])
		return m.makeDir(call.PID, at, mode)
	case removeDir:
		return m.prepareRemoval(at)
	}

	// The call is a rename, which has a second path.
	to, inShare := m.locate(call, argsPerPath, sig.hasDirFD)
	if !inShare || to.share != at.share {
		return errLeftToKernel
	}
	var flags uint
	if sig.hasFlags {
		flags = uint(call.Args[2*argsPerPath])
	}
	return m.rename(call.PID, at, to, flags)
}

// locate returns the location that one of a call's paths names. The path is in call.Args[index]. With hasDirFD,
// call.Args[index] is instead a directory's descriptor, and the path is the next argument.
//
// inShare is false if the path is in no share. It is also false for a caller in another mount namespace, because the
// mounts there have other IDs. Such a caller would not see a new mount anyway.
func (m *Manager) locate(call *pid1.Syscall, index int, hasDirFD bool) (at location, inShare bool) {
	base := "cwd" // the link in /proc/PID at which the caller's path starts
	if hasDirFD {
		if fd := int32(call.Args[index]); fd != unix.AT_FDCWD {
			base = fmt.Sprint("fd/", fd)
		}
		index++
	}
	rawPath := call.PathArg(index)
	if path.IsAbs(rawPath) {
		base = "root"
	}
	dir, name := path.Split(strings.TrimRight(rawPath, "/"))
	parentPath := fmt.Sprintf("/proc/%d/%s/%s", call.PID, base, dir)

	found := m.shares[mountID(parentPath)]
	if found == nil || name == "" || name == "." || name == ".." {
		return location{}, false
	}
	parent, err := os.OpenFile(parentPath, unix.O_PATH, 0)
	if err != nil {
		return location{}, false
	}
	defer parent.Close()
	resolved, _ := os.Readlink(fds.PathOf(parent))

	for _, target := range found.targets {
		if relative, ok := strings.CutPrefix(resolved+"/"+name, target+"/"); ok {
			return location{found, relative}, true
		}
	}
	return location{}, false
}

// makeDir creates a hidden directory for the thread with the given ID, and moves the directory to the disk.
func (m *Manager) makeDir(thread uint32, at location, mode uint32) error {
	// Every mkdir in a share takes the lock, even for a directory that is not hidden. Otherwise the new directory could be
	// created inside a placeholder just before a mount covers that placeholder.
	m.mu.Lock()
	defer m.mu.Unlock()
	if !at.belongsOnDisk() {
		return errLeftToKernel
	}

	if err := actAs(thread, func() error { return unix.Mkdir(at.path(), mode) }); err != nil {
		return err
	}
	m.mountOrLog(at)
	return nil
}

// mountOrLog calls [Manager.mountOnDisk], and only logs any error. A directory that is not mounted still works, because
// the file server stores it.
func (m *Manager) mountOrLog(at location) {
	if err := m.mountOnDisk(at); err != nil {
		log.Print(err)
	}
}

// prepareRemoval unmounts an empty hidden directory. It leaves the removal itself to the kernel, so even on success it
// returns errLeftToKernel.
func (m *Manager) prepareRemoval(at location) error {
	if !at.belongsOnDisk() {
		return errLeftToKernel
	}
	m.mu.Lock()
	defer m.mu.Unlock()

	if err := m.releaseIfEmpty(at); err != nil {
		return err
	}
	return errLeftToKernel
}

// rename handles the renames of a directory that is hidden, that has hidden directories in it, or that becomes hidden.
// The last case matters because cargo creates its target directory under a temporary name, and then renames it.
func (m *Manager) rename(thread uint32, from, to location, flags uint) error {
	if info, err := os.Lstat(from.path()); err != nil || !info.IsDir() || from == to {
		return errLeftToKernel
	}
	m.mu.Lock()
	defer m.mu.Unlock()

	// A mounted directory can neither move to a path that the host sees, nor be exchanged with another. Such a rename
	// fails with EXDEV, as between two file systems, which makes mv copy the files instead.
	for _, moved := range m.mountsBelow(from) {
		newLocation := location{to.share, to.name + strings.TrimPrefix(moved.at.name, from.name)}
		if !newLocation.belongsOnDisk() || flags&unix.RENAME_EXCHANGE != 0 {
			return unix.EXDEV
		}
	}
	hasUnhandledFlags := flags&^unix.RENAME_NOREPLACE != 0
	if !to.belongsOnDisk() || hasUnhandledFlags {
		return errLeftToKernel
	}

	// A mount point can be neither replaced nor renamed. So unmount both directories, rename, and mount again.
	if mayReplace := flags&unix.RENAME_NOREPLACE == 0; mayReplace {
		if err := m.releaseIfEmpty(to); err != nil {
			return err
		}
	}
	source := m.mountAt(from)
	if source != nil {
		if err := m.unmount(source); err != nil {
			return err
		}
	}
	err := actAs(thread, func() error {
		return unix.Renameat2(unix.AT_FDCWD, from.path(), unix.AT_FDCWD, to.path(), flags)
	})
	if err == nil {
		m.mountOrLog(to)
	} else if source != nil { // The rename has failed, so undo the unmount.
		m.mountOrLog(from)
	}
	return err
}

// actAs calls action with the user, the group and the umask of the thread with the given ID.
func actAs(thread uint32, action func() error) error {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	if err != nil {
		return err
	}
	// The lines "Uid:" and "Gid:" each list the real, effective, saved and file system IDs. Only the last is needed.
	var umask, user, group, skipped int
	for line := range strings.Lines(string(status)) {
		_, _ = fmt.Sscanf(line, "Umask: %o", &umask)
		_, _ = fmt.Sscanf(line, "Uid: %d %d %d %d", &skipped, &skipped, &skipped, &user)
		_, _ = fmt.Sscanf(line, "Gid: %d %d %d %d", &skipped, &skipped, &skipped, &group)
	}

	result := make(chan error)
	go func() {
		runtime.LockOSThread() // The thread is never unlocked, so it ends with this goroutine.
		// A thread has a umask of its own only after this call.
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			result <- err
			return
		}
		unix.Umask(umask)
		if err := errors.Join(unix.Setfsgid(group), unix.Setfsuid(user)); err != nil {
			result <- err
			return
		}
		result <- action()
	}()
	return <-result
}
