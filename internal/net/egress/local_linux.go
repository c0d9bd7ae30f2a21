package egress

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// hostPrefixes returns the host's own addresses and the prefixes on its links.
func hostPrefixes() ([]netip.Prefix, error) {
	const maxRetries = 5
	for retries := 0; ; retries++ {
		prefixes, err := readPrefixes()
		// A netlink dump is interrupted if the addresses or routes change while they are being read.
		if !errors.Is(err, netlink.ErrDumpInterrupted) || retries == maxRetries {
			return prefixes, err
		}
	}
}

func readPrefixes() ([]netip.Prefix, error) {
	var allLinks netlink.Link // To netlink, a nil link means every link.
	addrs, err := netlink.AddrList(allLinks, netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	var prefixes []netip.Prefix
	for _, addr := range addrs {
		prefixes = append(prefixes, toPrefix(addr.IPNet), toPrefix(addr.Peer))
	}

	// An address from DHCPv6 is a /128, so only a route says which addresses are on its link.
	routes, err := netlink.RouteList(allLinks, netlink.FAMILY_V6)
	if err != nil {
		return nil, err
	}
	for _, route := range routes {
		// Skip routes that are wider than a /48, the usual prefix of one site. A VPN uses such routes to send the whole
		// internet down its link, and the whole internet would then count as the host's own network.
		const sitePrefixBits = 48
		prefix := toPrefix(route.Dst)
		onLink := route.Gw == nil && len(route.MultiPath) == 0
		if onLink && prefix.Bits() >= sitePrefixBits {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes, nil
}

// toPrefix converts a network to a prefix. For nil, it returns the zero prefix, which contains no address.
func toPrefix(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	addr, _ := netip.AddrFromSlice(network.IP)
	bits, _ := network.Mask.Size()
	return netip.PrefixFrom(addr.Unmap(), bits)
}
