package egress

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
)

// localNetworks are the host's own addresses and the prefixes on its links. They
// change when a laptop joins a network, so they are read again every second.
type localNetworks struct {
	mu       sync.Mutex
	read     time.Time
	prefixes []netip.Prefix
}

func (l *localNetworks) current() ([]netip.Prefix, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.read) < time.Second {
		return l.prefixes, nil
	}
	prefixes, err := hostPrefixes()
	for tries := 0; errors.Is(err, netlink.ErrDumpInterrupted) && tries < 5; tries++ { // they changed as they were read
		prefixes, err = hostPrefixes()
	}
	if err == nil {
		l.prefixes, l.read = prefixes, time.Now()
	}
	return prefixes, err
}

func hostPrefixes() ([]netip.Prefix, error) {
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	var prefixes []netip.Prefix
	for _, addr := range addrs {
		prefixes = append(prefixes, toPrefix(addr.IPNet), toPrefix(addr.Peer))
	}
	// An address from DHCPv6 is a /128, and only a route says what is on its link.
	routes, err := netlink.RouteList(nil, netlink.FAMILY_V6)
	for _, route := range routes {
		// A VPN sends the whole internet down a link by routes wider than a site.
		const site = 48
		if prefix := toPrefix(route.Dst); route.Gw == nil && len(route.MultiPath) == 0 && prefix.Bits() >= site {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes, err
}

// toPrefix returns, for nil, the prefix that contains nothing.
func toPrefix(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	addr, _ := netip.AddrFromSlice(network.IP)
	bits, _ := network.Mask.Size()
	return netip.PrefixFrom(addr.Unmap(), bits)
}
