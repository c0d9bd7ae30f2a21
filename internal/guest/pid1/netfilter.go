package pid1

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"
)

// SendToNetfilter gives the kernel a batch of nftables messages, which must ask for no acknowledgement. The kernel
// applies all of the batch, or none of it.
func SendToNetfilter(batch []byte) error {
	socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err != nil {
		return err
	}
	defer unix.Close(socket)

	// The batch must be sent in one piece, so the socket's buffer must be large enough for it. An error is ignored here,
	// because the write fails if the buffer is too small.
	_ = unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, len(batch))
	if _, err := unix.Write(socket, batch); err != nil {
		return err
	}

	// The kernel has processed the batch during the write, and has queued a message for each error. Read the header and
	// the four-byte errno of the first message. An empty queue means success.
	var answer [unix.SizeofNlMsghdr + 4]byte
	_, _, err = unix.Recvfrom(socket, answer[:], unix.MSG_DONTWAIT)
	if errors.Is(err, unix.EAGAIN) {
		return nil
	}
	if err != nil {
		return err
	}
	negatedErrno := int32(binary.NativeEndian.Uint32(answer[unix.SizeofNlMsghdr:]))
	return unix.Errno(-negatedErrno)
}
