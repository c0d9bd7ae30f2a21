package gen

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/firewall"
)

// A firewallView is the data for the nftables and iptables templates.
type firewallView struct {
	Lines        firewall.Rules
	Docker, IPv6 bool
}

// addFirewall adds the guest's firewall rules, in the formats of nftables, iptables and ip6tables.
func addFirewall(files Files, s *config.Sandbox) error {
	view := firewallView{Lines: firewall.For(s), Docker: s.Docker != nil}
	ipv4View, ipv6View := view.family(false), view.family(true)
	return errors.Join(
		render(files, NftablesFile, NftablesFile, view),
		render(files, iptablesFile, iptablesFile, ipv4View),
		render(files, ip6tablesFile, iptablesFile, ipv6View), // Both versions of IP use the same template.
	)
}

// family returns a copy of the view that has only the lines for one version of IP.
func (v firewallView) family(ipv6 bool) firewallView {
	v.IPv6 = ipv6
	v.Lines = slices.DeleteFunc(slices.Clone(v.Lines), func(l firewall.Line) bool { return l.Prefix.Addr().Is6() != ipv6 })
	return v
}

// nftFamily returns the nftables keyword for the IP version of a prefix.
func nftFamily(prefix netip.Prefix) string {
	if prefix.Addr().Is6() {
		return "ip6"
	}
	return "ip"
}
