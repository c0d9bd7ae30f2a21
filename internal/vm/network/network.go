// Package network gives one guest its network: a link to the outside, and the forwarded ports that lead into the guest.
// The link leads either to a bridge or to the egress stack, which is the network stack in this process that filters the
// guest's traffic.
package network

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/net/bridge"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/net/egress"
	"github.com/vivarium-sandbox/vivarium/internal/net/portforward"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
	"github.com/vivarium-sandbox/vivarium/internal/vm/instance"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// A Network is the host's side of one guest's network.
type Network struct {
	// Link tells the guest how to configure its network interface. It is nil if the guest has no network.
	Link *proto.Link

	// extraCAs are the certificates that the guest must trust in addition to the system's.
	extraCAs []byte
	instance *instance.Instance
	spec     *spec.Resolved
	log      *slog.Logger
	forwards *portforward.Set
	// stack is nil unless the host filters the guest's traffic.
	stack   *egress.Stack
	serving sync.WaitGroup
	// stopListening is nil until [Network.ListenForDecisions] has opened a socket.
	stopListening func()
}

// New returns a network that has neither a link nor an open port yet.
func New(inst *instance.Instance, s *spec.Resolved, log *slog.Logger) *Network {
	n := &Network{instance: inst, spec: s, log: log}
	n.forwards = portforward.NewSet(n.forwardConnection)
	return n
}

// A Device is what a backend connects the guest's network interface to. Its files are the caller's to close.
type Device struct {
	// Frames is a stream of Ethernet frames to the egress stack.
	Frames *os.File
	// Tap is a device on a bridge of the host, and MAC is the guest's address on that bridge.
	Tap *os.File
	MAC net.HardwareAddr
	// Tunnel means that the backend has no network interface, so the frames travel over the control channel. See
	// [Network.OpenTunnel].
	Tunnel bool
}

// StartOptions are the input of [Network.Start].
type StartOptions struct {
	// Dir is the machine's private directory. The guest's address on a bridge is derived from it.
	Dir string
	// RunsSetup means that the sandbox's setup command runs during this launch.
	RunsSetup bool
	Audit     *audit.Log
	// Approvals holds the connections that wait for the user. It is nil if nobody can be asked.
	Approvals *approval.Queue
}

// Start creates the guest's link, if the guest needs one.
func (n *Network) Start(opts StartOptions) (Device, error) {
	sandbox := n.spec.Sandbox
	if sandbox.Network.Mode == config.Bridged {
		return n.joinBridge(opts.Dir)
	}
	setupNeedsNetwork := opts.RunsSetup && len(sandbox.Setup.Allow) > 0
	if !sandbox.Network.Filtered() && !setupNeedsNetwork {
		return Device{}, nil
	}

	if err := n.createStack(opts); err != nil {
		return Device{}, err
	}
	n.Link = proto.FilteredLink()
	n.Link.Tunnel = !n.spec.Capabilities().HasNIC
	if n.Link.Tunnel {
		return Device{Tunnel: true}, nil
	}

	stackEnd, guestEnd, err := fds.SocketPair()
	if err != nil {
		return Device{}, err
	}
	defer stackEnd.Close() // FileConn makes a copy
	frames, err := net.FileConn(stackEnd)
	if err != nil {
		_ = guestEnd.Close()
		return Device{}, err
	}
	n.serve(frames)
	return Device{Frames: guestEnd}, nil
}

func (n *Network) createStack(start StartOptions) error {
	sandbox := n.spec.Sandbox
	settings := stackSettings(sandbox, nil, nil) // The secrets' values and the user's denials come later, with Enforce.
	opts := egress.Options{Log: n.log, Audit: start.Audit, Approvals: start.Approvals, ExtraCAs: certs.Extra()}
	n.extraCAs = opts.ExtraCAs

	// To put a secret into an HTTPS request, or to check the request against the rules, the stack must decrypt it. The
	// stack poses as the server, with certificates from an authority that the guest trusts.
	insertsSecrets := len(settings.Swaps) > 0 // A swap replaces a placeholder in a request with its secret.
	if insertsSecrets || sandbox.InspectsRequests() {
		authority, err := certs.NewAuthority(sandbox.Name)
		if err != nil {
			return err
		}
		opts.Authority = authority
		n.extraCAs = slices.Concat(n.extraCAs, authority.PEM())
	}

	stack, err := egress.New(settings, opts)
	if err != nil {
		return err
	}
	n.stack = stack
	return nil
}

func stackSettings(sandbox *config.Sandbox, secrets secret.Values, denied []netrule.Denial) egress.Settings {
	network := sandbox.Network
	isAllowlist := network.Mode != config.Internet // also true for "no network", if the stack exists for the setup
	policy := netrule.New(isAllowlist, network.Allow, network.AllowPrivate)
	policy.Blocked = network.Block
	if policy.Allowlist {
		policy.Denied = denied
	}
	return egress.Settings{Policy: policy, Swaps: secret.SwapsOf(sandbox, secrets), AskTimeout: network.AskTimeout}
}

func (n *Network) joinBridge(dir string) (Device, error) {
	name := n.spec.Sandbox.Network.Bridge
	mtu, err := bridge.MTU(name)
	if err != nil {
		return Device{}, err
	}
	tap, err := bridge.OpenTap(n.instance.Context(), name)
	if err != nil {
		return Device{}, err
	}
	n.Link = &proto.Link{DHCP: true, MTU: mtu}
	n.extraCAs = certs.Extra()
	return Device{Tap: tap, MAC: hardwareAddress(dir)}, nil
}

// hardwareAddress derives a MAC address from the host's hostname and the sandbox's directory. The address is the same
// at every boot, so the sandbox keeps its DHCP lease. It is unique on the LAN, because no other sandbox has both the
// same hostname and the same directory.
func hardwareAddress(dir string) net.HardwareAddr {
	const locallyAdministered = 0x02
	hostname, _ := os.Hostname()
	sum := sha256.Sum256([]byte(hostname + "\x00" + dir))
	return append(net.HardwareAddr{locallyAdministered}, sum[:5]...)
}

// CABundle returns the certificates that the guest must trust. Call it after [Network.Start].
func (n *Network) CABundle() (guestconfig.CABundle, error) {
	if n.Link == nil {
		return guestconfig.CABundle{}, nil
	}
	bundle := guestconfig.LoadCABundle(n.spec.Image, n.extraCAs)
	decryptsRequests := n.stack != nil && n.stack.Authority != nil
	if !decryptsRequests {
		return bundle, nil
	}
	return bundle.WithJavaTrustStore()
}

// OpenTunnel carries the guest's frames over the control channel, if the backend has no network interface.
// Call it after the guest has been set up.
func (n *Network) OpenTunnel() error {
	if n.Link == nil || !n.Link.Tunnel {
		return nil
	}
	// guest.OpenTunnel takes no context, so closing the session is the only way to interrupt it.
	guest := n.instance.Guest
	stopWatching := context.AfterFunc(n.instance.Context(), func() { _ = guest.Close() })
	defer stopWatching()

	frames, err := guest.OpenTunnel()
	if err != nil {
		return n.instance.ConnectionLost(fmt.Errorf("connecting the guest's network: %w", err))
	}
	n.serve(frames)
	return nil
}

// serve runs the stack until its link closes. The stack outlives the instance's context, because the
// guest may need its network while it shuts down.
func (n *Network) serve(frames io.ReadWriteCloser) {
	n.serving.Go(func() {
		err := n.stack.Serve(context.Background(), frames)
		_ = n.instance.ConnectionLost(fmt.Errorf("the network stack ended: %w", err))
	})
}

// Wait returns when the stack has ended, which it does once the guest is gone.
func (n *Network) Wait() { n.serving.Wait() }

// Filtered reports whether the host filters the guest's traffic.
func (n *Network) Filtered() bool { return n.stack != nil }

// Enforce replaces the rules and secrets of the stack. It cuts the connections that the new rules do not allow.
func (n *Network) Enforce(sandbox *config.Sandbox, secrets secret.Values, denied []netrule.Denial) {
	if n.stack != nil {
		n.stack.Update(stackSettings(sandbox, secrets, denied))
	}
}

// Refusals returns how many connections and lookups the host has refused.
func (n *Network) Refusals() int64 {
	if n.stack == nil {
		return 0
	}
	return n.stack.Ledger.Refusals()
}

// Destinations returns the destinations that the guest reached, followed by the destinations that were refused.
//
// Traffic that the guest's own firewall refused never reached the host, so Destinations asks the guest to list that
// traffic, by running a command with asRoot. If the guest hangs or lies, only the guest's part of the result is missing
// or wrong. The entries that the host recorded are not affected.
func (n *Network) Destinations(ctx context.Context, asRoot transfer.ExecFunc) []egress.Entry {
	const timeout = 5 * time.Second
	if n.stack == nil {
		return nil
	}
	entries := n.stack.Ledger.Entries()
	hasOwnFirewall := n.spec.Capabilities().HasKernel
	if n.instance.Ending() || !hasOwnFirewall {
		return entries
	}

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	const listScript = "nft --json --numeric-protocol list table inet vivarium"
	addRefusals := func(listing io.Reader) error {
		entries = append(entries, n.stack.RefusedInGuest(listing)...)
		return nil
	}
	_ = asRoot.Receive(ctx, nil, addRefusals, listScript) // The script needs no input.
	return entries
}

// RefusedRules returns the entries to add to an `allow` list so that the guest can reach the refused destinations.
// Like [Network.Destinations], it uses asRoot to ask the guest what its own firewall has refused.
func (n *Network) RefusedRules(ctx context.Context, asRoot transfer.ExecFunc) []string {
	var rules []string
	for _, destination := range n.Destinations(ctx, asRoot) {
		needsAllowEntry := destination.Setting == netrule.AllowSetting
		if needsAllowEntry && !slices.Contains(rules, destination.Rule) {
			rules = append(rules, destination.Rule)
		}
	}
	return rules
}
