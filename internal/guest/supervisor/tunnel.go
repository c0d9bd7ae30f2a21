package supervisor

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// This file gives a network interface to a guest whose backend provides none. The interface is a tap device, and its
// Ethernet frames travel over the control channel, each with its length before it.

const (
	frameLengthSize = 4
	maxFrameSize    = 1 << 16
)

// createTap creates the tap device, and keeps its file in s.tap.
func (s *supervisor) createTap() (netlink.Link, error) {
	const name = "eth0"
	fd, err := openTunDevice()
	if err != nil {
		return nil, err
	}
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	err = errors.Join(
		unix.IoctlIfreq(fd, unix.TUNSETIFF, request),
		unix.SetNonblock(fd, true),
	)
	if err != nil {
		return nil, err
	}
	s.tap = os.NewFile(uintptr(fd), name)

	iface, err := netlink.LinkByName(name)
	if err != nil {
		return nil, err
	}
	// gVisor gives the device no hardware address, so set a fixed one.
	return iface, netlink.LinkSetHardwareAddr(iface, net.HardwareAddr{0x52, 0x54, 0, 0x12, 0x34, 0x56})
}

// openTunDevice returns a descriptor of /dev/net/tun. The host may leave that path out of a container, to keep the
// container's other processes from opening the device. In that case, the supervisor has inherited an open descriptor.
func openTunDevice() (int, error) {
	const inheritedFD = 3
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if pid1.InContainer && errors.Is(err, os.ErrNotExist) {
		return inheritedFD, nil
	}
	return fd, err
}

// relayFrames copies frames both ways between the tap device and conn, until conn fails.
func (s *supervisor) relayFrames(conn *proto.Conn) error {
	if err := reply(conn, nil); err != nil {
		return err
	}
	stream := conn.Stream()
	go func() {
		defer stream.Close()
		sendFrames(stream, s.tap)
	}()
	return receiveFrames(s.tap, stream)
}

// sendFrames copies frames from tap to stream until a read or a write fails.
func sendFrames(stream io.Writer, tap io.Reader) {
	buf := make([]byte, frameLengthSize+maxFrameSize)
	for {
		size, err := tap.Read(buf[frameLengthSize:])
		if err != nil {
			return
		}
		binary.BigEndian.PutUint32(buf, uint32(size))
		if _, err := stream.Write(buf[:frameLengthSize+size]); err != nil {
			return
		}
	}
}

// receiveFrames copies frames from stream to tap until stream fails. It drops a frame that tap refuses, as a real
// network might.
func receiveFrames(tap io.Writer, stream io.Reader) error {
	in := bufio.NewReaderSize(stream, 2*maxFrameSize)
	buf := make([]byte, maxFrameSize)
	for {
		if _, err := io.ReadFull(in, buf[:frameLengthSize]); err != nil {
			return err
		}
		frame := buf[:min(binary.BigEndian.Uint32(buf), maxFrameSize)]
		if _, err := io.ReadFull(in, frame); err != nil {
			return err
		}
		_, _ = tap.Write(frame)
	}
}
