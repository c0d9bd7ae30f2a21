package netrule

import (
	"fmt"
	"net/netip"
	"strings"
)

// A Rule is one entry of allow or allow_private. It has either a name or a range of addresses, and a range of ports.
// A rule with a name may be a request rule, which allows only some HTTP requests.
type Rule struct {
	// Name is in lower-case ASCII. A name such as "*.example.com" stands for every name below example.com.
	Name   string
	Prefix netip.Prefix
	Ports  Ports
	// Requests is nil unless the rule is a request rule.
	Requests *RequestMatcher
	// Preset names the preset that the rule comes from, if there is one.
	Preset string
}

// Ports is an inclusive range of ports. The zero value stands for the two ports 80 and 443.
type Ports struct{ First, Last uint16 }

var (
	// defaultPorts are the ports of a rule that names no port: 80 and 443.
	defaultPorts = Ports{}
	allPorts     = Ports{First: 1, Last: 65535}
)

// The names that stand for the machine on which vivarium runs.
const (
	// Host is the host's name in a rule.
	Host = "host"
	// HostName is the host's name in the guest.
	HostName = "host.vivarium.internal"
	// DockerHostName is the name that many projects' own files use for the host.
	DockerHostName = "host.docker.internal"
)

// IsWebPort reports whether a port is that of HTTP or of HTTPS. A rule that names no port opens these two.
func IsWebPort(port uint16) bool { return port == 80 || port == 443 }

// Has reports whether p includes a port.
func (p Ports) Has(port uint16) bool {
	if p == defaultPorts {
		return IsWebPort(port)
	}
	return p.First <= port && port <= p.Last
}

// covers reports whether p includes every port of other.
func (p Ports) covers(other Ports) bool {
	if other == defaultPorts {
		return p.Has(80) && p.Has(443)
	}
	if p == defaultPorts { // 80 and 443 are not adjacent, so they can cover only a single port.
		return other.First == other.Last && p.Has(other.First)
	}
	return p.Has(other.First) && p.Has(other.Last)
}

// HasName reports whether the rule covers a name, on any port.
func (r Rule) HasName(name string) bool {
	if suffix, ok := strings.CutPrefix(r.Name, "*"); ok {
		return strings.HasSuffix(name, suffix)
	}
	return name != "" && r.Name == name
}

// Covers reports whether r allows everything that other allows. other must be a rule for a single name or address.
// A request rule is taken to cover nothing.
func (r Rule) Covers(other Rule) bool {
	if r.Requests != nil {
		return false
	}
	return r.Ports.covers(other.Ports) && (r.HasName(other.Name) || r.Prefix.Contains(other.Prefix.Addr()))
}

// String returns the canonical spelling of the rule, which [Parse] can read back.
func (r Rule) String() string {
	if r.Requests != nil {
		return r.Requests.format(r.Name, r.Ports)
	}

	target := r.Name
	switch {
	case r.Prefix.IsSingleIP():
		target = r.Prefix.Addr().String()
	case r.Prefix.IsValid():
		target = r.Prefix.String()
	}
	if r.Ports == defaultPorts {
		return target
	}

	if r.Prefix.Addr().Is6() {
		target = "[" + target + "]"
	}
	switch {
	case r.Ports == allPorts:
		return target + ":*"
	case r.Ports.First == r.Ports.Last:
		return fmt.Sprintf("%s:%d", target, r.Ports.First)
	}
	return fmt.Sprintf("%s:%d-%d", target, r.Ports.First, r.Ports.Last)
}
