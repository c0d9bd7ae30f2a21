package proto

import (
	"errors"
	"io"
)

// A Socket is a connection whose two directions can be closed separately.
type Socket interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Splice copies a socket's bytes to and from c, until both directions have ended or either side fails. It closes both c
// and the socket.
func (c *Conn) Splice(socket Socket) {
	defer c.Close()
	defer socket.Close()

	sent := make(chan error, 1)
	go func() {
		_, err := io.Copy(c.Writer(KindData), socket)
		sent <- errors.Join(err, c.Send(KindEOF, nil))
	}()

	received := make(chan error, 2)
	go func() {
		received <- c.copyTo(socket)
		// The peer has no more data to send, but may still be reading. If it closes the stream, it has stopped reading too,
		// and Splice must not wait for the socket to end. So watch for that close, which makes Receive return.
		_, _, _ = c.Receive()
		received <- io.EOF
	}()

	// Wait for one nil from each direction. Return early at an error, or at the io.EOF for the peer's close.
	for range 2 {
		var err error
		select {
		case err = <-sent:
		case err = <-received:
		}
		if err != nil {
			return
		}
	}
}

// copyTo writes the peer's data to a socket, and closes the socket for writing when the data ends.
func (c *Conn) copyTo(socket Socket) error {
	for {
		kind, payload, err := c.Receive()
		if err != nil {
			return err
		}
		if kind != KindData {
			return socket.CloseWrite()
		}
		if _, err := socket.Write(payload); err != nil {
			return err
		}
	}
}

// Relay copies frames both ways between c and other, until either connection ends. It closes both connections.
func (c *Conn) Relay(other *Conn) {
	relay := func(dst, src *Conn) {
		defer c.Close()
		defer other.Close()
		copyFrames(dst, src)
	}
	go relay(other, c)
	relay(c, other)
}

// copyFrames copies frames from src to dst until either connection fails.
func copyFrames(dst, src *Conn) {
	for {
		kind, payload, err := src.Receive()
		if err != nil {
			return
		}
		if err := dst.Send(kind, payload); err != nil {
			return
		}
	}
}
