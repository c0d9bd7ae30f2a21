package host

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Files are open ones that are closed together.
type Files []*os.File

// Keep adds the result of an open, and passes it on.
func (f *Files) Keep(file *os.File, err error) (*os.File, error) {
	if err == nil {
		*f = append(*f, file)
	}
	return file, err
}

// Close closes them all. One may be nil.
func (f *Files) Close() {
	for _, file := range *f {
		_ = file.Close()
	}
	*f = nil
}

// Send writes a message so short that an idle Unix socket takes it whole, with copies of some files.
func Send(socket *os.File, message []byte, files ...*os.File) error {
	var rights []byte
	for _, file := range files {
		rights = append(rights, unix.UnixRights(int(file.Fd()))...)
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	failure := raw.Control(func(fd uintptr) { err = unix.Sendmsg(int(fd), message, rights, nil, unix.MSG_NOSIGNAL) })
	return errors.Join(failure, err)
}

// SendFile sends one to a process that calls [ReceiveFile].
func SendFile(socket, file *os.File) error { return Send(socket, []byte{0}, file) }

// ReceiveFile returns [io.EOF] if the sender hangs up first.
func ReceiveFile(socket *os.File) (*os.File, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	var size int
	control := make([]byte, unix.CmsgSpace(4))
	failure := raw.Read(func(fd uintptr) bool {
		for err = unix.EINTR; err == unix.EINTR; {
			_, size, _, _, err = unix.Recvmsg(int(fd), make([]byte, 1), control, 0)
		}
		return err != unix.EAGAIN
	})
	if err = errors.Join(failure, err); err != nil {
		return nil, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:size]) // the kernel wrote them
	for i := range messages {
		if fds, _ := unix.ParseUnixRights(&messages[i]); len(fds) > 0 {
			return os.NewFile(uintptr(fds[0]), "received"), nil
		}
	}
	return nil, io.EOF
}
