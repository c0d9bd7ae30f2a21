package gen

import (
	"encoding/binary"
	"net/netip"

	"github.com/vivarium-sandbox/vivarium/config"
)

// A daemonConfig is the content of Docker's daemon.json.
type daemonConfig struct {
	Bridge netip.Prefix  `json:"bip"`
	Pools  []addressPool `json:"default-address-pools"`
}

type addressPool struct {
	Base netip.Prefix `json:"base"`
	Size int          `json:"size"`
}

// addDocker adds a daemon.json that makes Docker create all its networks inside the sandbox's Docker subnet, because
// the guest's firewall accepts traffic to that subnet. The default bridge takes the first quarter of the subnet, and
// the address pools take the rest.
func addDocker(files Files, s *config.Sandbox) error {
	if s.Docker == nil {
		return nil
	}

	subnet := s.Docker.Subnet
	halfBits := subnet.Bits() + 1
	quarterBits := subnet.Bits() + 2
	// Each network is a /24, but at most a sixteenth of the subnet, so that the pools hold at least twelve networks.
	networkBits := max(24, subnet.Bits()+4)

	return renderJSON(files, DockerFile, daemonConfig{
		Bridge: netip.PrefixFrom(subnet.Addr().Next(), quarterBits), // Docker wants the bridge's own address here.
		Pools: []addressPool{
			// Three quarters are not one prefix, so the pools are the second quarter and the second half.
			{Base: netip.PrefixFrom(quarterStart(subnet, 1), quarterBits), Size: networkBits},
			{Base: netip.PrefixFrom(quarterStart(subnet, 2), halfBits), Size: networkBits},
		},
	})
}

// quarterStart returns the first address of quarter n of an IPv4 subnet, counting from 0.
func quarterStart(subnet netip.Prefix, n uint32) netip.Addr {
	addr := subnet.Addr().As4()
	hostBits := 32 - subnet.Bits()
	quarterSize := uint32(1) << (hostBits - 2)
	binary.BigEndian.PutUint32(addr[:], binary.BigEndian.Uint32(addr[:])+n*quarterSize)
	return netip.AddrFrom4(addr)
}
