package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
	"gvisor.dev/gvisor/pkg/waiter"
)

const (
	udpIdleTimeout  = time.Minute
	maxDatagramSize = 64 << 10
)

// forwardUDP starts serving a new UDP flow of the guest. It runs in the gVisor stack's own goroutine, and so must not
// block. If it returns false, the guest is told that the port is unreachable.
func (s *Stack) forwardUDP(ctx context.Context, request *udp.ForwarderRequest) bool {
	to := destinationOf(request.ID())
	to.UDP = true
	f := s.newFlow(ctx, to)
	if f == nil {
		return false
	}

	var events waiter.Queue
	endpoint, udpErr := request.CreateEndpoint(&events)
	if udpErr != nil {
		f.close()
		return false
	}
	go f.serveUDP(gonet.NewUDPConn(&events, endpoint))
	return true
}

// serveUDP serves a UDP flow until it fails or is idle. It closes the flow, and with that the connection to the guest.
func (f *flow) serveUDP(guest net.Conn) {
	defer f.close()
	context.AfterFunc(f.ctx, func() { _ = guest.Close() })
	if f.isDNS() {
		const overTCP = false
		f.serveDNS(f.ctx, guest, overTCP)
		return
	}

	r, err := f.findRoute()
	if err != nil {
		return
	}
	// A route lacks addresses only if it is for a name that did not resolve, and the policy refuses UDP to any name.
	to := netip.AddrPortFrom(r.addrs[0], f.Port)
	server, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
	if err != nil {
		return
	}
	defer server.Close()
	f.record(f.Destination, r.verdict)

	var datagrams atomic.Int64
	go relayDatagrams(guest, server, &datagrams)
	relayDatagrams(server, guest, &datagrams)
}

// relayDatagrams copies one direction of a flow, until reading fails or the whole flow is idle. Both directions count
// their datagrams in the same counter, so that traffic in either direction keeps both directions open.
func relayDatagrams(dst, src net.Conn, counter *atomic.Int64) {
	defer dst.Close()
	buf := make([]byte, maxDatagramSize)
	for {
		countBefore := counter.Load()
		_ = src.SetReadDeadline(time.Now().Add(udpIdleTimeout))
		size, err := src.Read(buf)
		otherDirectionIsActive := counter.Load() != countBefore
		if errors.Is(err, os.ErrDeadlineExceeded) && otherDirectionIsActive {
			continue
		}
		if err != nil {
			return
		}

		counter.Add(1)
		_, _ = dst.Write(buf[:size]) // UDP may lose datagrams.
	}
}
