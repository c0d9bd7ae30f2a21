//go:build linux

package fileserver

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// serveFUSE answers the requests of a FUSE mount until the mount is gone. Each read from device returns one request.
func serveFUSE(device *os.File, handle func(request, reply []byte) int) error {
	const readers = 4
	runtime.GOMAXPROCS(readers + 1) // Each reader blocks in the kernel, so allow one more thread for everything else.
	// The readers use the bare descriptor, which the garbage collector must not close.
	defer runtime.KeepAlive(device)

	fd := fdOf(device)
	done := make(chan error, readers)
	for range readers {
		go func() { done <- answerFUSERequests(fd, handle) }()
	}
	return <-done
}

// answerFUSERequests answers one request after another from /dev/fuse. It returns nil when the mount is gone.
func answerFUSERequests(fd int, handle func(request, reply []byte) int) error {
	request := make([]byte, maxMessage)
	reply := make([]byte, maxMessage)
	for {
		requestSize, err := unix.Read(fd, request)
		switch {
		case err == unix.EINTR || err == unix.ENOENT: // ENOENT means that the request was interrupted.
			continue
		case err == unix.ENODEV || err == unix.ECONNABORTED || err == unix.ECONNRESET || requestSize == 0:
			return nil
		case err != nil:
			return err
		}

		replySize := handle(request[:requestSize], reply)
		if replySize > 0 {
			_, _ = unix.Write(fd, reply[:replySize]) // The write fails if the kernel has abandoned the request.
		}
	}
}
