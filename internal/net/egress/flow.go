package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

var errRefused = errors.New("refused by the policy")

// A flow is one TCP connection of the guest, the UDP datagrams between two ports, or one ping.
type flow struct {
	*Stack
	// Destination has a Name and no Addr if the guest addressed the flow to an alias, which is a made-up address that
	// stands for that name; see [aliasTable].
	netrule.Destination

	// ctx is cancelled to cut the flow off.
	ctx    context.Context
	cancel context.CancelFunc
	// dialled lists the real addresses that the flow has been routed to. It is guarded by the Stack's mutex.
	dialled []netip.Addr
	// uninspected means that the flow's bytes are relayed without being parsed as HTTP requests. It is guarded by the
	// Stack's mutex.
	uninspected bool
	// upgrade is the last request that asked to switch to another protocol, or nil. It is guarded by the Stack's mutex.
	upgrade *netrule.Request
	// slots is the Stack's semaphore in which the flow holds a token.
	slots chan struct{}
}

// newFlow checks a new flow against the policy, as far as that is possible without a DNS lookup. It records a refusal
// and returns nil if the flow is refused. Otherwise the caller must close the flow.
func (s *Stack) newFlow(ctx context.Context, to netrule.Destination) *flow {
	f := &flow{Stack: s, Destination: s.resolveAlias(to)}
	switch {
	case f.isDNS():
		f.slots = s.dnsSlots
	case f.UDP:
		f.slots = s.udpSlots
	case f.Ping:
		f.slots = s.pingSlots
	default:
		f.slots = s.tcpSlots
	}

	// Update stores new settings, and then takes this lock to check every open flow again. So either the check below uses
	// the new settings, or Update finds the flow in s.flows.
	s.mu.Lock()
	defer s.mu.Unlock()
	verdict := s.decideNewFlow(f.Destination)
	if !verdict.Allowed {
		s.record(f.Destination, verdict)
		return nil
	}
	select {
	case f.slots <- struct{}{}:
	default:
		s.record(f.Destination, netrule.Verdict{Reason: "too many connections"})
		return nil
	}

	f.ctx, f.cancel = context.WithCancel(ctx)
	s.flows[f] = true
	return f
}

// resolveAlias returns a destination with a name in place of its address, if the address is the alias of a name.
func (s *Stack) resolveAlias(to netrule.Destination) netrule.Destination {
	if name := s.aliases.nameOf(to.Addr); name != "" {
		to.Name = name
		to.Addr = netip.Addr{}
	}
	return to
}

// decideNewFlow is like decide, but also refuses UDP and pings if they would have to go through the host's proxy, which
// carries only TCP.
func (s *Stack) decideNewFlow(d netrule.Destination) netrule.Verdict {
	verdict := s.decide(d)
	switch {
	case !verdict.Allowed:
		return verdict
	case d.UDP && !verdict.Private && s.proxy.choose(d) != nil: // The host reaches a private address directly.
		return netrule.Verdict{Reason: "UDP cannot go through the host's proxy"}
	case d.Ping && s.proxy.choose(d) != nil:
		return netrule.Verdict{Reason: "ping cannot go through the host's proxy"}
	default:
		return verdict
	}
}

// findRefusal checks an open flow, and each address that it has dialled, against the current policy, and returns the
// first refusal. The caller holds the Stack's mutex.
func (f *flow) findRefusal() (refusal netrule.Verdict, refused bool) {
	for _, addr := range append([]netip.Addr{f.Addr}, f.dialled...) {
		verdict := f.decideAt(addr)
		if !verdict.Allowed {
			return verdict, true
		}
	}
	if f.violatesRequestRules() {
		return netrule.Verdict{Allowed: false}, true
	}
	return netrule.Verdict{}, false
}

// decideAt returns the policy's verdict on reaching the flow's destination at a particular address.
func (f *flow) decideAt(addr netip.Addr) netrule.Verdict {
	d := f.Destination
	d.Addr = addr
	return f.decide(d)
}

// close cuts the flow off, and frees its slot.
func (f *flow) close() {
	f.cancel()
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.flows, f)
	<-f.slots
}

// isDNS reports whether the flow is addressed to the Stack's own DNS server.
func (f *flow) isDNS() bool { return netip.AddrPortFrom(f.Addr, f.Port) == netrule.Resolver }

// hostPort returns the flow's destination as "host:port", with the name if the flow has one.
func (f *flow) hostPort() string {
	if f.Name == "" {
		return netip.AddrPortFrom(f.Addr, f.Port).String()
	}
	return net.JoinHostPort(f.Name, strconv.Itoa(int(f.Port)))
}

// checkName reports whether requested is the name that the guest connected to, and records a refusal if not. requested
// is the name that the guest has sent to the server, and field says where, such as "SNI" or "Host".
func (f *flow) checkName(requested, field string) bool {
	name, valid := netrule.CleanName(requested)
	if valid && name == f.Name {
		return true
	}
	const maxQuoted = 100
	quoted := requested[:min(len(requested), maxQuoted)]
	f.record(f.Destination, netrule.Verdict{Reason: fmt.Sprintf("its %s is %q", field, quoted)})
	return false
}
