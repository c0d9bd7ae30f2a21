package egress

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
)

// This file inspects the start of a connection. One address often serves many names, so a guest that was allowed to
// reach one name must not ask the server for a different name.

// A readAheadConn is a connection from which some bytes have already been read. Its reader yields those bytes again,
// and then the rest.
type readAheadConn struct {
	net.Conn
	reader io.Reader
}

func (c *readAheadConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

func (c *readAheadConn) CloseWrite() error { return closeWrite(c.Conn) }

// closeWrite closes a connection for writing, or altogether if it cannot be half-closed.
func closeWrite(conn net.Conn) error {
	if halfCloser, ok := conn.(interface{ CloseWrite() error }); ok {
		return halfCloser.CloseWrite()
	}
	return conn.Close()
}

// A protocol is what a client appears to speak, judging by its first bytes.
type protocol int

const (
	otherProtocol protocol = iota
	tlsProtocol
	httpProtocol
	sshProtocol
)

const sshBanner = "SSH-"

// httpPrefixes are the beginnings by which an HTTP request is recognised on any port.
var httpPrefixes = []string{
	"GET /", "GET http", "HEAD ", "POST ", "PUT ", "PATCH ", "DELETE ", "OPTIONS ", "TRACE ", "PRI * ",
}

// sniff peeks at a client's first bytes to tell its protocol, and waits for no more bytes than it needs. webPort is
// true for port 80 or 443. On those ports, anything that is neither TLS nor SSH is treated as HTTP, because a lenient
// server accepts more forms of request than httpPrefixes could list.
func sniff(in *bufio.Reader, webPort bool) protocol {
	const tlsMajorVersion = 3
	for n := 1; ; n++ {
		peeked, err := in.Peek(n)
		if err != nil {
			return otherProtocol
		}

		start := string(peeked)
		switch {
		case start == sshBanner:
			return sshProtocol
		case n == 2 && isTLSRecordType(start[0]) && start[1] == tlsMajorVersion:
			return tlsProtocol
		case slices.Contains(httpPrefixes, start):
			return httpProtocol
		case needsMoreBytes(start):
			continue
		case webPort:
			return httpProtocol
		default:
			return otherProtocol
		}
	}
}

func isTLSRecordType(b byte) bool {
	const changeCipherSpec, heartbeat = 20, 24 // These are the lowest and the highest type.
	return b >= changeCipherSpec && b <= heartbeat
}

// needsMoreBytes reports whether start could still grow into the beginning of TLS, SSH or HTTP.
func needsMoreBytes(start string) bool {
	if len(start) == 1 && isTLSRecordType(start[0]) {
		return true
	}
	couldBecome := func(known string) bool { return strings.HasPrefix(known, start) }
	return couldBecome(sshBanner) || slices.ContainsFunc(httpPrefixes, couldBecome)
}

// errHelloRead aborts a TLS handshake once the ClientHello has been parsed.
var errHelloRead = errors.New("the hello is read")

// readClientHello returns the server name that a TLS client asks for, which may be empty. It also returns a connection
// that reads as if nothing had been consumed. It uses the parser of crypto/tls, so that a hello which is split across
// records reads the same as it would to a server.
func readClientHello(conn net.Conn) (string, net.Conn, error) {
	var serverName string
	tlsConfig := &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			serverName = hello.ServerName
			return nil, errHelloRead
		},
	}

	var consumed bytes.Buffer
	recording := &readAheadConn{Conn: conn, reader: io.TeeReader(conn, &consumed)}
	err := tls.Server(readOnlyConn{recording}, tlsConfig).Handshake()
	if !errors.Is(err, errHelloRead) { // The handshake never succeeds, so it has failed before the hello was parsed.
		return "", nil, err
	}
	return serverName, &readAheadConn{Conn: conn, reader: io.MultiReader(&consumed, conn)}, nil
}

// A readOnlyConn is a connection that refuses every write, so that an aborted handshake sends the client no alert.
type readOnlyConn struct{ net.Conn }

func (readOnlyConn) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }
