package egress

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// forwardTCP serves one TCP connection of the guest, in a goroutine that the gVisor stack has started. The handshake
// with the guest completes only after the host has connected to the server, so that the guest sees a closed port as
// closed.
func (s *Stack) forwardTCP(ctx context.Context, request *tcp.ForwarderRequest) {
	to := s.resolveAlias(destinationOf(request.ID()))
	if s.mayAskAbout(to.Name) && !s.decide(to).Allowed {
		s.forwardUnlisted(ctx, request, to)
		return
	}
	f := s.newFlow(ctx, to)
	if f == nil {
		request.Complete(sendReset)
		return
	}
	defer f.close()

	r, server, err := f.connectToServer()
	if err != nil {
		request.Complete(sendReset)
		return
	}
	guest := acceptTCP(request)
	if guest == nil {
		if server != nil {
			_ = server.Close()
		}
		return
	}
	guest.serve(f.ctx, func() { f.relay(guest, server, r) })
}

// relay serves the guest's connection, with the results of [flow.connectToServer].
func (f *flow) relay(guest, server net.Conn, r route) {
	switch {
	case f.isDNS():
		const overTCP = true
		f.serveDNS(f.ctx, guest, overTCP)
	case server == nil: // This is plain HTTP, whose requests go to the host's proxy.
		f.relayHTTP(guest, nil, r)
	default:
		f.relayTCP(guest, server, r)
	}
}

// connectToServer finds the flow's route and connects along it. It returns a nil connection for DNS, which the Stack
// serves itself, and for plain HTTP whose requests go to the host's proxy.
func (f *flow) connectToServer() (route, net.Conn, error) {
	if f.isDNS() {
		return route{}, nil, nil
	}
	r, err := f.findRoute()
	if err != nil {
		return r, nil, err
	}
	if f.Name != "" && r.proxiesRequests(f.Port) {
		return r, nil, nil
	}
	server, err := f.dial(r)
	return r, server, err
}

// relayTCP copies between the guest and a server until the connection ends, and closes server. If the guest connected
// by name, relayTCP also keeps the guest from asking the server for another name.
func (f *flow) relayTCP(guest, server net.Conn, r route) {
	defer server.Close()
	// If the flow is cut off, reset the server's connection. After a normal close, the server would take a partial
	// transfer for a complete transfer.
	stop := context.AfterFunc(f.ctx, func() { resetConn(server) })
	defer stop()

	webPort := f.Name != "" && netrule.IsWebPort(f.Port)
	// In many protocols the server speaks first, so copying to the guest starts before the guest has sent anything.
	down := f.startDownload(guest, server, webPort)
	if f.Name == "" { // The guest connected by address, so there is no name to check.
		f.pipe(server, guest)
		<-down.done
		return
	}

	buffered := bufio.NewReader(guest)
	var upload net.Conn = &readAheadConn{Conn: guest, reader: buffered}
	allowed := true
	switch sniff(buffered, webPort) {
	case httpProtocol:
		f.relayHTTP(upload, down.reclaimServer(), r)
		return
	case tlsProtocol:
		upload, allowed = f.checkClientHello(upload)
		if allowed && f.intercepts() {
			f.relayHTTP(f.interceptTLS(upload, f.Name, "h2", "http/1.1"), down.reclaimServer(), r)
			return
		}
	case sshProtocol:
		// An SSH connection is relayed with no check of the name. A web server would read the SSH banner as the start of a
		// request, which could then name any site. So on a web port, the server must speak SSH too.
		if webPort {
			allowed = <-down.serverIsSSH
		}
	case otherProtocol:
	}

	if allowed {
		// markUninspected refuses the flow if its name has request rules, which raw bytes would bypass.
		allowed = f.markUninspected()
		onlyProbedPort := buffered.Buffered() == 0 // The guest has sent nothing, which is not worth a record.
		if !allowed && !onlyProbedPort {
			f.record(f.Destination, netrule.Verdict{Reason: "its rules allow only HTTP requests"})
		}
	}
	if allowed {
		f.pipe(server, upload)
	} else {
		f.cancel()
	}
	<-down.done
}

// intercepts reports whether the host reads the flow's HTTPS requests, to insert a secret or to apply request rules.
func (f *flow) intercepts() bool {
	settings := f.settings.Load()
	hasSecret := len(settings.Swaps.For(f.Name, f.Port)) > 0
	return f.Authority != nil && (hasSecret || settings.Policy.RequestRules(f.Name, f.Port) != nil)
}

// resetConn closes a connection, with a TCP reset if it is a plain TCP connection.
func resetConn(conn net.Conn) {
	if tcpConn, ok := conn.(*net.TCPConn); ok {
		_ = tcpConn.SetLinger(0)
	}
	_ = conn.Close()
}

// A download is the goroutine that copies from a server to the guest.
type download struct {
	server net.Conn
	// done receives one value when the copying ends. The value is true if the server sent anything or closed the
	// connection.
	done chan bool
	// serverIsSSH receives one value, on a web port only: whether the server's first bytes are an SSH banner.
	serverIsSSH chan bool
}

// startDownload starts copying from server to guest. The caller must receive from the result's done channel, or call
// reclaimServer.
func (f *flow) startDownload(guest, server net.Conn, webPort bool) download {
	d := download{server: server, done: make(chan bool), serverIsSSH: make(chan bool, 1)}
	go func() {
		src := server
		if webPort {
			buffered := bufio.NewReader(server)
			banner, _ := buffered.Peek(len(sshBanner))
			src = &readAheadConn{Conn: server, reader: buffered}
			d.serverIsSSH <- string(banner) == sshBanner
		}
		d.done <- f.pipe(guest, src)
	}()
	return d
}

// reclaimServer stops the download, and returns the connection to the server for use by an HTTP client. It returns nil
// if the server has already sent something, or has closed the connection.
func (d download) reclaimServer() net.Conn {
	_ = d.server.SetReadDeadline(time.Unix(1, 0)) // A deadline in the past interrupts the download's read.
	used := <-d.done
	if used {
		return nil
	}
	if err := d.server.SetReadDeadline(time.Time{}); err != nil {
		return nil
	}
	return d.server
}

// checkClientHello reads the guest's TLS ClientHello, and returns a connection that reads as if nothing had been
// consumed. It reports false if the hello is unreadable, or asks for a name other than the flow's name. A hello without
// a name is allowed, and reaches the server's default site.
func (f *flow) checkClientHello(guest net.Conn) (net.Conn, bool) {
	name, rewound, err := readClientHello(guest)
	if err != nil {
		f.record(f.Destination, netrule.Verdict{Reason: "its TLS hello cannot be read"})
		return nil, false
	}
	if name != "" && !f.checkName(name, "SNI") {
		return nil, false
	}
	return rewound, true
}

// pipe copies one direction of a connection until that direction ends, or [download.reclaimServer] interrupts it with a
// read deadline. It returns false if src is still as good as new, because the interruption came before any data.
func (f *flow) pipe(dst, src net.Conn) (used bool) {
	// The wrappers hide ReadFrom and WriteTo, so that io.CopyBuffer uses this buffer, which holds a whole frame.
	n, err := io.CopyBuffer(struct{ io.Writer }{dst}, struct{ io.Reader }{src}, make([]byte, 64<<10))
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return n > 0
	case err != nil:
		f.cancel()
	default:
		_ = closeWrite(dst)
	}
	return true
}
