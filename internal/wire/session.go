package wire

import (
	"io"
	"time"

	"github.com/hashicorp/yamux"
)

// A Session carries many streams over a guest's one control channel.
type Session struct{ mux *yamux.Session }

// Greeting is what a supervisor writes first, once it listens. Bytes sent to a
// serial port that nobody has opened yet would be lost.
const Greeting = "vivarium-guest\n"

// HostSession starts the host's end, which opens streams and accepts none.
func HostSession(channel io.ReadWriteCloser) (*Session, error) {
	mux, err := yamux.Client(channel, muxConfig())
	return &Session{mux}, err
}

// GuestSession starts the guest's end.
func GuestSession(channel io.ReadWriteCloser) (*Session, error) {
	mux, err := yamux.Server(channel, muxConfig())
	return &Session{mux}, err
}

func muxConfig() *yamux.Config {
	config := yamux.DefaultConfig()
	config.LogOutput = io.Discard
	// A guest may be paused or starved for any time. The runner's heartbeat
	// decides when it is dead.
	config.EnableKeepAlive = false
	config.StreamOpenTimeout = 0
	config.ConnectionWriteTimeout = 365 * 24 * time.Hour
	// This bounds the streams that a guest can open unasked, each with a window
	// of 256 KiB, and also those that the host has opened and the guest not seen.
	config.AcceptBacklog = 32
	return config
}

// Open starts a stream to the guest.
func (s *Session) Open() (*Conn, error) {
	opened, err := s.mux.OpenStream()
	if err != nil {
		return nil, err
	}
	return NewConn(stream{opened}), nil
}

// Accept waits for a stream from the host.
func (s *Session) Accept() (*Conn, error) {
	accepted, err := s.mux.AcceptStream()
	if err != nil {
		return nil, err
	}
	return NewTrustedConn(stream{accepted}), nil
}

// Done is closed when the session has ended.
func (s *Session) Done() <-chan struct{} { return s.mux.CloseChan() }

// Close ends the session and every stream.
func (s *Session) Close() error { return s.mux.Close() }

// A stream is a yamux stream whose Close ends both directions. yamux's own only
// ends writing.
type stream struct{ *yamux.Stream }

func (s stream) Close() error {
	// Closing writes to the channel, which a hung guest does not read.
	go s.Stream.Close()
	return s.SetDeadline(time.Unix(1, 0))
}
