package proto

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"syscall"
)

// Strings is a list of strings that is encoded as a list of byte slices. Arguments and paths need not be valid UTF-8,
// but JSON strings must be.
type Strings []string

// MarshalJSON implements [json.Marshaler].
func (s Strings) MarshalJSON() ([]byte, error) {
	raw := make([][]byte, len(s))
	for i := range s {
		raw[i] = []byte(s[i])
	}
	return json.Marshal(raw)
}

// UnmarshalJSON implements [json.Unmarshaler].
func (s *Strings) UnmarshalJSON(data []byte) error {
	var raw [][]byte
	err := json.Unmarshal(data, &raw)
	for _, element := range raw {
		*s = append(*s, string(element))
	}
	return err
}

// Stdio connects a running command to its caller. Any field may be nil.
//
// The public package runner exports this type as runner.Stdio, so its fields must stay compatible.
type Stdio struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Signals        <-chan syscall.Signal
	Resizes        <-chan WindowSize
	// Started is called with the command's process ID in the guest, before any output. It is not called if the command
	// fails to start.
	Started func(pid int)
}

// stdinWindow is how many frames of input may be sent but not yet consumed. Without this limit, a command that reads
// nothing would block the signals that are queued behind its input.
const stdinWindow = 8

// Attach connects stdio to a running command, returns the exit status, and closes c. The command's request must already
// have been sent on c. If ctx is cancelled first, the command is ended.
func (c *Conn) Attach(ctx context.Context, stdio Stdio) (int, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = c.Close() })

	unconsumed := make(chan struct{}, stdinWindow)
	go c.sendStdin(ctx, stdio.Stdin, unconsumed)
	go c.sendEvents(ctx, stdio)

	for {
		kind, payload, err := c.Receive()
		if err != nil {
			if ctx.Err() != nil {
				return 0, context.Cause(ctx)
			}
			return 0, ErrLost
		}

		switch kind {
		case KindData:
			err = writeUnlessNil(stdio.Stdout, payload)
		case KindStderr:
			err = writeUnlessNil(stdio.Stderr, payload)
		case KindStarted:
			if stdio.Started != nil && len(payload) == 4 {
				stdio.Started(int(binary.BigEndian.Uint32(payload)))
				stdio.Started = nil // A hostile guest may repeat the frame.
			}
		case KindAck:
			// Make room for one more frame of input. A hostile guest may acknowledge more frames than were sent, so this select
			// must not block.
			select {
			case <-unconsumed:
			default:
			}
		default:
			// Any other frame is the final reply, which has the exit status.
			if ctx.Err() != nil {
				// The reply has raced with a cancellation, which may be what ended the command.
				return 0, context.Cause(ctx)
			}
			return parseExitStatus(payload)
		}
		if err != nil {
			return 0, err
		}
	}
}

// parseExitStatus decodes the reply that ends a command.
func parseExitStatus(payload []byte) (int, error) {
	var reply Reply
	if err := json.Unmarshal(payload, &reply); err != nil {
		return 0, fmt.Errorf("reading the exit status: %w", err)
	}
	return reply.Status & 0xff, reply.err() // A real exit status fits in a byte, but a guest may send any number.
}

func writeUnlessNil(w io.Writer, p []byte) error {
	if w == nil {
		return nil
	}
	_, err := w.Write(p)
	return err
}

// sendStdin sends all of stdin, which may be nil, and then a KindEOF frame. Before each frame of data, it puts a token
// into unconsumed, and so blocks if [stdinWindow] frames are still unacknowledged. It ignores failures to send, because
// [Conn.Attach] sees the same failure and reports it.
func (c *Conn) sendStdin(ctx context.Context, stdin io.Reader, unconsumed chan<- struct{}) {
	if stdin == nil {
		_ = c.Send(KindEOF, nil)
		return
	}

	buf := make([]byte, maxPayload)
	for {
		n, err := stdin.Read(buf)
		if n > 0 {
			select {
			case unconsumed <- struct{}{}:
				_ = c.Send(KindData, buf[:n])
			case <-ctx.Done():
				return
			}
		}
		if err != nil {
			_ = c.Send(KindEOF, nil)
			return
		}
	}
}

// sendEvents sends signals and window sizes until ctx is cancelled. It ignores failures to send, because [Conn.Attach]
// sees the same failure and reports it.
func (c *Conn) sendEvents(ctx context.Context, stdio Stdio) {
	for {
		select {
		case signal := <-stdio.Signals:
			_ = c.Send(KindSignal, []byte{byte(signal)})
		case size := <-stdio.Resizes:
			_ = c.Send(KindResize, encodeWindowSize(size))
		case <-ctx.Done():
			return
		}
	}
}

func encodeWindowSize(size WindowSize) []byte {
	return binary.BigEndian.AppendUint32(nil, uint32(size.Rows)<<16|uint32(size.Columns))
}

func decodeWindowSize(payload []byte) WindowSize {
	return WindowSize{
		Rows:    binary.BigEndian.Uint16(payload),
		Columns: binary.BigEndian.Uint16(payload[2:]),
	}
}

// Serve is the other side of [Conn.Attach]. It calls run with the caller's streams, and with a context that is
// cancelled if the caller goes away. Then it sends the result of run and closes c.
func (c *Conn) Serve(ctx context.Context, run func(context.Context, Stdio) (int, error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = c.Close() })

	const maxPendingEvents = 16
	stdinFrames := make(chan []byte, stdinWindow+1) // The extra place is for the KindEOF frame.
	signals := make(chan syscall.Signal, maxPendingEvents)
	resizes := make(chan WindowSize, maxPendingEvents)
	go func() {
		defer cancel()
		c.receiveInput(ctx, stdinFrames, signals, resizes)
	}()

	status, err := run(ctx, Stdio{
		Stdin:   &stdinReader{conn: c, frames: stdinFrames, done: ctx.Done()},
		Stdout:  c.Writer(KindData),
		Stderr:  c.Writer(KindStderr),
		Signals: signals,
		Resizes: resizes,
		Started: func(pid int) { _ = c.Send(KindStarted, binary.BigEndian.AppendUint32(nil, uint32(pid))) },
	})
	reply := ReplyTo(err)
	reply.Status = status
	return c.SendMessage(reply)
}

// receiveInput sorts the caller's frames into the channels, until the connection ends.
func (c *Conn) receiveInput(
	ctx context.Context, stdinFrames chan<- []byte, signals chan<- syscall.Signal, resizes chan<- WindowSize,
) {
	for {
		kind, payload, err := c.Receive()
		if err != nil {
			return
		}
		switch {
		case kind == KindData || kind == KindEOF:
			deliver(ctx, stdinFrames, bytes.Clone(payload)) // KindEOF has an empty payload, which ends a stdinReader.
		case kind == KindSignal && len(payload) == 1:
			deliver(ctx, signals, syscall.Signal(payload[0]))
		case kind == KindResize && len(payload) == 4:
			deliver(ctx, resizes, decodeWindowSize(payload))
		}
	}
}

// deliver sends a value on a channel, unless ctx is cancelled first.
func deliver[T []byte | syscall.Signal | WindowSize](ctx context.Context, ch chan<- T, value T) {
	select {
	case ch <- value:
	case <-ctx.Done():
	}
}

// A stdinReader is a command's standard input. It acknowledges each frame when it starts to read that frame. An empty
// frame ends the input.
type stdinReader struct {
	conn   *Conn
	frames <-chan []byte
	done   <-chan struct{}
	// unread is the rest of the current frame.
	unread []byte
	ended  bool
}

func (r *stdinReader) Read(p []byte) (int, error) {
	if len(r.unread) == 0 && !r.ended {
		select {
		case r.unread = <-r.frames:
			_ = r.conn.Send(KindAck, nil) // If sending fails, so does receiveInput.
		case <-r.done:
		}
		r.ended = len(r.unread) == 0 // Either the frame was empty, or r.done was closed.
	}
	if r.ended {
		return 0, io.EOF
	}

	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}
