package egress

import (
	"encoding/json"
	"io"
	"strconv"
	"strings"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// RefusedInGuest returns the destinations that the guest's own firewall has refused, and that the host therefore never
// saw. The firewall collects those destinations in nftables sets, and listing is nft's JSON output for the sets.
// Each entry has the reason that the host would have given. A destination is left out if the host would allow it.
func (s *Stack) RefusedInGuest(listing io.Reader) []Entry {
	const maxListingSize = 1 << 20
	var table struct {
		Nftables []struct {
			Set struct {
				Elem []struct{ Concat [3]json.RawMessage }
			}
		}
	}
	// The error is ignored, because each element that was decoded is checked below.
	_ = json.NewDecoder(io.LimitReader(listing, maxListingSize)).Decode(&table)

	var refused Ledger
	for _, object := range table.Nftables {
		for _, element := range object.Set.Elem {
			d, ok := parseSetElement(element.Concat)
			if !ok {
				continue
			}
			verdict := s.decide(d)
			if !verdict.Allowed {
				verdict.Reason += " (stopped by the guest's own rules)"
				refused.Add(d, verdict)
			}
		}
	}
	return refused.Entries()
}

// parseSetElement parses an element of an nft set, whose fields are a protocol, an address and a port.
func parseSetElement(fields [3]json.RawMessage) (netrule.Destination, bool) {
	protocol := strings.Trim(string(fields[0]), `"`)
	d := netrule.Destination{UDP: protocol == "udp" || protocol == strconv.Itoa(syscall.IPPROTO_UDP)}
	if err := json.Unmarshal(fields[1], &d.Addr); err != nil {
		return d, false
	}
	if err := json.Unmarshal(fields[2], &d.Port); err != nil {
		return d, false
	}
	return d, d.Addr.IsValid() && d.Addr.Zone() == ""
}
