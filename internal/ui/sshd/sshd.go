// Package sshd lets an ordinary ssh client reach a guest. The server runs on the host, as the client's
// ProxyCommand, and carries each session over the guest's control channel.
//
// The guest therefore never speaks to the user's ssh client, and cannot open an SSH channel to it. Whatever the
// client's settings are, the guest gets no access to the host's display or ports (ssh -X, ssh -R). It gets the SSH
// agent only if the user has approved that for the sandbox.
package sshd

import (
	"context"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Server serves one client. It does not authenticate the client, because only the sandbox's owner can start it.
type Server struct {
	// Key is the key with which the server identifies itself, which SSH calls the host key.
	Key ssh.Signer
	// Exec runs a command in the guest, and returns its exit status.
	Exec func(context.Context, runner.Command, runner.Stdio) (int, error)
	// ForwardAgent lets the client forward its SSH agent.
	ForwardAgent bool
	// Dial connects to an address from inside the guest.
	Dial func(host string, port uint16) (*proto.Conn, error)
}

// Serve speaks SSH on in and out until the client disconnects or ctx is cancelled.
func (s Server) Serve(ctx context.Context, in io.Reader, out io.WriteCloser) error {
	config := &ssh.ServerConfig{NoClientAuth: true}
	config.AddHostKey(s.Key)
	conn, channels, requests, err := ssh.NewServerConn(stdioConn{in, out}, config)
	if err != nil {
		return err
	}
	go ssh.DiscardRequests(requests)

	var sessions sync.WaitGroup
	defer sessions.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	for {
		select {
		case <-ctx.Done():
			return nil
		case newChannel, open := <-channels:
			if !open {
				return nil
			}
			switch newChannel.ChannelType() {
			case "session":
				sessions.Go(func() { s.serveSession(ctx, conn, newChannel) })
			case "direct-tcpip":
				go s.forwardPort(newChannel)
			default:
				_ = newChannel.Reject(ssh.UnknownChannelType, "vivarium supports only sessions, ssh -L and ssh -D")
			}
		}
	}
}

// forwardPort serves one connection of ssh -L or ssh -D.
func (s Server) forwardPort(newChannel ssh.NewChannel) {
	guest, err := s.dialDestination(newChannel.ExtraData())
	if err != nil {
		_ = newChannel.Reject(ssh.ConnectionFailed, "nothing answers at that address in the guest")
		return
	}
	defer guest.Close()

	channel, requests, err := newChannel.Accept()
	if err != nil {
		return
	}
	go ssh.DiscardRequests(requests)
	guest.Splice(channel)
}

// dialDestination connects to the address in the payload of a "direct-tcpip" channel. See RFC 4254, section 7.2.
func (s Server) dialDestination(payload []byte) (*proto.Conn, error) {
	var request struct {
		Host       string
		Port       uint32
		Origin     string
		OriginPort uint32
	}
	if err := ssh.Unmarshal(payload, &request); err != nil {
		return nil, err
	}
	return s.Dial(request.Host, uint16(request.Port))
}

// A stdioConn presents standard input and output as a [net.Conn]. Its address and deadline methods are stubs.
type stdioConn struct {
	io.Reader
	io.WriteCloser
}

func (stdioConn) LocalAddr() net.Addr              { return &net.UnixAddr{} }
func (stdioConn) RemoteAddr() net.Addr             { return &net.UnixAddr{} }
func (stdioConn) SetDeadline(time.Time) error      { return nil }
func (stdioConn) SetReadDeadline(time.Time) error  { return nil }
func (stdioConn) SetWriteDeadline(time.Time) error { return nil }
