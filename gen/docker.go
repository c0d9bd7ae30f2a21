package gen

import (
	"encoding/binary"
	"net/netip"

	"github.com/vivarium-sandbox/vivarium/config"
)

type daemonConfig struct {
	Bridge netip.Prefix  `json:"bip"`
	Pools  []addressPool `json:"default-address-pools"`
}

type addressPool struct {
	Base netip.Prefix `json:"base"`
	Size int          `json:"size"`
}

// addDocker pins every network that Docker makes inside the subnet that the
// firewall exempts. The default bridge takes the first quarter, and the pools
// the rest.
func addDocker(files Files, s *config.Sandbox) error {
	if s.Docker == nil {
		return nil
	}
	subnet := s.Docker.Subnet
	first, bits := subnet.Addr().As4(), subnet.Bits()
	quarter := func(n uint32, bits int) netip.Prefix {
		var addr [4]byte
		binary.BigEndian.PutUint32(addr[:], binary.BigEndian.Uint32(first[:])+n<<(30-subnet.Bits()))
		return netip.PrefixFrom(netip.AddrFrom4(addr), bits)
	}
	// Networks are /24, or smaller where that would leave fewer than twelve.
	size := max(24, bits+4)
	return renderJSON(files, DockerFile, daemonConfig{
		Bridge: netip.PrefixFrom(subnet.Addr().Next(), bits+2),
		Pools:  []addressPool{{quarter(1, bits+2), size}, {quarter(2, bits+1), size}},
	})
}
