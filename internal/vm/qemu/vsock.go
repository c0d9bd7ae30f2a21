package qemu

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"time"
	"unsafe"

	"github.com/mdlayher/vsock"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// claimContextID opens a vhost-vsock device, and gives it a random context ID that no other guest has. The ID stays
// reserved for as long as the device is open, so a connection to the ID cannot reach somebody else's guest.
func claimContextID() (*os.File, uint32, error) {
	const setGuestCID = 0x4008af60 // VHOST_VSOCK_SET_GUEST_CID
	device, err := os.OpenFile("/dev/vhost-vsock", os.O_RDWR, 0)
	if err != nil {
		return nil, 0, hint.Wrap(fmt.Errorf(`channel "vsock": %w`, err),
			"run `sudo modprobe vhost_vsock` and join the group that owns the device, or use channel \"serial\"")
	}
	const firstGuestID = unix.VMADDR_CID_HOST + 1
	for {
		id := firstGuestID + rand.Uint64N(1<<31)
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), setGuestCID, uintptr(unsafe.Pointer(&id)))
		switch errno {
		case 0:
			return device, uint32(id), nil
		case unix.EADDRINUSE:
			continue
		default:
			_ = device.Close()
			return nil, 0, fmt.Errorf("claiming a vsock address: %w", errno)
		}
	}
}

// DialVsock connects to a guest's supervisor over vsock. It retries until the supervisor listens or ctx is cancelled.
func DialVsock(ctx context.Context, contextID uint32) (io.ReadWriteCloser, error) {
	for {
		conn, err := vsock.Dial(contextID, proto.VsockPort, nil)
		if err == nil {
			return conn, nil
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("%w (%w)", context.Cause(ctx), err)
		case <-time.After(20 * time.Millisecond):
		}
	}
}
