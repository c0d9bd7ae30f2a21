package netrule

import (
	"net/netip"
	"slices"
)

// decidePing returns the verdict on an ICMP echo request. A ping has no port, so a rule in the allow list covers pings
// no matter which ports the rule names. A rule in allow_private, however, opens only the ports that it names, so no
// ping reaches a private address.
func (p Policy) decidePing(d Destination, local []netip.Prefix) Verdict {
	// Until a name has been looked up, there is no address to check. The caller asks again once it has the address.
	verdict := Verdict{Allowed: true, Reason: "the name may be looked up"}
	awaitsLookup := d.Name != "" && !d.Addr.IsValid()
	if !awaitsLookup {
		verdict = ClassifyAddr(d.Addr, local)
	}
	if !verdict.Allowed {
		return withResolvedAddr(verdict, d)
	}
	if !p.Allowlist {
		return verdict
	}

	isListed := slices.ContainsFunc(p.Allow, func(r Rule) bool {
		if d.Name != "" {
			return r.HasName(d.Name)
		}
		return r.Prefix.Contains(d.Addr)
	})
	if !isListed {
		return notListed
	}
	return listed
}
