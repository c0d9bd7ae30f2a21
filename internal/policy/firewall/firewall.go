// Package firewall turns a sandbox's network settings into the rules of the firewall inside its guest. That firewall
// is a second line of defence, behind the host's own filter.
//
// The rules have two encodings. Package gen writes them as text, which `vivarium plan` shows. [Rules.Netlink] encodes
// them as netlink messages, which a guest loads.
package firewall

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// Rules are the lines of a guest's firewall. They are checked in order, and the first match decides. A packet that
// matches no line is accepted. Rules hold only addresses, ports and fixed words, so a configuration cannot inject text
// into the firewall.
type Rules []Line

// For returns the rules for a sandbox.
func For(s *config.Sandbox) Rules {
	var rules Rules
	if s.Docker != nil {
		rules.accept(s.Docker.Subnet, nil, "Docker")
	}

	network := s.Network
	switch {
	case network.Filtered():
		rules.addPolicy(netrule.New(network.Mode == config.Allowlist, network.Allow, network.AllowPrivate))
	case network.Mode == config.NoNetwork:
		rules.rejectAll("no network")
	}
	return rules
}

// A Line accepts or rejects the packets that are sent to a range of addresses.
type Line struct {
	netrule.Range
	// Ports, if it is not nil, restricts the line to TCP and UDP packets for these ports.
	Ports *netrule.Ports
	// Ping restricts the line to ICMP echo requests.
	Ping   bool
	Accept bool
}

// PortList formats the line's ports, with separator between the first and last port of a range. l.Ports must not be
// nil.
func (l Line) PortList(separator string) string {
	ports := *l.Ports
	switch {
	case ports == netrule.Ports{}: // The zero value stands for the web's two ports.
		return "80,443"
	case ports.First == ports.Last:
		return fmt.Sprint(ports.First)
	default:
		return fmt.Sprint(ports.First, separator, ports.Last)
	}
}

// accept adds a line that accepts packets to prefix. If ports is nil, the line matches every port and protocol.
func (rules *Rules) accept(prefix netip.Prefix, ports *netrule.Ports, why string) {
	*rules = append(*rules, Line{Range: netrule.Range{Prefix: prefix, Why: why}, Ports: ports, Accept: true})
}

// acceptPing adds a line that accepts ICMP echo requests to prefix.
func (rules *Rules) acceptPing(prefix netip.Prefix, why string) {
	*rules = append(*rules, Line{Range: netrule.Range{Prefix: prefix, Why: why}, Ping: true, Accept: true})
}

// reject adds a line that rejects every packet to a range.
func (rules *Rules) reject(r netrule.Range) {
	*rules = append(*rules, Line{Range: r})
}

// rejectAll adds the lines that reject every IPv4 and IPv6 packet that no earlier line has matched.
func (rules *Rules) rejectAll(why string) {
	rules.reject(netrule.Range{Prefix: netip.PrefixFrom(netip.IPv4Unspecified(), 0), Why: why})
	rules.reject(netrule.Range{Prefix: netip.PrefixFrom(netip.IPv6Unspecified(), 0), Why: why})
}

func singleAddress(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// addPolicy adds lines that decide as [netrule.Policy.Decide] does for addresses. Rules for a DNS name are left out,
// because the guest's firewall sees only addresses. The guest reaches such a name at a made-up address in
// [netrule.Aliases], which the firewall accepts and the host then checks.
func (rules *Rules) addPolicy(p netrule.Policy) {
	dnsPort := netrule.Resolver.Port()
	rules.accept(singleAddress(netrule.Resolver.Addr()), &netrule.Ports{First: dnsPort, Last: dnsPort}, "DNS")
	rules.accept(netrule.Aliases, nil, "stand-ins for names, which the host judges")

	rules.addGrants(p.Private)
	for _, private := range netrule.Private() {
		if private.Prefix != netrule.Aliases { // That range was accepted above.
			rules.reject(private)
		}
	}

	for _, r := range p.Allow {
		if r.Prefix.IsValid() { // A rule for a name has no prefix.
			rules.accept(r.Prefix, &r.Ports, "allowed")
			rules.acceptPing(r.Prefix, "allowed")
		}
	}
	if p.Allowlist {
		rules.rejectAll("not allowed")
	}
}

// addGrants adds a line for each grant that opens a port of the host or a private range. A grant is a rule in
// allow_private.
func (rules *Rules) addGrants(grants []netrule.Rule) {
	var rangeGrants []netrule.Rule
	for _, grant := range grants {
		switch {
		case grant.Name == netrule.Host:
			rules.accept(singleAddress(netrule.Gateway4), &grant.Ports, "the host, granted")
		case grant.Prefix.IsValid():
			rangeGrants = append(rangeGrants, grant)
		}
	}

	// A wide grant, such as 10.0.0.0/8, may include addresses that must stay closed, such as the guest's own link. The
	// first match decides, so those addresses are rejected before the grant is accepted.
	for _, ungrantable := range netrule.Ungrantable() {
		overlaps := func(grant netrule.Rule) bool { return grant.Prefix.Overlaps(ungrantable.Prefix) }
		if slices.ContainsFunc(rangeGrants, overlaps) {
			rules.reject(ungrantable)
		}
	}
	for _, grant := range rangeGrants {
		rules.accept(grant.Prefix, &grant.Ports, "granted")
	}
}
