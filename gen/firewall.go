package gen

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy"
)

// A firewallView is the policy that every rule format spells out. It holds
// addresses and fixed words, and no text of the user's.
type firewallView struct {
	Resolver        *netip.AddrPort
	Exempt, Refused []policy.Range
	Docker, IPv6    bool
}

func addFirewall(files Files, s *config.Sandbox) error {
	view := firewallView{Resolver: &policy.Resolver, Refused: policy.Private()}
	if s.Network.Mode == config.NoNetwork {
		view = firewallView{Refused: []policy.Range{
			{Prefix: netip.PrefixFrom(netip.IPv4Unspecified(), 0), Why: "no network"},
			{Prefix: netip.PrefixFrom(netip.IPv6Unspecified(), 0), Why: "no network"},
		}}
	}
	if s.Docker != nil {
		view.Docker = true
		view.Exempt = append(view.Exempt, policy.Range{Prefix: s.Docker.Subnet, Why: "Docker"})
	}
	return errors.Join(
		render(files, NftablesFile, NftablesFile, view),
		render(files, iptablesFile, iptablesFile, view.family(false)),
		render(files, ip6tablesFile, iptablesFile, view.family(true)),
	)
}

// family returns the part of the policy that concerns one version of IP.
func (v firewallView) family(ipv6 bool) firewallView {
	foreign := func(r policy.Range) bool { return r.Prefix.Addr().Is6() != ipv6 }
	v.IPv6 = ipv6
	v.Exempt = slices.DeleteFunc(slices.Clone(v.Exempt), foreign)
	v.Refused = slices.DeleteFunc(slices.Clone(v.Refused), foreign)
	if ipv6 {
		v.Resolver = nil
	}
	return v
}

func nftFamily(prefix netip.Prefix) string {
	if prefix.Addr().Is6() {
		return "ip6"
	}
	return "ip"
}
