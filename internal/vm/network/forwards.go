package network

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/net/portforward"
)

// OpenForwards listens on the sandbox's forwarded ports.
//
// throwaway says that the machine is a temporary one, as for `vivarium run`. The sandbox's long-lived machine, or
// another temporary machine, may already be listening on the same ports. So if another vivarium process holds a port, a
// throwaway machine skips that port, and passes a warning to progress.
func (n *Network) OpenForwards(throwaway bool, progress func(string)) error {
	wanted := slices.Clone(n.spec.Sandbox.Network.Forwards)
	for {
		err := n.forwards.Update(wanted)
		inUse, ok := errors.AsType[portforward.PortInUseError](err)
		canSkipPort := ok && throwaway && strings.HasPrefix(inUse.Holder, "vivarium")
		if !canSkipPort {
			return err
		}
		progress(fmt.Sprintf("warning: %v, so this VM goes without it", inUse))
		wanted = slices.DeleteFunc(wanted, func(f config.Forward) bool { return f.Name == inUse.Forward.Name })
	}
}

// UpdateForwards opens and closes ports until exactly the wanted ports are open.
func (n *Network) UpdateForwards(wanted []config.Forward) error { return n.forwards.Update(wanted) }

// Ports returns the open forwards, each with the host port that it got. The result is never nil.
func (n *Network) Ports() []config.Forward { return append([]config.Forward{}, n.forwards.Ports()...) }

// CloseListeners closes every forwarded port, and the socket on which the user allows or denies hosts.
func (n *Network) CloseListeners() error {
	if n.stopListening != nil {
		n.stopListening()
	}
	return n.forwards.Close()
}

// forwardConnection connects hostConn to guestPort in the guest. A connection that arrives during the launch waits
// until the guest is ready.
func (n *Network) forwardConnection(hostConn *net.TCPConn, guestPort uint16) {
	defer hostConn.Close()
	select {
	case <-n.instance.Ready():
	case <-n.instance.Context().Done():
		return
	}

	guestConn, err := n.instance.Guest.Dial("", guestPort)
	if err != nil {
		n.log.Info("nothing answers a forward in the guest", "port", guestPort)
		_ = hostConn.SetLinger(0) // the client then gets a reset, as it would from a closed port
		return
	}
	guestConn.Splice(hostConn)
}
