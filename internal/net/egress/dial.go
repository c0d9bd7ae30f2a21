package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostport"
)

const (
	dialTimeout = 30 * time.Second
	// fallbackDelay is how long an attempt to connect to one address runs before the next address is tried as well.
	fallbackDelay = 250 * time.Millisecond
)

// dial opens a TCP connection along a route, and records the outcome.
func (f *flow) dial(r route) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(f.ctx, dialTimeout)
	defer cancel()

	var conn net.Conn
	var err error
	if r.proxy != nil {
		conn, err = f.dialThroughProxy(ctx, r.proxy, f.hostPort())
	} else {
		conn, err = dialParallel(ctx, r.addrs, f.Port)
		if opErr, ok := errors.AsType[*net.OpError](err); ok {
			err = opErr.Err // Drop the address from the text, because the ledger's entry names the destination.
		}
	}
	// Refuse a connection to one of vivarium's own servers, whose ports are reserved. This is checked after connecting,
	// because such a server could otherwise take the port between the check and the dial.
	connectedDirectly := err == nil && r.proxy == nil
	if connectedDirectly && hostport.IsReserved(conn.RemoteAddr().(*net.TCPAddr).AddrPort()) {
		_ = conn.Close()
		f.record(f.Destination, netrule.Verdict{Reason: "vivarium's own server, which no guest may reach"})
		return nil, errRefused
	}
	f.recordAttempt(r, err)
	return conn, err
}

// recordAttempt records that the flow was allowed along a route, and why the attempt failed if err is not nil.
func (f *flow) recordAttempt(r route, err error) {
	verdict := r.verdict
	if err != nil {
		verdict.Reason += fmt.Sprintf(", but it failed: %v", err)
	}
	f.record(f.Destination, verdict)
}

type dialResult struct {
	conn net.Conn
	err  error
}

// dialParallel tries the addresses at staggered times and returns the first connection, so that a host with a broken
// IPv6 route does not wait for IPv6 to time out. If every attempt fails, it returns the first error. addrs must not be
// empty.
func dialParallel(ctx context.Context, addrs []netip.Addr, port uint16) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	results := make(chan dialResult)
	var started, failed int
	var firstErr error
	for failed < len(addrs) {
		// Each pass starts one more attempt. A pass ends when an attempt fails, or after fallbackDelay.
		var tryNext <-chan time.Time
		if started < len(addrs) {
			go dialAndReport(ctx, netip.AddrPortFrom(addrs[started], port), results)
			started++
			tryNext = time.After(fallbackDelay)
		}

		select {
		case result := <-results:
			if result.err == nil {
				return result.conn, nil
			}
			failed++
			if firstErr == nil {
				firstErr = result.err
			}
		case <-tryNext:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return nil, firstErr
}

// dialAndReport sends the result of one attempt on results. If ctx is cancelled first, it closes the connection.
func dialAndReport(ctx context.Context, to netip.AddrPort, results chan<- dialResult) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", to.String())
	select {
	case results <- dialResult{conn: conn, err: err}:
	case <-ctx.Done():
		if conn != nil {
			_ = conn.Close()
		}
	}
}
