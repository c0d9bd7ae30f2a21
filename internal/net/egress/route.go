package egress

import (
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// A route says how to reach a destination that the policy allows: directly at addresses that were checked, or through
// the host's proxy.
type route struct {
	addrs []netip.Addr
	// proxy is nil for a direct route.
	proxy   *url.URL
	verdict netrule.Verdict
}

// findRoute looks up the flow's name, if it has one, and checks the addresses against the policy. If the destination is
// refused, findRoute records the refusal and returns errRefused.
func (f *flow) findRoute() (route, error) {
	r := route{proxy: f.proxy.choose(f.Destination)}
	candidates := []netip.Addr{f.Addr}
	var lookupErr error
	if f.Name != "" {
		candidates, lookupErr = f.resolver.lookUp(f.Name, r.proxy != nil)
	}

	// Stack.Update stores new settings, and then takes this lock to check every dialled address again. So either the check
	// below uses the new settings, or Update finds the addresses in f.dialled.
	f.mu.Lock()
	defer f.mu.Unlock()
	if lookupErr != nil {
		r.verdict = f.decideUnresolved(r.proxy != nil)
	} else {
		r = f.selectAddresses(r, candidates)
	}
	if !r.verdict.Allowed {
		f.record(f.Destination, r.verdict)
		return r, errRefused
	}
	for _, addr := range r.addrs {
		if !slices.Contains(f.dialled, addr) {
			f.dialled = append(f.dialled, addr)
		}
	}

	switch {
	case r.proxy != nil:
		r.verdict.Reason = "through the host's proxy"
	case f.Name == "" && f.Addr == netrule.Gateway4: // To the guest, this address stands for the host itself.
		r.addrs = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	}
	return r, nil
}

// decideUnresolved returns the verdict on a name that the host cannot resolve. Only a proxy can reach such a name. If
// the name looks internal, it must also be in allow_private, because the proxy might resolve it to a private address
// and the host could not check that address.
func (f *flow) decideUnresolved(proxied bool) netrule.Verdict {
	verdict := f.decide(f.Destination)
	if !verdict.Allowed {
		return verdict
	}
	lacksPrivateGrant := looksInternal(f.Name) && !verdict.Private
	if !proxied || lacksPrivateGrant {
		return netrule.Verdict{Reason: "the host cannot resolve it"}
	}
	return verdict
}

// selectAddresses returns r with the candidates that the flow may use, and with the verdict on the route as a whole. A
// route never mixes private and public addresses. If the policy allows any private candidate, the public candidates are
// dropped. r must have no verdict yet, and so starts out as public.
func (f *flow) selectAddresses(r route, candidates []netip.Addr) route {
	var refusal netrule.Verdict
	for _, addr := range candidates {
		verdict := f.decideAt(addr)
		switch {
		case !verdict.Allowed:
			refusal = verdict
		case verdict.Private == r.verdict.Private: // The address is of the same kind as those selected so far.
			r.verdict = verdict
			r.addrs = append(r.addrs, addr)
		case verdict.Private: // The first private address replaces the public ones.
			r.verdict = verdict
			r.addrs = []netip.Addr{addr}
		}
	}

	someAllowed := len(r.addrs) > 0
	someRefused := refusal.Reason != ""
	switch {
	case someAllowed && r.verdict.Private:
		r.proxy = nil // The host reaches its own networks directly.
	case someRefused && !someAllowed:
		r.verdict = refusal
	case someRefused && r.proxy != nil:
		// With a proxy, one refused address refuses the whole name, because the proxy might pick that address.
		r.verdict = refusal
	}
	return r
}

var internalTopLevelDomains = []string{
	"localhost", "local", "localdomain", "internal", "intranet", "corp", "lan", "home", "arpa",
}

// looksInternal reports whether a proxy would be likely to resolve a name to the proxy's own machine or network.
func looksInternal(name string) bool {
	lastLabel := name[strings.LastIndexByte(name, '.')+1:]
	hasNoDot := lastLabel == name
	return hasNoDot || slices.Contains(internalTopLevelDomains, lastLabel)
}

// proxiesRequests reports whether plain HTTP to port is sent to the route's proxy as requests rather than through a
// tunnel. Most proxies refuse a tunnel to port 80.
func (r route) proxiesRequests(port uint16) bool {
	return r.proxy != nil && port == 80 && !isSOCKS(r.proxy)
}
