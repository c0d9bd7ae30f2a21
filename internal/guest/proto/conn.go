// Package proto owns the protocol between the host and a guest's supervisor. A vivarium command speaks the same
// protocol to a keeper, the host process that runs a sandbox. Each request has a stream of its own. A stream carries
// frames, each of which has a kind, a length and a payload.
//
// A guest is hostile, so this package trusts no length and buffers nothing without a bound.
package proto

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"sync"
)

// Version is the protocol's version. It changes whenever a host and a supervisor could misread each other.
const Version = 8

// A Kind says what a frame holds.
type Kind byte

// The kinds of frame.
const (
	KindMessage Kind = iota + 1 // a request or a reply, as JSON
	KindData                    // standard input or output, or the bytes of a connection
	KindStderr                  // standard error
	KindEOF                     // no more data follows in this direction
	KindAck                     // one frame of standard input was consumed
	KindSignal                  // a signal for the command, as one byte
	KindResize                  // the terminal's rows and columns, as two bytes each
	KindStarted                 // the command's process ID, as four bytes
)

const (
	// headerSize is one byte for the frame's kind, and four for its length.
	headerSize = 5
	// maxPayload bounds every frame from a guest, and every frame of data.
	maxPayload = 64 << 10
	// maxTrustedPayload bounds frames from the trusted side, which may hold long argument lists and whole files.
	maxTrustedPayload = 16 << 20
)

// A Conn sends and receives frames on a stream. Any goroutine may send, but only one goroutine at a time may receive.
//
// The public package runner exports this type as runner.Conn, so its exported methods must stay compatible.
type Conn struct {
	stream io.ReadWriteCloser
	// limit is the size of the largest payload that Receive accepts.
	limit   uint32
	readBuf []byte

	writeMu  sync.Mutex
	writeBuf []byte
}

// NewConn returns a Conn to a peer that is not trusted, and may send only small frames.
func NewConn(stream io.ReadWriteCloser) *Conn { return &Conn{stream: stream, limit: maxPayload} }

// NewTrustedConn returns a Conn to a trusted peer, which may send large frames.
func NewTrustedConn(stream io.ReadWriteCloser) *Conn {
	return &Conn{stream: stream, limit: maxTrustedPayload}
}

// Close abandons the request, which makes the peer stop working on it.
func (c *Conn) Close() error { return c.stream.Close() }

// Stream returns the underlying stream, for a request that continues without frames.
func (c *Conn) Stream() io.ReadWriteCloser { return c.stream }

// Send writes one frame.
func (c *Conn) Send(kind Kind, payload []byte) error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	c.writeBuf = append(c.writeBuf[:0], byte(kind))
	c.writeBuf = binary.BigEndian.AppendUint32(c.writeBuf, uint32(len(payload)))
	c.writeBuf = append(c.writeBuf, payload...)
	_, err := c.stream.Write(c.writeBuf)
	return err
}

// Receive reads one frame. The payload is valid only until the next call of Receive.
func (c *Conn) Receive() (Kind, []byte, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(c.stream, header[:]); err != nil {
		return 0, nil, err
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > c.limit {
		return 0, nil, fmt.Errorf("frame of %d bytes is over the limit of %d", size, c.limit)
	}

	if uint32(cap(c.readBuf)) < size {
		c.readBuf = make([]byte, size)
	}
	payload := c.readBuf[:size]
	_, err := io.ReadFull(c.stream, payload)
	return Kind(header[0]), payload, err
}

// A Message is a value that is sent as JSON. The method does nothing, and only marks the types that may be sent.
type Message interface{ Message() }

// SendMessage writes m as one frame.
func (c *Conn) SendMessage(m Message) error {
	payload, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return c.Send(KindMessage, payload)
}

// ReceiveMessage reads one frame into the value that m points to.
func (c *Conn) ReceiveMessage(m Message) error {
	kind, payload, err := c.Receive()
	if err != nil {
		return err
	}
	if kind != KindMessage {
		return fmt.Errorf("frame of kind %d in place of a message", kind)
	}
	return json.Unmarshal(payload, m)
}

// Call sends a request and returns its reply. If the reply reports a failure, Call also returns a [RemoteError].
func (c *Conn) Call(request Request) (Reply, error) {
	if err := c.SendMessage(request); err != nil {
		return Reply{}, err
	}
	var reply Reply
	if err := c.ReceiveMessage(&reply); err != nil {
		return reply, err
	}
	return reply, reply.err()
}

// Writer returns a writer that sends its input as frames of one kind.
func (c *Conn) Writer(kind Kind) io.Writer { return frameWriter{conn: c, kind: kind} }

type frameWriter struct {
	conn *Conn
	kind Kind
}

func (w frameWriter) Write(p []byte) (int, error) {
	written := 0
	for written < len(p) {
		chunk := p[written:min(len(p), written+maxPayload)]
		if err := w.conn.Send(w.kind, chunk); err != nil {
			return written, err
		}
		written += len(chunk)
	}
	return written, nil
}

// AwaitData waits until the peer has sent a byte. Use the returned connection in place of conn: its reads start with
// that byte.
func AwaitData(conn io.ReadWriteCloser) (io.ReadWriteCloser, error) {
	first := make([]byte, 1)
	if _, err := io.ReadFull(conn, first); err != nil {
		return nil, err
	}
	return struct {
		io.Reader
		io.WriteCloser
	}{io.MultiReader(bytes.NewReader(first), conn), conn}, nil
}
