package policy

import (
	"net/netip"
	"testing"
)

func TestJudge(t *testing.T) {
	local := []netip.Prefix{netip.MustParsePrefix("203.0.113.7/24"), netip.MustParsePrefix("2001:db8:1::7/64"), {}}
	for address, want := range map[string]bool{
		"1.1.1.1": true, "9.255.255.255": true, "11.0.0.0": true, "172.32.0.0": true, "198.51.100.1": true, "2606:4700::1": true, "2001:db8:2::1": true,
		"0.0.0.0": false, "10.0.2.2": false, "100.64.0.1": false, "127.0.0.1": false, "169.254.169.254": false, "172.31.255.255": false,
		"192.168.0.1": false, "198.19.0.1": false, "224.0.0.251": false, "255.255.255.255": false,
		"::": false, "::1": false, "::ffff:10.0.0.1": false, "64:ff9b::a00:1": false, "2002:a00:1::": false, "2001::1": false,
		"fd00::1": false, "fe80::1%eth0": false, "ff02::1": false,
		"203.0.113.200": false, "2001:db8:1::99": false,
	} {
		if got := Judge(netip.MustParseAddr(address), local); got.Allowed != want || got.Reason == "" {
			t.Errorf("%s: %+v", address, got)
		}
	}
	if Judge(netip.Addr{}, nil).Allowed {
		t.Error("the zero address is allowed")
	}
}
