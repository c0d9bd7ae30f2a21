package netrule

import (
	"net/netip"
	"slices"
)

// NamesHost reports whether a rule refers to the machine that vivarium runs on. It recognizes the usual names and
// addresses of that machine, such as "localhost" and 127.0.0.1.
func (r Rule) NamesHost() bool {
	names := []string{Host, HostName, "localhost", DockerHostName}
	loopbacks := []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	return slices.Contains(names, r.Name) || (r.Prefix.IsSingleIP() && slices.Contains(loopbacks, r.Prefix.Addr()))
}

// EnclosingRange returns the first of ranges that contains all of prefix.
func EnclosingRange(prefix netip.Prefix, ranges []Range) (Range, bool) {
	for _, r := range ranges {
		if prefix.IsValid() && r.Prefix.Bits() <= prefix.Bits() && r.Prefix.Contains(prefix.Addr()) {
			return r, true
		}
	}
	return Range{}, false
}

// ParsePublic returns the canonical spelling of an entry of an allow list, which is a preset or a rule for a public
// destination. Any error is a [ParseError].
func ParsePublic(text string) (string, error) {
	if IsPreset(text) {
		return ParsePreset(text)
	}
	rule, err := Parse(text)
	if err != nil {
		return "", err
	}
	if rule.NamesHost() {
		rule = Rule{Name: Host, Ports: rule.Ports}
	}
	_, inPrivateRange := EnclosingRange(rule.Prefix, privateRanges)
	if inPrivateRange || rule.Name == Host {
		return "", parseErrorf("That is not on the internet. To open it, write %s = [%q].", PrivateSetting, rule)
	}
	return rule.String(), nil
}

// ParseName reads a rule for a DNS name. If the text gives no port, the rule covers every port, and not only 80 and
// 443. Any error is a [ParseError].
func ParseName(text string) (Rule, error) {
	rule, err := Parse(text)
	if err != nil {
		return Rule{}, err
	}
	if rule.Name == "" || rule.NamesHost() || rule.IsRequestRule() {
		return Rule{}, ParseError(`Give a server's name, such as "example.com" or "*.example.com".`)
	}
	if rule.Ports == defaultPorts {
		rule.Ports = allPorts
	}
	return rule, nil
}
