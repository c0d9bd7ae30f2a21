//go:build linux

package podman

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/initramfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/reexec"
)

// This file is the launcher: the helper process that is PID 1 in Podman's namespaces.

var launcherHelper = reexec.Register("vivarium-podman", launch)

// stateDir is on a tmpfs, and holds all of Podman's state. The directories that are mounted into the container
// are below stateDir, at the same paths as in the container.
const stateDir = "/run/vivarium"

// launch is the launcher's main function. It sets up the mounts, runs Podman, and returns why Podman ended.
// args[0] is a launchConfig in JSON. Standard output is a socket to the runner, for the reports of disk usage.
func launch(args []string) error {
	channel, console, fileServer := inheritedFiles()
	var config launchConfig
	if err := json.Unmarshal([]byte(args[0]), &config); err != nil {
		return err
	}
	if err := fds.CloseInheritedOnExec(); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("using a mount namespace: %w; %s", err, namespacesHint())
	}

	tap, err := config.prepare(fileServer)
	if err != nil {
		return err
	}

	// The control channel and the console are Podman's standard input and output, because every runtime can pass those on
	// to the container unchanged.
	streams := []*os.File{channel, console, os.Stderr}
	if tap != nil {
		streams = append(streams, tap)
	}
	attr := &os.ProcAttr{Dir: "/", Env: environment, Files: streams}
	podman, err := os.StartProcess(config.Podman, config.podmanArgs(tap != nil), attr)
	passed := fds.Files{channel, console, tap}
	passed.Close()
	if err != nil {
		return err
	}

	go reportDiskUsage(proto.DiskDir, os.Stdout)
	return waitForPodman(podman.Pid)
}

// waitForPodman reaps every child, as PID 1 must, until Podman ends. It returns an error that says how Podman ended.
func waitForPodman(podmanPID int) error {
	for {
		var status unix.WaitStatus
		pid, _ := unix.Wait4(-1, &status, 0, nil)
		if pid != podmanPID {
			continue
		}

		containerWasKilled := status.ExitStatus() == 128+int(unix.SIGKILL) // Podman reports signal N as status 128+N.
		if status.Signaled() || containerWasKilled {
			return errors.New("it was killed, which most often means that it needs more `memory`")
		}
		return fmt.Errorf("podman ended with status %d", status.ExitStatus())
	}
}

// prepare mounts everything that the container gets, sends the FUSE device to the file server, and writes the
// supervisor's binary and Podman's settings. It returns the tap device for the container's network. The tap device is
// nil if the container has no network, or if the runtime is gVisor, which has its own network devices.
func (c launchConfig) prepare(fileServer *os.File) (*os.File, error) {
	var opened fds.Files
	defer opened.Close()

	// These files are opened first, because with DropRoot the process is about to lose the right to open them.
	disk, diskErr := opened.Add(hostfs.OpenDirPath(c.Disk))
	fuse, fuseErr := opened.Add(os.OpenFile("/dev/fuse", os.O_RDWR, 0))
	supervisor, supervisorErr := initramfs.Read(c.Supervisor)
	var tap *os.File
	var tapErr error
	if c.Tunnel && !c.GVisor {
		tap, tapErr = os.OpenFile("/dev/net/tun", os.O_RDWR, 0)
	}
	image, imageErr := openImage(c.ImageDisk)
	if err := errors.Join(diskErr, fuseErr, supervisorErr, tapErr, imageErr); err != nil {
		return nil, err
	}

	if c.DropRoot {
		// The process still has the IDs of the host's root. In this namespace, ID 0 stands for the host's unprivilegedID, so
		// switching to ID 0 gives up root.
		if err := errors.Join(syscall.Setgroups(nil), syscall.Setresgid(0, 0, 0), syscall.Setresuid(0, 0, 0)); err != nil {
			return nil, fmt.Errorf("giving up root: %w", err)
		}
	}

	unix.Umask(0o022)
	if err := mountAll(disk, fuse); err != nil {
		return nil, err
	}
	if err := image.mount(); err != nil {
		return nil, err
	}
	return tap, errors.Join(
		fds.SendFile(fileServer, fuse),
		fileServer.Close(),
		supervisor.Write(),
		writeSettings(c.GVisor),
	)
}

// fuseOptions returns the options that mount an open /dev/fuse for the container's only user.
func fuseOptions(device *os.File) string {
	return fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions", device.Fd())
}

// mountAll makes the mounts that Podman and the container need, in the launcher's own mount namespace.
func mountAll(disk, fuse *os.File) error {
	const restricted = unix.MS_NOSUID | unix.MS_NODEV
	mounts := []struct {
		source, target, fsType, options string
		flags                           uintptr
	}{
		{"proc", "/proc", "proc", "", restricted | unix.MS_NOEXEC},
		{"run", "/run", "tmpfs", "mode=755", restricted},
		{"locks", "/dev/shm", "tmpfs", "", restricted},
		{"root", stateDir + "/root", "tmpfs", "mode=755", restricted},
		{fds.PathOf(disk), proto.DiskDir, "", "", unix.MS_BIND},
		{proto.FilesTag, proto.FilesDir, "fuse", fuseOptions(fuse), restricted},
	}
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return fmt.Errorf("mounting %s: %w", m.target, err)
		}
		if err := unix.Mount(m.source, m.target, m.fsType, m.flags, m.options); err != nil {
			return fmt.Errorf("mounting %s: %w", m.target, err)
		}
	}

	// With /sys read-only, the runtime creates no cgroup, and the guest cannot change the cgroup that it is in.
	readOnly := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	if err := unix.MountSetattr(unix.AT_FDCWD, "/sys", unix.AT_RECURSIVE, readOnly); err != nil {
		return fmt.Errorf("making /sys read-only, which takes Linux 5.12 or later: %w", err)
	}
	return nil
}
