package egress

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/vivarium-sandbox/vivarium/internal/policy"
	"gvisor.dev/gvisor/pkg/tcpip"
)

const (
	dialTimeout = 30 * time.Second
	udpIdle     = time.Minute
	maxDatagram = 64 << 10
)

// destination is where the guest sent a packet: to this stack, that is local.
func destination(id stack.TransportEndpointID) netip.AddrPort {
	return netip.AddrPortFrom(toAddr(id.LocalAddress), id.LocalPort)
}

// admit decides on a new flow, and takes a token for it.
func (g *gateway) admit(network string, to netip.AddrPort, flows chan<- struct{}) bool {
	verdict := policy.Verdict{Allowed: true}
	if to != policy.Resolver {
		local, err := g.local.current()
		if verdict = policy.Judge(to.Addr(), local); err != nil {
			verdict = policy.Verdict{Reason: "the host's own addresses are unknown: " + err.Error()}
		}
	}
	if verdict.Allowed {
		select {
		case flows <- struct{}{}:
			return true
		default:
			verdict.Reason = "too many connections"
		}
	}
	g.log.Info("refused", "to", network+" "+to.String(), "why", verdict.Reason)
	return false
}

// forwardTCP runs in a goroutine of its own. The guest's handshake completes
// only after the host's, so the guest sees a closed port as closed.
func (g *gateway) forwardTCP(ctx context.Context, r *tcp.ForwarderRequest) {
	const reset = true
	to := destination(r.ID())
	if !g.admit("tcp", to, g.tcpFlows) {
		r.Complete(reset)
		return
	}
	defer func() { <-g.tcpFlows }()
	var far *net.TCPConn
	if to != policy.Resolver {
		var err error
		if far, err = (&net.Dialer{Timeout: dialTimeout}).DialTCP(ctx, "tcp", netip.AddrPort{}, to); err != nil {
			r.Complete(reset)
			return
		}
		defer far.Close()
	}
	var events waiter.Queue
	endpoint, failure := r.CreateEndpoint(&events)
	if r.Complete(failure != nil); failure != nil {
		return
	}
	near := gonet.NewTCPConn(&events, endpoint)
	defer drain(ctx, endpoint)
	defer near.Close()
	if far == nil {
		serveDNS(ctx, near, true)
		return
	}
	// A reset is passed on as a reset, or a cut-off download would look whole.
	abort := func() {
		_ = far.SetLinger(0)
		_ = far.Close()
		endpoint.Abort()
	}
	defer context.AfterFunc(ctx, abort)()
	pipe := func(to halfCloser, from io.Reader) {
		if _, err := io.Copy(to, from); err != nil {
			abort()
		}
		_ = to.CloseWrite()
	}
	var upload sync.WaitGroup
	upload.Go(func() { pipe(far, near) })
	pipe(near, far)
	upload.Wait()
}

// drain waits until the guest has taken what a closed connection still holds. A guest
// that read nothing could otherwise pile up buffers that count against no limit.
func drain(ctx context.Context, endpoint tcpip.Endpoint) {
	const longestPause = 30 * time.Second // the pauses add up to about a minute
	for pause := time.Millisecond; pause < 2*longestPause && ctx.Err() == nil; pause *= 2 {
		switch tcp.EndpointState(endpoint.State()) {
		case tcp.StateClose, tcp.StateError, tcp.StateTimeWait, tcp.StateFinWait2:
			return
		default:
			time.Sleep(pause)
		}
	}
	endpoint.Abort()
}

type halfCloser interface {
	io.Writer
	CloseWrite() error
}

// forwardUDP runs in the stack's own goroutine, and must not block. If it
// reports false, the guest is told that the port is unreachable.
func (g *gateway) forwardUDP(ctx context.Context, r *udp.ForwarderRequest) bool {
	to := destination(r.ID())
	if !g.admit("udp", to, g.udpFlows) {
		return false
	}
	var events waiter.Queue
	endpoint, failure := r.CreateEndpoint(&events)
	if failure != nil {
		<-g.udpFlows
		return false
	}
	near := gonet.NewUDPConn(&events, endpoint)
	go func() {
		defer func() { <-g.udpFlows }()
		defer near.Close()
		if to == policy.Resolver {
			serveDNS(ctx, near, false)
			return
		}
		far, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
		if err != nil {
			return
		}
		defer far.Close()
		var traffic atomic.Int64
		go relayDatagrams(near, far, &traffic)
		relayDatagrams(far, near, &traffic)
	}()
	return true
}

// relayDatagrams copies one direction of a flow, until it fails or neither
// direction has added to traffic for a while.
func relayDatagrams(to, from net.Conn, traffic *atomic.Int64) {
	defer to.Close()
	datagram := make([]byte, maxDatagram)
	for {
		before := traffic.Load()
		_ = from.SetReadDeadline(time.Now().Add(udpIdle))
		size, err := from.Read(datagram)
		if errors.Is(err, os.ErrDeadlineExceeded) && traffic.Load() != before {
			continue
		} else if err != nil {
			return
		}
		traffic.Add(1)
		_, _ = to.Write(datagram[:size]) // datagrams may be lost
	}
}
