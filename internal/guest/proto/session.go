package proto

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"time"

	"github.com/hashicorp/yamux"
)

// A Session multiplexes many streams over a guest's single control channel.
type Session struct{ mux *yamux.Session }

// Greeting is the first thing that a supervisor writes on the control channel, once it is listening. The host waits for
// the greeting, because bytes sent to a serial port that nobody has opened yet would be lost.
const Greeting = "vivarium-guest\n"

// HostSession starts the host's end of a session, which is the end that makes requests.
func HostSession(channel io.ReadWriteCloser) (*Session, error) {
	mux, err := yamux.Client(&pingRejecter{ReadWriteCloser: channel}, muxConfig())
	return &Session{mux: mux}, err
}

// GuestSession starts the guest's end of a session, which is the end that serves requests.
func GuestSession(channel io.ReadWriteCloser) (*Session, error) {
	mux, err := yamux.Server(channel, muxConfig())
	return &Session{mux: mux}, err
}

func muxConfig() *yamux.Config {
	config := yamux.DefaultConfig()
	config.LogOutput = io.Discard

	// A guest may be paused or starved for any length of time, so nothing here times out. The runner's heartbeat
	// decides when a guest is dead.
	config.EnableKeepAlive = false
	config.StreamOpenTimeout = 0
	config.ConnectionWriteTimeout = 365 * 24 * time.Hour

	// The backlog bounds the streams that one side has opened and the other has not yet accepted. It applies in both
	// directions, and is small because each such stream from a guest can make the host buffer 256 KiB.
	config.AcceptBacklog = 32
	return config
}

// Open opens a stream to the guest, for one request.
func (s *Session) Open() (*Conn, error) {
	stream, err := s.mux.OpenStream()
	if err != nil {
		return nil, err
	}
	return NewConn(fullCloseStream{stream}), nil
}

// Accept waits for the next stream that the host opens.
func (s *Session) Accept() (*Conn, error) {
	stream, err := s.mux.AcceptStream()
	if err != nil {
		return nil, err
	}
	return NewTrustedConn(fullCloseStream{stream}), nil
}

// Dial opens a stream to the host that carries plain bytes rather than frames. Closing that stream ends only the
// direction from the guest to the host.
func (s *Session) Dial() (net.Conn, error) { return s.mux.Open() }

// Listener returns a listener for the streams that the guest dials. Closing the listener closes the session.
func (s *Session) Listener() net.Listener { return s.mux }

// Done returns a channel that is closed when the session has ended.
func (s *Session) Done() <-chan struct{} { return s.mux.CloseChan() }

// Close ends the session and all its streams.
func (s *Session) Close() error { return s.mux.Close() }

// A fullCloseStream is a yamux stream whose Close ends both directions. The Close of yamux itself only ends writing.
type fullCloseStream struct{ *yamux.Stream }

func (s fullCloseStream) Close() error {
	// Closing a stream writes to the control channel, and would block if the guest has hung.
	go s.Stream.Close()
	return s.SetDeadline(time.Unix(1, 0)) // A deadline in the past makes every read and write fail.
}

// A yamux header has a version, a type, flags, a stream ID and a length; see spec.md in yamux.
const (
	yamuxHeaderSize   = 12
	yamuxTypeOffset   = 1
	yamuxLengthOffset = 8

	yamuxTypeData = 0
	yamuxTypePing = 2
)

// A pingRejecter is a control channel whose Read fails when the guest sends a yamux ping. yamux answers each ping in a
// goroutine of its own, so a guest that sent pings and read nothing could fill the host's memory. Keep-alive is off, so
// no honest guest sends a ping.
type pingRejecter struct {
	io.ReadWriteCloser
	// header holds as much of the next yamux header as has arrived.
	header []byte
	// bodyLeft is how many bytes of the current data frame are still to come.
	bodyLeft uint32
}

// Read passes the bytes on unchanged, and scans them for yamux headers. A read may end anywhere in a frame.
func (c *pingRejecter) Read(p []byte) (int, error) {
	n, err := c.ReadWriteCloser.Read(p)
	rest := p[:n]
	for len(rest) > 0 {
		// Skip what is left of the current frame's body, and then collect the next header.
		bodyBytes := min(c.bodyLeft, uint32(len(rest)))
		c.bodyLeft -= bodyBytes
		rest = rest[bodyBytes:]

		headerBytes := min(yamuxHeaderSize-len(c.header), len(rest))
		c.header = append(c.header, rest[:headerBytes]...)
		rest = rest[headerBytes:]
		if len(c.header) < yamuxHeaderSize {
			break // The rest of the header comes with a later read.
		}

		switch c.header[yamuxTypeOffset] {
		case yamuxTypePing:
			return 0, errors.New("the guest sent a ping")
		case yamuxTypeData:
			c.bodyLeft = binary.BigEndian.Uint32(c.header[yamuxLengthOffset:])
		}
		c.header = c.header[:0]
	}
	return n, err
}
