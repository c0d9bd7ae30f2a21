package netrule

import (
	"cmp"
	"net/netip"
	"slices"
)

// A Policy says what one sandbox may reach. A rule in allow_private is also called a grant.
type Policy struct {
	// Allowlist is true if the guest may reach only the parts of the internet that Allow lists.
	Allowlist bool
	// Allow holds the rules of the setting allow, and Private holds the rules of allow_private.
	Allow, Private []Rule
	// Denied holds the names that the user has denied while the guest runs. It overrides Allow and Private.
	Denied []Denial
	// Blocked holds the ranges of addresses that an API client closed when it created the sandbox. It overrides Allow and
	// Private.
	Blocked []netip.Prefix
}

// The names of the settings that hold a policy's two lists of rules.
const (
	AllowSetting   = "allow"
	PrivateSetting = "allow_private"
)

// New returns the policy for two lists of rules that have already been validated.
func New(allowlist bool, allow, private []string) Policy {
	return Policy{Allowlist: allowlist, Allow: ParseAll(allow), Private: ParseAll(private)}
}

// A Destination is something that a guest wants to reach.
type Destination struct {
	UDP bool
	// Ping is true for an ICMP echo request, which has no port.
	Ping bool
	// Name is set if the guest asked for the destination by name. In that case, Addr is an address that the host found
	// for the name, or the zero value before the lookup.
	Name string
	Addr netip.Addr
	Port uint16
}

// Rule returns a narrow rule that allows the destination, such as "example.com:8443". For port 80 or 443, the rule is
// just "example.com", which covers both ports. A rule for [Host], the machine on which vivarium runs, always names its
// port, as in "host:80".
func (d Destination) Rule() Rule {
	var rule Rule
	switch {
	case d.Name != "":
		rule.Name = d.Name
	case d.Addr == Gateway4: // The guest reaches the host at its gateway's address.
		rule.Name = Host
	default:
		rule.Prefix = netip.PrefixFrom(d.Addr, d.Addr.BitLen())
	}

	if !IsWebPort(d.Port) || rule.Name == Host {
		rule.Ports = Ports{First: d.Port, Last: d.Port}
	}
	return rule
}

// rulesFor returns the rules that cover a DNS name on a port. It skips the rules for [Host], which are for the machine
// on which vivarium runs, and not for a server with the DNS name "host".
func rulesFor(rules []Rule, name string, port uint16) []Rule {
	var found []Rule
	for _, r := range rules {
		if r.Ports.Has(port) && r.Name != Host && r.HasName(name) {
			found = append(found, r)
		}
	}
	return found
}

// matchesName reports whether any of the rules covers a DNS name on a port.
func matchesName(rules []Rule, name string, port uint16) bool {
	return rulesFor(rules, name, port) != nil
}

// matchesAddr reports whether any of the rules covers an address on a port.
func matchesAddr(rules []Rule, addr netip.Addr, port uint16) bool {
	return slices.ContainsFunc(rules, func(r Rule) bool {
		return r.Ports.Has(port) && r.Prefix.Contains(addr)
	})
}

// grantsHost reports whether allow_private opens a port of the host itself.
func (p Policy) grantsHost(port uint16) bool {
	return slices.ContainsFunc(p.Private, func(r Rule) bool { return r.Name == Host && r.Ports.Has(port) })
}

// HasName reports whether a rule in either of the policy's lists covers a DNS name, on any port.
func (p Policy) HasName(name string) bool {
	coversName := func(r Rule) bool { return r.Name != Host && r.HasName(name) }
	return slices.ContainsFunc(p.Allow, coversName) || slices.ContainsFunc(p.Private, coversName)
}

// IsPrivateName reports whether allow_private lists a DNS name, on any port.
func (p Policy) IsPrivateName(name string) bool {
	return slices.ContainsFunc(p.Private, func(r Rule) bool { return r.HasName(name) })
}

// A Denial is a rule for names that the user has denied while the guest runs.
type Denial struct {
	Rule Rule
	// Except holds the rules that the user has allowed since making this denial. They override the denial.
	Except []Rule
}

// Denies reports whether the user has denied a port of a name. For traffic that has no port, such as a ping, the caller
// passes port 0, which is treated as the default port 443.
func (p Policy) Denies(name string, port uint16) bool {
	port = cmp.Or(port, 443)
	return slices.ContainsFunc(p.Denied, func(d Denial) bool {
		return d.Rule.HasName(name) && d.Rule.Ports.Has(port) && !matchesName(d.Except, name, port)
	})
}

// The verdicts that several decisions share.
var (
	granted   = Verdict{Allowed: true, Private: true, Reason: "in " + PrivateSetting}
	listed    = Verdict{Allowed: true, Reason: "in " + AllowSetting}
	notListed = Verdict{Reason: "not in " + AllowSetting, Setting: AllowSetting}
)

// Denied is the verdict on a name that the user has denied.
var Denied = Verdict{Reason: "denied by the user"}

// Decide returns the verdict on a destination. local holds the host's own addresses and on-link prefixes, as for
// [ClassifyAddr].
func (p Policy) Decide(d Destination, local []netip.Prefix) Verdict {
	switch {
	case p.Denies(d.Name, d.Port):
		return Denied
	case slices.ContainsFunc(p.Blocked, func(blocked netip.Prefix) bool { return blocked.Contains(d.Addr.Unmap()) }):
		return Verdict{Reason: "blocked by the program that made the sandbox"}
	case d.Ping:
		return p.decidePing(d, local)
	case d.Name != "":
		return p.decideName(d, local)
	case d.Addr == Gateway4:
		return p.decideHost(d.Port)
	}
	const nameGranted = false // The destination has no name.
	return p.decideAddr(d, nameGranted, local)
}

// decideHost returns the verdict on a port of the host itself.
func (p Policy) decideHost(port uint16) Verdict {
	if p.grantsHost(port) {
		return granted
	}
	return Verdict{Reason: "the host", Setting: PrivateSetting}
}

// decideName returns the verdict on a destination that the guest asked for by name.
func (p Policy) decideName(d Destination, local []netip.Prefix) Verdict {
	if d.UDP {
		// One address often serves many names. Over TCP, the host checks which name the guest asks the server for, but it
		// cannot check that in UDP traffic such as QUIC.
		return Verdict{Reason: "only TCP goes by name"}
	}

	nameGranted := matchesName(p.Private, d.Name, d.Port)
	if p.Allowlist && !nameGranted && !matchesName(p.Allow, d.Name, d.Port) {
		return p.refuseName(d.Name)
	}
	if !d.Addr.IsValid() { // The name has not been looked up yet.
		return Verdict{Allowed: true, Private: nameGranted, Reason: "the name may be looked up"}
	}
	// A name that resolves to loopback leads to the host, so a rule for the host's port opens it too.
	if d.Addr.IsLoopback() && (nameGranted || p.grantsHost(d.Port)) {
		return granted
	}
	return p.decideAddr(d, nameGranted, local)
}

// refuseName returns the verdict on a name that no rule opens on the port in question.
func (p Policy) refuseName(name string) Verdict {
	limitsName := func(r Rule) bool { return r.IsRequestRule() && r.HasName(name) }
	switch {
	case slices.ContainsFunc(p.Allow, limitsName):
		// The verdict names no setting, so the user is neither asked nor advised to list the name. A plain rule for the name
		// would open the whole server, and so defeat the request rules that limit it.
		return Verdict{Reason: "its rules allow only some HTTP requests, and none on this port"}
	case p.HasName(name):
		return Verdict{Reason: "this port is not allowed", Setting: AllowSetting}
	}
	return notListed
}

// decideAddr returns the verdict on a destination's address. If the destination has a name, the name has already passed
// the allowlist, and nameGranted says whether allow_private lists the name.
func (p Policy) decideAddr(d Destination, nameGranted bool, local []netip.Prefix) Verdict {
	verdict := ClassifyAddr(d.Addr, local)
	isPublic := verdict.Allowed
	grantable := isGrantable(d.Addr)

	if grantable && (nameGranted || matchesAddr(p.Private, d.Addr, d.Port)) {
		verdict = granted
		verdict.Private = !isPublic // allow_private may also list an address that is public.
		return verdict
	}

	if !isPublic {
		// Suggest allow_private only if it would help. It cannot list a loopback address, but it can list a name that
		// resolves to one.
		if grantable || (d.Name != "" && d.Addr.IsLoopback()) {
			verdict.Setting = PrivateSetting
		}
		return withResolvedAddr(verdict, d)
	}

	if !p.Allowlist {
		return verdict
	}
	if d.Name != "" || matchesAddr(p.Allow, d.Addr, d.Port) {
		return listed
	}
	return notListed
}

// withResolvedAddr extends a refusal's reason with the address that the destination's name resolved to. It changes
// nothing if the guest did not ask by name.
func withResolvedAddr(refusal Verdict, d Destination) Verdict {
	if d.Name != "" {
		refusal.Reason = "it is at " + d.Addr.String() + ": " + refusal.Reason
	}
	return refusal
}
