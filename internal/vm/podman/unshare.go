//go:build linux

package podman

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/reexec"
)

// This file is the helper process that creates the namespaces, and starts the launcher in them. It is a separate
// process because the launcher could not join the sandbox's process group itself: the group's ID is not visible in
// the new PID namespace. The launcher inherits the group from this helper instead.

var unshareHelper = reexec.Register("vivarium-unshare", unshare)

// inheritedFiles returns the sockets that the runner passes to this helper, and that the helper passes to the launcher.
func inheritedFiles() (channel, console, fileServer *os.File) {
	return os.NewFile(3, "channel"), os.NewFile(4, "console"), os.NewFile(5, "files")
}

// unshare is the helper's main function. It reads a launchConfig from standard input, runs the launcher, and exits
// when the launcher ends.
func unshare([]string) error {
	var config launchConfig
	if err := json.NewDecoder(os.Stdin).Decode(&config); err != nil {
		return err
	}
	if err := fds.CloseInheritedOnExec(); err != nil {
		return err
	}

	encoded, _ := json.Marshal(config) // Marshalling strings and booleans cannot fail.
	channel, console, fileServer := inheritedFiles()
	passed := fds.Files{channel, console, fileServer}

	cmd := launcherHelper.Command(string(encoded))
	cmd.Env = os.Environ()
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	cmd.ExtraFiles = passed
	cmd.SysProcAttr = namespaceAttr(config.DropRoot)
	err := cmd.Start()
	passed.Close()
	if err != nil {
		return fmt.Errorf("making namespaces: %w; %s", err, namespacesHint())
	}

	// The launcher always ends with an error, which it prints itself. Returning that error would print a second one.
	_ = cmd.Wait()
	os.Exit(1)
	return nil // not reached
}

// namespaceAttr returns the attributes that start a process in new namespaces. The only user in those namespaces is
// root, which maps to the current user on the host. isRoot says that the current user is the host's real root; the
// namespace's root then maps to unprivilegedID instead.
func namespaceAttr(isRoot bool) *syscall.SysProcAttr {
	const namespaces = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC

	uid := os.Geteuid()
	gid := os.Getegid()
	if isRoot {
		uid = unprivilegedID
		gid = unprivilegedID
	}

	attr := &syscall.SysProcAttr{
		Cloneflags:                 namespaces,
		UidMappings:                []syscall.SysProcIDMap{{HostID: uid, Size: 1}},
		GidMappings:                []syscall.SysProcIDMap{{HostID: gid, Size: 1}},
		GidMappingsEnableSetgroups: isRoot,
	}
	if isRoot {
		// The process starts as the host's root, which is not mapped in the namespace, so it would otherwise lose its
		// capabilities at exec.
		attr.AmbientCaps = []uintptr{
			unix.CAP_SETUID, unix.CAP_SETGID, unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_DAC_READ_SEARCH,
		}
	}
	return attr
}

// namespacesHint says how to allow user namespaces on this host.
func namespacesHint() string {
	restricted, _ := os.ReadFile("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
	if strings.TrimSpace(string(restricted)) == "1" {
		return "AppArmor keeps user namespaces from vivarium: docs/backends.md has the profile that allows them"
	}
	return "a container needs user namespaces: see `sysctl user.max_user_namespaces kernel.unprivileged_userns_clone`"
}
