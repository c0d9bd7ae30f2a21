package checkpoint

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
)

// This file connects a file server to its [Recorder]. The server is confined to the shares, each in a mount of its own,
// so the server can neither reach the history nor link a file into it. The Recorder therefore runs in the runner, which
// is the host process that boots the guest.
//
// Each change takes three messages:
//
//  1. The server sends a request that describes the change.
//  2. The Recorder saves what the change would destroy, and replies.
//  3. The server makes the change, and sends "done", a message whose content is ignored. The Recorder then records the
//     result.
//
// A [Write] request only asks for a lease, which is the right to write to a file for a short time, so it has no third
// message. An [EndWrites] request gives the lease back, and has only the first message.

// A request is the header of a message from the server. The change's two paths follow, with a zero byte between them.
type request struct {
	Op                          Op
	ReplacesOpenFile, StaysOpen bool
	Time                        int64
}

// A reply allows a change, unless Errno is set.
type reply struct{ Errno, Generation int64 }

// A Connection has the two files that a file server passes to [NewClient].
type Connection struct {
	Socket, Head *os.File
	// Done is closed when every copy of Socket has been closed, and the Recorder has closed itself.
	Done <-chan struct{}
}

// Connect serves one client in the background. The caller must close the connection once the client has its files.
func (r *Recorder) Connect() (*Connection, error) {
	head, err := os.Open(r.store.file.Name())
	if err != nil {
		return nil, err
	}
	ourEnd, socket, err := fds.PacketPair()
	if err != nil {
		return nil, errors.Join(err, head.Close())
	}

	done := make(chan struct{})
	go func() {
		defer close(done)
		defer r.Close()
		defer ourEnd.Close()
		r.serve(ourEnd)
	}()
	return &Connection{Socket: socket, Head: head, Done: done}, nil
}

// Close closes this process's copies of the files.
func (c *Connection) Close() error { return errors.Join(c.Socket.Close(), c.Head.Close()) }

// serve answers requests until the socket is closed or a message is malformed.
func (r *Recorder) serve(socket *os.File) {
	// A thread that waits in the kernel answers sooner than a goroutine that waits for the poller.
	fd := int(socket.Fd())
	_ = unix.SetNonblock(fd, false)

	buffer := make([]byte, maxRequestSize)
	for {
		change, err := receiveChange(fd, buffer)
		if err != nil {
			return
		}
		err = r.Record(change, func(generation int64) {
			sendReply(fd, reply{Generation: generation})
			if change.Op != Write {
				// Wait for the "done" message. If the server has died, the next receive fails too.
				_, _, _ = fds.ReceivePacket(fd, buffer)
			}
		})
		if err != nil && change.Op != EndWrites {
			errno, ok := errors.AsType[unix.Errno](err)
			if !ok {
				errno = unix.EIO
			}
			sendReply(fd, reply{Errno: int64(errno)})
		}
		if change.File != nil {
			_ = change.File.Close()
		}
	}
}

const maxRequestSize = 3 * unix.PathMax

func receiveChange(socket int, buffer []byte) (Change, error) {
	message, file, err := fds.ReceivePacket(socket, buffer)
	if err != nil {
		return Change{}, err
	}
	var header request
	size, err := binary.Decode(message, binary.LittleEndian, &header)
	needsFile := header.Op >= SetAttributes // SetAttributes, Write and EndWrites act on Change.File.
	hasFile := file != nil
	isKnownOp := header.Op <= EndWrites
	if err != nil || !isKnownOp || hasFile != needsFile {
		return Change{}, errors.Join(io.ErrUnexpectedEOF, file.Close()) // It is safe to close a nil *os.File.
	}

	path, other, _ := strings.Cut(string(message[size:]), "\x00")
	return Change{
		Op:               header.Op,
		Path:             path,
		Other:            other,
		File:             file,
		ReplacesOpenFile: header.ReplacesOpenFile,
		StaysOpen:        header.StaysOpen,
		Time:             time.Unix(0, header.Time),
	}, nil
}

func sendReply(socket int, r reply) {
	encoded, _ := binary.Append(nil, binary.LittleEndian, r) // A reply has a fixed size.
	_ = fds.SendPacket(socket, encoded)                      // If the server has died, the next receive fails.
}

// A Client is the file server's end of the connection to a [Recorder]. It is not safe for concurrent use.
type Client struct {
	socket, headFile *os.File
	// generation and allowedAt are from the last change that the Recorder allowed.
	generation int64
	allowedAt  time.Time
}

// NewClient returns a Client that uses the files from [Recorder.Connect].
func NewClient(socket, headFile *os.File) *Client { return &Client{socket: socket, headFile: headFile} }

// Generation returns the store's generation, a counter that grows with each new checkpoint, and is the first field of
// the head file. A lease to write is valid only in the generation that it was given in.
func (c *Client) Generation() int64 {
	var encoded [8]byte
	_, _ = unix.Pread(int(c.headFile.Fd()), encoded[:], 0) // After an error the result is 0, which no lease has.
	return int64(binary.LittleEndian.Uint64(encoded[:]))
}

// Record asks the Recorder to record a change, and calls apply to make that change. If the change cannot be recorded,
// Record does not call apply, and returns the errno for the guest. fd is the descriptor for [Change.File], or -1.
func (c *Client) Record(change Change, fd int, apply func() error) error {
	if err := c.Send(change, fd); err != nil {
		return err
	}
	socket := int(c.socket.Fd())
	var answer reply
	message, _, err := fds.ReceivePacket(socket, make([]byte, binary.Size(answer)))
	if err != nil {
		return unix.EIO
	}
	if _, err := binary.Decode(message, binary.LittleEndian, &answer); err != nil {
		return unix.EIO
	}
	if answer.Errno != 0 {
		return unix.Errno(answer.Errno)
	}

	if change.Op != Write {
		// Send the "done" message after apply. That fails only if the runner is gone, and then this process ends soon too.
		defer func() { _ = fds.SendPacket(socket, []byte{0}) }()
	}
	c.generation = answer.Generation
	c.allowedAt = time.Now()
	return apply()
}

// Lease returns the generation and the end of the lease that came with the last change.
func (c *Client) Lease() (generation int64, end time.Time) {
	return c.generation, c.allowedAt.Add(WriteLease)
}

// Send sends a request and does not wait, which is all that [EndWrites] needs.
func (c *Client) Send(change Change, fd int) error {
	if max(len(change.Path), len(change.Other)) >= unix.PathMax {
		return unix.ENAMETOOLONG
	}
	header := request{
		Op:               change.Op,
		ReplacesOpenFile: change.ReplacesOpenFile,
		StaysOpen:        change.StaysOpen,
		Time:             change.Time.UnixNano(),
	}
	message, _ := binary.Append(nil, binary.LittleEndian, header) // A request has a fixed size.
	message = append(message, change.Path+"\x00"+change.Other...)

	var descriptors []int
	if fd >= 0 {
		descriptors = []int{fd}
	}
	if err := fds.SendPacket(int(c.socket.Fd()), message, descriptors...); err != nil {
		return unix.EIO
	}
	return nil
}
