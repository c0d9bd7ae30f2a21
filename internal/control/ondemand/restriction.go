package ondemand

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// A Restriction narrows what a template's network may reach. The zero value changes nothing.
type Restriction struct {
	// Deny lists addresses and ranges to close. The range 0.0.0.0/0 closes everything, including IPv6.
	Deny []string
	// Allow lists the names, addresses and ranges that stay open if Deny closes everything. An address or a range also
	// cancels the entries of Deny that it includes. The template must allow at least a part of each entry.
	Allow []string
}

// Everything is the entry of [Restriction.Deny] that closes the whole network.
const Everything = "0.0.0.0/0"

func (r Restriction) deniesAnything() bool { return len(r.Deny) > 0 }

// applyTo returns a copy of a template with the narrowed network.
func (r Restriction) applyTo(template *config.Sandbox) (*config.Sandbox, error) {
	narrowed := *template
	// The copy is for a machine that has already run its setup, so the setup's own allow list no longer matters.
	narrowed.Setup = nil
	var err error
	narrowed.Network, err = r.narrow(template.Network)
	return &narrowed, errkind.BadRequest.Mark(err)
}

func (r Restriction) narrow(network config.Network) (config.Network, error) {
	if network.Mode == config.Bridged && r.deniesAnything() {
		return network, errors.New("the template's network is a bridge, which vivarium cannot narrow")
	}
	exceptions, allowedRanges, err := r.exceptions(network)
	if err != nil {
		return network, err
	}
	blocked, err := r.blockedRanges(allowedRanges)
	if err != nil {
		return network, err
	}

	if !network.Filtered() { // The guest has no network, or has a bridge and nothing is denied.
		return network, nil
	}
	if slices.Contains(r.Deny, Everything) {
		network = exceptions
	}
	network.Block = blocked
	return network, nil
}

// exceptions returns the network that remains if r.Deny closes everything: an allowlist of the destinations that both
// network and r.Allow permit. It also returns the address ranges in r.Allow.
func (r Restriction) exceptions(network config.Network) (config.Network, []netip.Prefix, error) {
	// If the machine comes from a keeper's pool, `vivarium net allow` applies to it too. Frozen keeps that command from
	// reopening what the client has closed.
	remaining := config.Network{Mode: config.Allowlist, Frozen: true}
	var ranges []netip.Prefix
	for _, entry := range r.Allow {
		target, err := netrule.ParseTarget(entry)
		if err != nil {
			return remaining, nil, fmt.Errorf("%q is not a name, an address or a range: %w", entry, err)
		}
		public, private := intersect(network, target)
		if len(public)+len(private) == 0 {
			err := fmt.Errorf("the template does not allow %s, and a client can only narrow that", entry)
			return remaining, nil, hint.Wrap(err, "add it to the sandbox's network block in vivarium.hcl")
		}
		remaining.Allow = append(remaining.Allow, public...)
		remaining.AllowPrivate = append(remaining.AllowPrivate, private...)
		ranges = append(ranges, target.Prefix) // For a name, this is the zero Prefix, which includes nothing.
	}
	return remaining, ranges, nil
}

// blockedRanges returns the entries of r.Deny, except for [Everything] and those that an allowed range includes.
func (r Restriction) blockedRanges(allowedRanges []netip.Prefix) ([]netip.Prefix, error) {
	var blocked []netip.Prefix
	for _, entry := range r.Deny {
		target, err := netrule.ParseTarget(entry)
		if err != nil || !target.Prefix.IsValid() {
			return nil, fmt.Errorf("%q cannot be denied, since it is neither an address nor a range", entry)
		}
		includesTarget := func(allowed netip.Prefix) bool {
			return allowed.Contains(target.Prefix.Addr()) && allowed.Bits() <= target.Prefix.Bits()
		}
		if entry != Everything && !slices.ContainsFunc(allowedRanges, includesTarget) {
			blocked = append(blocked, target.Prefix)
		}
	}
	return blocked, nil
}

// intersect returns rules for the part of target that network allows: public for an allow list, and private for an
// allow_private list.
func intersect(network config.Network, target netrule.Rule) (public, private []string) {
	for _, rule := range netrule.Intersect(netrule.ParseAll(network.AllowPrivate), target) {
		private = append(private, rule.String())
	}
	for _, rule := range netrule.Intersect(netrule.ParseAll(network.Allow), target) {
		public = append(public, rule.String())
	}
	if network.Mode == config.Internet || network.Mode == config.Bridged {
		// These modes allow every public destination, so they allow the target unless ParsePublic refuses it as a
		// private address. A name that leads to a private address is refused later, when the guest connects.
		if entry, err := netrule.ParsePublic(target.String()); err == nil {
			public = append(public, entry)
		}
	}
	return public, private
}
