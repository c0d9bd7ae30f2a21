package proto

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
)

// A hypervisor without virtiofs carries the guest's file requests over a vsock connection instead.
const (
	// FilesFlag, on the kernel's command line, tells the supervisor to send file requests over vsock.
	FilesFlag = "vivarium.files=vsock"
	// FilesPort is the vsock port on which the guest waits for the file server's connection. Each side first sends the
	// [Greeting].
	FilesPort = 1025
	// MaxFUSERead is the most that the guest reads in one file request over vsock.
	MaxFUSERead = 64 << 10
)

// RelayFUSE copies FUSE messages both ways until either side ends. Each read from device must return one whole message,
// and each write to device is one whole message, as with /dev/fuse. The stream has no such boundaries.
// The caller must close both sides afterwards.
func RelayFUSE(device, stream io.ReadWriter) error {
	done := make(chan error, 2)
	go func() { done <- copyToStream(stream, device) }()
	go func() { done <- copyToDevice(device, stream) }()
	return <-done
}

func copyToStream(stream io.Writer, device io.Reader) error {
	// /dev/fuse refuses a read into a buffer that is too small for the largest possible write request.
	message := make([]byte, 2<<20)
	for {
		size, err := device.Read(message)
		if err != nil {
			return err
		}
		if _, err := stream.Write(message[:size]); err != nil {
			return err
		}
	}
}

// copyToDevice splits the stream into messages. Each FUSE message starts with its own length.
func copyToDevice(device io.Writer, stream io.Reader) error {
	const (
		minSize = 16 // the header of a reply, which is shorter than that of a request
		maxSize = 2 * MaxFUSERead
	)
	in := bufio.NewReaderSize(stream, maxSize)
	for {
		header, err := in.Peek(minSize)
		if err != nil {
			return err
		}
		size := binary.NativeEndian.Uint32(header)
		if size < minSize || size > maxSize {
			return fmt.Errorf("a FUSE message claims to have %d bytes", size)
		}
		message, err := in.Peek(int(size))
		if err != nil {
			return err
		}
		// A failed write is normal, and must not end the relay: /dev/fuse refuses the reply to any interrupted request.
		_, _ = device.Write(message)
		_, _ = in.Discard(len(message))
	}
}
