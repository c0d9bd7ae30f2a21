// Package client is the host's end of the control protocol. It makes requests of one guest's supervisor.
//
// The guest may hang at any moment, and then even opening a stream blocks. So each method that takes a
// context does its I/O in a goroutine, and returns as soon as the context is cancelled.
package client

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// A Client talks to one supervisor. Its methods are safe for concurrent use.
type Client struct {
	session *proto.Session

	// These fields belong to the heartbeat.
	usage       atomic.Pointer[proto.Usage]
	missedBeats atomic.Int64
	paused      atomic.Bool
}

// New starts a session on a control channel. The supervisor at the other end must already be listening.
func New(channel io.ReadWriteCloser) (*Client, error) {
	session, err := proto.HostSession(channel)
	if err != nil {
		return nil, err
	}
	return &Client{session: session}, nil
}

// Close ends the session and all of its streams.
func (c *Client) Close() error { return c.session.Close() }

// Listener returns a listener for the connections that the guest opens to the host. Closing the listener ends the
// session.
func (c *Client) Listener() net.Listener { return c.session.Listener() }

// Do is [Client.Call] for a request whose reply carries no data.
func (c *Client) Do(ctx context.Context, request proto.Request) error {
	_, err := c.Call(ctx, request)
	return err
}

// Call sends one request and returns its reply. If the guest refuses, the error is a [proto.RemoteError].
func (c *Client) Call(ctx context.Context, request proto.Request) (proto.Reply, error) {
	type result struct {
		reply proto.Reply
		err   error
	}
	finished := make(chan result, 1)
	go func() { // If ctx is cancelled, this goroutine lives on until the guest replies or the session ends.
		conn, err := c.session.Open()
		if err != nil {
			finished <- result{err: err}
			return
		}
		defer conn.Close()
		reply, err := conn.Call(request)
		finished <- result{reply, err}
	}()

	select {
	case r := <-finished:
		return r.reply, r.err
	case <-ctx.Done():
		return proto.Reply{}, context.Cause(ctx)
	}
}

// Exec runs a command and returns its exit status. If ctx is cancelled, the supervisor ends the command.
// If the guest goes away, the error is [proto.ErrLost].
func (c *Client) Exec(ctx context.Context, request *proto.Exec, stdio proto.Stdio) (int, error) {
	started := make(chan *proto.Conn)
	go func() {
		conn := c.sendExec(ctx, request) // nil if the command was not sent
		select {
		case started <- conn:
		case <-ctx.Done():
			if conn != nil {
				_ = conn.Close() // the supervisor then ends the command
			}
		}
	}()

	select {
	case conn := <-started:
		if conn != nil {
			return conn.Attach(ctx, stdio)
		}
	case <-ctx.Done():
	}

	// There is no command to attach to, because ctx was cancelled or the guest is gone.
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	return 0, proto.ErrLost
}

// sendExec opens a stream and sends a command on it. It returns nil if ctx is cancelled or the guest is gone.
func (c *Client) sendExec(ctx context.Context, request *proto.Exec) *proto.Conn {
	conn, err := c.session.Open()
	if err != nil {
		return nil
	}
	if ctx.Err() != nil {
		_ = conn.Close()
		return nil
	}
	if err := conn.SendMessage(proto.Request{Exec: request}); err != nil {
		_ = conn.Close()
		return nil
	}
	return conn
}

// Dial makes the guest connect to a TCP port of the server whose name or address is host. If host is "", the guest
// connects to its own loopback interface.
func (c *Client) Dial(host string, port uint16) (*proto.Conn, error) {
	return c.openStream(proto.Request{Dial: port, DialHost: host})
}

// OpenTunnel returns the stream of Ethernet frames of a guest that has no network interface.
func (c *Client) OpenTunnel() (io.ReadWriteCloser, error) {
	conn, err := c.openStream(proto.Request{Frames: true})
	if err != nil {
		return nil, err
	}
	return conn.Stream(), nil
}

// openStream makes a request whose stream stays open after the reply.
func (c *Client) openStream(request proto.Request) (*proto.Conn, error) {
	conn, err := c.session.Open()
	if err != nil {
		return nil, err
	}
	if _, err := conn.Call(request); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}
