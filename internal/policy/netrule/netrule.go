// Package netrule decides which network destinations a guest may reach. It does no I/O. The host's network stack asks
// this package for verdicts, and the generator of firewall rules reads the same tables, so the stack and the firewall
// cannot drift apart.
package netrule

import (
	"net/netip"
	"slices"
)

// The addresses on the guest's link. They are the same in every sandbox, because each sandbox has its own network
// stack.
var (
	Guest4   = netip.MustParsePrefix("10.0.2.15/24")
	Gateway4 = netip.MustParseAddr("10.0.2.2")
	Guest6   = netip.MustParsePrefix("fd76:6976::15/64")
	Gateway6 = netip.MustParseAddr("fd76:6976::2")
	Resolver = netip.MustParseAddrPort("10.0.2.3:53")
	// Aliases is the range of made-up addresses that the guest's DNS server gives out in place of real addresses. When the
	// guest connects to an alias, the host knows which name the guest meant. The host never dials an alias.
	Aliases = netip.MustParsePrefix("198.18.0.0/15")
)

// MTU is the maximum packet size on the guest's link. The packets never cross a physical network, and large packets
// cost the hypervisor less per byte.
const MTU = 65520

// A Range is a block of addresses that is not part of the internet.
type Range struct {
	Prefix netip.Prefix
	// Why says what the block is used for, or why it is refused.
	Why string
}

// privateRanges lists the ranges that a guest cannot reach without a grant, which is a rule in allow_private.
var privateRanges = []Range{
	{netip.MustParsePrefix("0.0.0.0/8"), "this network"},
	{netip.MustParsePrefix("10.0.0.0/8"), "private network"},
	{netip.MustParsePrefix("100.64.0.0/10"), "carrier-grade NAT and overlay VPNs"},
	{netip.MustParsePrefix("127.0.0.0/8"), "loopback"},
	{netip.MustParsePrefix("168.63.129.16/32"), "Azure's host services"},
	{netip.MustParsePrefix("169.254.0.0/16"), "link-local and cloud metadata"},
	{netip.MustParsePrefix("172.16.0.0/12"), "private network"},
	{netip.MustParsePrefix("192.0.0.0/24"), "protocol assignments"},
	{netip.MustParsePrefix("192.0.2.0/24"), "documentation"},
	{netip.MustParsePrefix("192.88.99.0/24"), "6to4 relays"},
	{netip.MustParsePrefix("192.168.0.0/16"), "private network"},
	{netip.MustParsePrefix("198.18.0.0/15"), "benchmarking"},
	{netip.MustParsePrefix("224.0.0.0/4"), "multicast"},
	{netip.MustParsePrefix("240.0.0.0/4"), "reserved and broadcast"},
	// Only 2000::/3 is global unicast. ::/3 contains the IPv4-mapped and NAT64 addresses, so a guest cannot use those
	// forms to bypass the IPv4 ranges above.
	{netip.MustParsePrefix("::/3"), "loopback and embedded IPv4"},
	{netip.MustParsePrefix("2001::/23"), "protocol assignments and Teredo"},
	{netip.MustParsePrefix("2002::/16"), "6to4"},
	{netip.MustParsePrefix("4000::/2"), "reserved"},
	{netip.MustParsePrefix("8000::/1"), "unique local, link-local and multicast"},
}

// Private returns the ranges that a guest cannot reach without a grant, in ascending order.
func Private() []Range { return slices.Clone(privateRanges) }

// Ungrantable returns the ranges that no address in allow_private can open. A range is listed for one of three reasons:
//
//   - It is another way to write the host's address or an IPv4 address, as loopback and NAT64 addresses are.
//   - It belongs to vivarium's network stack, as the guest's link and the [Aliases] do.
//   - Its addresses do not name a single destination, as with multicast.
func Ungrantable() []Range {
	ranges := []Range{
		{Guest4.Masked(), "the guest's link"},
		{Guest6.Masked(), "the guest's link"},
	}
	prefixes := []string{
		"0.0.0.0/8", "127.0.0.0/8", "198.18.0.0/15", "224.0.0.0/4", "240.0.0.0/4",
		"::/3", "fe80::/10", "ff00::/8",
	}
	for _, prefix := range prefixes {
		ranges = append(ranges, Range{netip.MustParsePrefix(prefix), "cannot be granted"})
	}
	return ranges
}

var ungrantableRanges = Ungrantable()

// isGrantable reports whether an address lies outside all the [Ungrantable] ranges.
func isGrantable(addr netip.Addr) bool {
	addr = addr.WithZone("")
	return !slices.ContainsFunc(ungrantableRanges, func(r Range) bool { return r.Prefix.Contains(addr) })
}

// A Verdict says whether the guest may reach a destination, and why.
type Verdict struct {
	Allowed bool
	Reason  string
	// Private is true if the destination is allowed only because of a rule in allow_private.
	Private bool
	// Setting names the setting to which the user could add a rule that allows the destination. It is empty if no rule can
	// allow the destination.
	Setting string
}

// ClassifyAddr allows an address if it is on the internet, and refuses it otherwise. local holds the host's own
// addresses and on-link prefixes, which are refused too. The [Private] ranges alone would miss the host's networks in
// IPv6, where a LAN often has global addresses.
func ClassifyAddr(addr netip.Addr, local []netip.Prefix) Verdict {
	if !addr.IsValid() {
		return Verdict{Reason: "not an address"}
	}

	// Prefix.Contains is always false for an address that has a zone.
	addr = addr.WithZone("")
	for _, r := range privateRanges {
		if r.Prefix.Contains(addr) {
			return Verdict{Reason: r.Why + " (" + r.Prefix.String() + ")"}
		}
	}
	for _, prefix := range local {
		if prefix.Contains(addr) {
			return Verdict{Reason: "the host's own network (" + prefix.Masked().String() + ")"}
		}
	}
	return Verdict{Allowed: true, Reason: "internet"}
}
