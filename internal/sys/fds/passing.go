package fds

import (
	"errors"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Send writes a message to a Unix socket, together with copies of the descriptors of files. The message must be short
// enough for an idle socket to accept it in one write.
func Send(socket *os.File, message []byte, files ...*os.File) error {
	var rights []byte
	for _, file := range files {
		rights = append(rights, unix.UnixRights(int(file.Fd()))...)
	}

	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var sendErr error
	controlErr := raw.Control(func(fd uintptr) {
		sendErr = unix.Sendmsg(int(fd), message, rights, nil, unix.MSG_NOSIGNAL)
	})
	return errors.Join(controlErr, sendErr)
}

// SendFile sends a copy of a file's descriptor to the process that calls [ReceiveFile] at the other end of socket. The
// message is one dummy byte, because a stream socket cannot carry a descriptor without data.
func SendFile(socket, file *os.File) error { return Send(socket, []byte{0}, file) }

// ReceiveFile waits for the file that the peer sends with [SendFile]. It returns [io.EOF] if the peer closes the socket
// first.
func ReceiveFile(socket *os.File) (*os.File, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}

	var received []int
	var receiveErr error
	readErr := raw.Read(func(fd uintptr) bool {
		received, receiveErr = receiveDescriptors(int(fd))
		return receiveErr != unix.EAGAIN // On false, Read waits until the socket is readable and calls again.
	})
	if err := errors.Join(readErr, receiveErr); err != nil {
		return nil, err
	}
	if len(received) == 0 {
		return nil, io.EOF
	}
	return os.NewFile(uintptr(received[0]), "received"), nil
}

// receiveDescriptors reads one byte from a socket, and returns the descriptors that came with that byte.
// The descriptors are marked close-on-exec.
func receiveDescriptors(socket int) ([]int, error) {
	const descriptorSize = 4

	// No child may be forked before the descriptors are marked, or the child would inherit them.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()

	data := make([]byte, 1)
	control := make([]byte, unix.CmsgSpace(descriptorSize))
	_, controlSize, _, _, err := unix.Recvmsg(socket, data, control, 0)
	for err == unix.EINTR {
		_, controlSize, _, _, err = unix.Recvmsg(socket, data, control, 0)
	}
	if err != nil {
		return nil, err
	}

	received := parseDescriptors(control[:controlSize])
	for _, fd := range received {
		unix.CloseOnExec(fd)
	}
	return received, nil
}

// parseDescriptors returns the descriptors in the control data of a received message.
func parseDescriptors(control []byte) []int {
	// The kernel wrote the control messages, so they are well formed.
	messages, _ := unix.ParseSocketControlMessage(control)
	if len(messages) == 0 {
		return nil
	}
	received, _ := unix.ParseUnixRights(&messages[0])
	return received
}
