package supervisor

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/mdlayher/vsock"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
)

// This file holds the steps of the boot that come before the host's first request.

// mountKernelFileSystems mounts /proc, /sys, /dev and /run, for a supervisor that is PID 1 of a VM.
func mountKernelFileSystems() error {
	// The new /run will cover proto.BinDir. Keep that directory open, so that it can be mounted at its old path again.
	binDir, err := os.Open(proto.BinDir)
	if err != nil {
		return err
	}
	defer binDir.Close()

	const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	mounts := []struct {
		fsType, target, options string
		flags                   uintptr
	}{
		{"proc", "/proc", "", restricted},
		{"sysfs", "/sys", "", restricted},
		{"cgroup2", pid1.CgroupRoot, "", restricted},
		{"devtmpfs", "/dev", "", unix.MS_NOSUID},
		{"devpts", "/dev/pts", "gid=5,mode=620,ptmxmode=666", unix.MS_NOSUID | unix.MS_NOEXEC},
		{"tmpfs", "/dev/shm", "", unix.MS_NOSUID | unix.MS_NODEV},
		{"tmpfs", "/run", "mode=755", unix.MS_NOSUID | unix.MS_NODEV},
	}
	for _, m := range mounts {
		if err := pid1.MountAt(m.fsType, m.target, m.fsType, m.flags, m.options); err != nil {
			return err
		}
	}

	return errors.Join(
		pid1.MountAt(fds.PathOf(binDir), proto.BinDir, "", unix.MS_BIND, ""),
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("fd/0", "/dev/stdin"),
		os.Symlink("fd/1", "/dev/stdout"),
		os.Symlink("fd/2", "/dev/stderr"),
	)
}

// hasKernelFlag reports whether flag is a word of the kernel's command line. A container has no flags, because the
// command line that it sees belongs to its host, which may itself be a vivarium VM.
func hasKernelFlag(flag string) bool {
	if pid1.InContainer {
		return false
	}
	cmdline, _ := os.ReadFile("/proc/cmdline")
	return slices.Contains(strings.Fields(string(cmdline)), flag)
}

// openChannel opens the control channel of a guest without vsock: standard input in a container, and a virtio-serial
// port in a VM.
func openChannel() (io.ReadWriteCloser, error) {
	if pid1.InContainer {
		return os.Stdin, nil
	}
	return openDevice("the channel", "/sys/class/virtio-ports/*/name", proto.PortName)
}

// greetOverVsock waits for the host to connect to a port, sends the greeting, and waits for the host's first byte.
//
// The first byte shows that the connection is alive. cloud-hypervisor and Firecracker give up on a connection that the
// guest is slow to accept, but the guest may still accept it later. Such a connection ends without any data, and is
// skipped.
func greetOverVsock(port uint32) (io.ReadWriteCloser, error) {
	for {
		conn, err := acceptVsockOn(port, vsock.Host)
		if err != nil {
			return nil, err
		}
		_, _ = io.WriteString(conn, proto.Greeting) // If this fails, so does the read.
		if alive, err := proto.AwaitData(conn); err == nil {
			return alive, nil
		}
		_ = conn.Close()
	}
}

// AcceptVsock waits for one connection to [proto.VsockPort] from the given vsock context ID. It is exported for tests.
func AcceptVsock(from uint32) (io.ReadWriteCloser, error) {
	return acceptVsockOn(proto.VsockPort, from)
}

// acceptVsockOn waits for one connection to port from the given vsock context ID. It closes connections from any other
// context, because a process in the guest could dial the same port and have its requests run as root.
func acceptVsockOn(port, from uint32) (io.ReadWriteCloser, error) {
	var listener *vsock.Listener
	err := pid1.Await("vsock", func() error {
		var err error
		listener, err = vsock.ListenContextID(unix.VMADDR_CID_ANY, port, nil)
		return err
	})
	if err != nil {
		return nil, err
	}
	defer listener.Close()

	for {
		conn, err := listener.Accept()
		if err != nil {
			return nil, err
		}
		if peer, ok := conn.RemoteAddr().(*vsock.Addr); ok && peer.ContextID == from {
			return conn, nil
		}
		_ = conn.Close()
	}
}

// openDevice waits for a device and opens it, without the help of udev. It reads the sysfs attribute files that match
// pattern, and picks the first device whose attribute has the given value. The description names the device in errors.
func openDevice(description, pattern, value string) (*os.File, error) {
	var device *os.File
	err := pid1.Await(description, func() error {
		path, err := findDevice(pattern, value)
		if err != nil {
			return err
		}
		device, err = os.OpenFile(path, os.O_RDWR, 0)
		return err
	})
	return device, err
}

// awaitDevice is like [openDevice], but returns the device's path.
func awaitDevice(description, pattern, value string) (string, error) {
	var path string
	err := pid1.Await(description, func() error {
		var err error
		path, err = findDevice(pattern, value)
		if err != nil {
			return err
		}
		_, err = os.Stat(path)
		return err
	})
	return path, err
}

// findDevice returns the path in /dev of the first device whose sysfs attribute matches pattern and holds value.
func findDevice(pattern, value string) (string, error) {
	attributes, _ := filepath.Glob(pattern)
	for _, attribute := range attributes {
		content, _ := os.ReadFile(attribute)
		if strings.TrimSpace(string(content)) == value {
			return "/dev/" + filepath.Base(filepath.Dir(attribute)), nil
		}
	}
	return "", os.ErrNotExist
}
