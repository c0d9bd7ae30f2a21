package network

import (
	"context"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// ListenForDecisions opens a socket in dir, through which the user allows or denies destinations for the guest. The
// socket stays open until [Network.CloseListeners]. ListenForDecisions does nothing if dir is empty, or if the host
// does not filter the guest's traffic.
func (n *Network) ListenForDecisions(dir string, machine approval.Machine) error {
	if dir == "" || n.stack == nil {
		return nil
	}
	stop, err := approval.Listen(dir, machine)
	if err != nil {
		return err
	}
	n.stopListening = stop
	return nil
}

// CanInspectRequests reports whether the guest was set up for the host to read its HTTPS requests.
func (n *Network) CanInspectRequests() bool {
	return n.stack != nil && n.spec.Sandbox.InspectsRequests()
}

// validTaskID matches a well-formed task ID. The IDs that the guest reports cannot be trusted.
var validTaskID = lazy.Regexp(`^[0-9a-z]{1,32}$`)

// Pending returns the requests that wait for the user's decision. It asks the guest which tasks have made them.
func (n *Network) Pending(ctx context.Context) []approval.Request {
	if n.stack == nil || n.stack.Approvals == nil {
		return nil
	}
	requests := n.stack.Approvals.Pending()
	if len(requests) == 0 {
		return nil
	}

	for _, conn := range n.sockets(ctx).OfTasks {
		// The guest knows the server only by the made-up address that the host's DNS server gave out. Turn that address back
		// into a name, and find the request for that name and port.
		to := netrule.Destination{Name: n.stack.NameOf(conn.Remote.Addr()), Port: conn.Remote.Port()}
		i := slices.IndexFunc(requests, func(r approval.Request) bool { return r.Rule == to.Rule().String() })
		if i < 0 || !validTaskID().MatchString(conn.Task) {
			continue
		}
		if request := &requests[i]; !slices.Contains(request.Tasks, conn.Task) {
			request.Tasks = append(request.Tasks, conn.Task)
		}
	}
	return requests
}

// ListeningPorts returns, sorted, the TCP ports on which the guest says that it listens.
func (n *Network) ListeningPorts(ctx context.Context) []uint16 {
	ports := n.sockets(ctx).Listening
	slices.Sort(ports)
	return slices.Compact(ports)
}

// sockets asks the guest about its sockets. The result is empty if the guest does not answer soon.
func (n *Network) sockets(ctx context.Context) proto.Sockets {
	const timeout = 3 * time.Second
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reply, _ := n.instance.Guest.Call(ctx, proto.Request{ListSockets: true})
	return reply.Sockets.Truncated()
}
