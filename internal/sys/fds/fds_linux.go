//go:build linux && !portable

package fds

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// descriptorDir is the directory that lists this process's descriptors.
const descriptorDir = "/proc/self/fd"

// PathOf returns a path through which this process can reach an open file.
func PathOf(file *os.File) string { return fmt.Sprintf("%s/%d", descriptorDir, file.Fd()) }

// PeerPID returns the ID of the process at the other end of a Unix socket. It returns 0 if that process is not visible
// in this process's PID namespace.
func PeerPID(socket uintptr) (int, error) {
	peer, err := unix.GetsockoptUcred(int(socket), unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, err
	}
	return int(peer.Pid), nil
}

// MemoryFile creates a file in memory. The file has no path, so it cannot be left behind. name is only a label.
func MemoryFile(name string) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("making %s in memory: %w", name, err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

// GuestMemory creates the file that backs a guest's memory. The file's size is sealed, because changing the size would
// crash the processes that map the file.
func GuestMemory(size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate("guest-memory", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("making the guest's memory: %w", err)
	}

	file := os.NewFile(uintptr(fd), "guest-memory")
	if err := sealAtSize(file, size); err != nil {
		return nil, errors.Join(fmt.Errorf("making the guest's memory: %w", err), file.Close())
	}
	return file, nil
}

// sealAtSize sets the size of a memory file, and forbids any later change of its size or of its seals.
func sealAtSize(file *os.File, size int64) error {
	if err := file.Truncate(size); err != nil {
		return err
	}
	_, err := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	return err
}

// SocketPair returns the two ends of an unnamed, non-blocking Unix stream socket.
func SocketPair() (a, b *os.File, err error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("making a socket pair: %w", err)
	}
	return os.NewFile(uintptr(ends[0]), "socket"), os.NewFile(uintptr(ends[1]), "socket"), nil
}

// PacketPair returns the two ends of a socket that keeps the boundaries between messages. The first end is in
// non-blocking mode. The second is in blocking mode, as [SendPacket] and [ReceivePacket] need.
func PacketPair() (nonBlocking, blocking *os.File, err error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("making a socket pair: %w", err)
	}
	_ = unix.SetNonblock(ends[0], true) // This cannot fail for a new socket.
	return os.NewFile(uintptr(ends[0]), "socket"), os.NewFile(uintptr(ends[1]), "socket"), nil
}

// SendPacket sends one message, and copies of some descriptors, over a blocking socket from [PacketPair].
func SendPacket(socket int, message []byte, descriptors ...int) error {
	var rights []byte
	if len(descriptors) > 0 {
		rights = unix.UnixRights(descriptors...)
	}
	for {
		if err := unix.Sendmsg(socket, message, rights, nil, unix.MSG_NOSIGNAL); err != unix.EINTR {
			return err
		}
	}
}

// ReceivePacket waits for one message from [SendPacket], and reads it into buffer. file is the first descriptor that
// came with the message, or nil. The error is [io.EOF] if the peer has closed the socket.
func ReceivePacket(socket int, buffer []byte) (message []byte, file *os.File, err error) {
	const descriptorSize = 4
	control := make([]byte, unix.CmsgLen(descriptorSize)) // The kernel closes any descriptor that does not fit.
	size, controlSize, _, _, err := unix.Recvmsg(socket, buffer, control, unix.MSG_CMSG_CLOEXEC)
	for err == unix.EINTR {
		size, controlSize, _, _, err = unix.Recvmsg(socket, buffer, control, unix.MSG_CMSG_CLOEXEC)
	}
	if err != nil {
		return nil, nil, err
	}

	if received := parseDescriptors(control[:controlSize]); len(received) > 0 {
		file = os.NewFile(uintptr(received[0]), "received")
	}
	if size == 0 && file == nil {
		return nil, nil, io.EOF
	}
	return buffer[:size], file, nil
}
