package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// pingTimeout is how long the host waits for one echo reply.
const pingTimeout = 10 * time.Second

// forwardPing makes the host ping the request's destination. If there is an answer for the guest, it passes that frame
// to send. forwardPing does not block, and send must not block either.
func (s *Stack) forwardPing(ctx context.Context, request echoRequest, send func(frame []byte)) {
	f := s.newFlow(ctx, netrule.Destination{Ping: true, Addr: toAddr(request.to)})
	if f == nil {
		send(request.prohibited())
		return
	}
	go func() {
		defer f.close()
		answer := f.ping(request)
		if answer != nil {
			send(answer)
		}
	}()
}

// ping returns the frame that answers a request, or nil if the destination does not reply.
func (f *flow) ping(request echoRequest) []byte {
	r, err := f.findRoute()
	if err != nil {
		return request.prohibited()
	}
	conn, err := sendEchoToFirst(r.addrs, len(request.message))
	f.recordAttempt(r, err)
	if err != nil {
		return request.undeliverable()
	}
	defer conn.Close()

	stop := context.AfterFunc(f.ctx, func() { _ = conn.Close() })
	defer stop()
	_ = conn.SetReadDeadline(time.Now().Add(pingTimeout)) // This fails only once the flow is cut off.

	// The kernel gives this socket nothing but the replies to its own request, so the content need not be checked.
	_, err = conn.Read(make([]byte, icmpHeaderSize))
	switch {
	case err == nil:
		return request.reply()
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, net.ErrClosed):
		return nil
	default:
		return request.undeliverable()
	}
}

// sendEchoToFirst calls sendEcho for each address in turn, until a call succeeds. It returns the last error if every
// address fails, and errRefused if there is no address.
func sendEchoToFirst(addrs []netip.Addr, size int) (net.Conn, error) {
	lastErr := errRefused
	for _, addr := range addrs {
		conn, err := sendEcho(addr, size)
		if err == nil {
			return conn, nil
		}
		lastErr = err
	}
	return nil, lastErr
}

// sendEcho sends an echo request of size bytes, at least icmpHeaderSize, and returns the socket on which the reply will
// arrive.
//
// The request holds zeros in place of the guest's data, which might otherwise reach a site that the policy does not
// allow: an address often serves many names, and a ping carries no name that could be checked.
func sendEcho(to netip.Addr, size int) (net.Conn, error) {
	conn, err := dialICMP(to)
	if err != nil {
		return nil, err
	}

	message := make([]byte, size) // The kernel fills in the identifier and the checksum.
	message[0] = byte(header.ICMPv6EchoRequest)
	if to.Is4() {
		message[0] = byte(header.ICMPv4Echo)
	}
	if _, err := conn.Write(message); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}
