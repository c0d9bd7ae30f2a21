package netrule

import (
	"net/netip"
)

// This file narrows a list of rules for a caller that may restrict a guest's network, but never widen it.

// ParseTarget parses a target, which is what [Intersect] narrows a list of rules to: a name, a name that starts with
// "*.", an address or a range. It returns the target as a rule that covers every port.
func ParseTarget(text string) (Rule, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		addr = addr.Unmap()
		return Rule{Prefix: netip.PrefixFrom(addr, addr.BitLen()), Ports: allPorts}, nil
	}
	if prefix, err := netip.ParsePrefix(text); err == nil {
		return Rule{Prefix: prefix.Masked(), Ports: allPorts}, nil
	}
	rule, err := ParseName(text)
	if err == nil && rule.Ports != allPorts { // The text names a port.
		return Rule{}, ParseError("Leave the port out.")
	}
	return rule, err
}

// Intersect narrows rules to the names or addresses that target covers. The target comes from [ParseTarget]. The result
// keeps the ports, methods and paths of the original rules. For example, the target "api.example.com" narrows the rule
// "*.example.com:8443" to "api.example.com:8443", and drops the rule "github.com".
func Intersect(rules []Rule, target Rule) []Rule {
	var both []Rule
	for _, rule := range rules {
		switch {
		case rule.Name == Host:
			continue // A target cannot name the host, so rules for the host's ports are always dropped.
		case target.includes(rule):
			both = append(both, rule)
		case rule.includes(target):
			rule.Name, rule.Prefix = target.Name, target.Prefix
			both = append(both, rule)
		}
	}
	return both
}

// includes reports whether r's names or addresses include all of other's, whatever their ports.
func (r Rule) includes(other Rule) bool {
	if r.Prefix.IsValid() {
		return r.Prefix.Contains(other.Prefix.Addr()) && r.Prefix.Bits() <= other.Prefix.Bits()
	}
	return r.HasName(other.Name)
}
