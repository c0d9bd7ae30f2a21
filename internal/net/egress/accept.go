package egress

import (
	"context"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

// sendReset is the argument with which [tcp.ForwarderRequest.Complete] refuses a connection.
const sendReset = true

// A guestConn is the Stack's end of one TCP connection of the guest.
type guestConn struct {
	*gonet.TCPConn
	endpoint tcpip.Endpoint
}

// acceptTCP completes the guest's handshake, and returns nil if that fails. The caller must call serve or reset.
func acceptTCP(request *tcp.ForwarderRequest) *guestConn {
	var events waiter.Queue
	endpoint, tcpErr := request.CreateEndpoint(&events)
	if tcpErr != nil {
		request.Complete(sendReset)
		return nil
	}
	request.Complete(!sendReset)
	return &guestConn{TCPConn: gonet.NewTCPConn(&events, endpoint), endpoint: endpoint}
}

// serve calls use, and then closes the connection. If ctx is cancelled, the connection is reset.
func (g *guestConn) serve(ctx context.Context, use func()) {
	stop := context.AfterFunc(ctx, g.endpoint.Abort)
	defer stop()

	use()
	if ctx.Err() != nil { // Close alone would make a connection that was cut off look as if it had ended cleanly.
		g.reset()
		return
	}
	_ = g.Close()
	waitUntilFlushed(ctx, g.endpoint)
}

func (g *guestConn) reset() {
	g.endpoint.Abort()
	_ = g.Close()
}

// waitUntilFlushed waits until the guest has received the data that a closed connection still buffers, and aborts the
// connection after about a minute.
//
// A guest that never reads could pile up any number of closed connections, each with a full buffer. Waiting prevents
// that, because a connection counts against the Stack's limits until the goroutine that serves it returns.
func waitUntilFlushed(ctx context.Context, endpoint tcpip.Endpoint) {
	// The last delay is about 30 seconds, so the delays add up to about a minute.
	for delay := time.Millisecond; delay < time.Minute && ctx.Err() == nil; delay *= 2 {
		switch tcp.EndpointState(endpoint.State()) {
		case tcp.StateClose, tcp.StateError, tcp.StateTimeWait, tcp.StateFinWait2: // Nothing is left to send.
			return
		default:
			time.Sleep(delay)
		}
	}
	endpoint.Abort()
}
