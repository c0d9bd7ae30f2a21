package config

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

func decodeNetwork(b *block) Network {
	defer b.finish()
	network := Network{
		Allow:        decodeRules(b, netrule.AllowSetting, `["github.com"]`, netrule.ParsePublic),
		AllowPrivate: decodeRules(b, netrule.PrivateSetting, `["host:5432"]`, parsePrivateRule),
		Bridge:       parsed(b, "bridge", "", `"br0"`, parseBridge),
		AskTimeout:   decodeAsk(b),
	}

	impliedMode := Internet
	switch {
	case network.Bridge != "":
		impliedMode = Bridged
	case b.isSet(netrule.AllowSetting) || network.Asks():
		impliedMode = Allowlist
	}
	network.Mode = keyword(b, "mode", noOverride, impliedMode, Internet, Allowlist, NoNetwork, Bridged)
	network = dropUnusedSettings(b, network)

	for _, forward := range b.labelled("forward") {
		network.Forwards = append(network.Forwards, decodeForward(forward))
	}
	return network
}

// dropUnusedSettings returns network without the settings that its mode does not use, and reports those settings as
// mistakes. As an exception, a setting in vivarium.hcl is dropped silently if the mode comes from vivarium.local.hcl.
// That lets the local file switch modes without having to unset the lists.
func dropUnusedSettings(b *block, network Network) Network {
	reportIfSet := func(setting, why string) {
		onlyModeIsLocal := b.layerOf("mode") > b.layerOf(setting) // vivarium.local.hcl is the higher layer.
		if b.isSet(setting) && !onlyModeIsLocal {
			summary := fmt.Sprintf("%q does not go with mode %q", setting, network.Mode)
			b.add(b.attribute(setting).NameRange, summary, why+" Remove one of the two.")
		}
	}

	switch network.Mode {
	case Internet:
		reportIfSet(netrule.AllowSetting, "The whole internet would be open, whatever the list says.")
		network.Allow = nil
	case NoNetwork, Bridged:
		why := "The guest has no network."
		if network.Mode == Bridged {
			why = "A guest on a bridge does not pass through vivarium, so no list can be enforced."
		}
		reportIfSet(netrule.AllowSetting, why)
		reportIfSet(netrule.PrivateSetting, why)
		network.Allow = nil
		network.AllowPrivate = nil
	case Allowlist: // This mode uses both lists.
	}

	if network.Mode != Allowlist && network.Asks() {
		reportIfSet("ask", "Only an allowlist has unlisted names to ask about.")
		network.AskTimeout = 0
	}

	if network.Mode == Bridged {
		b.require("bridge", `"br0"`)
		return network
	}
	reportIfSet("bridge", "The guest would not be on it.")
	network.Bridge = ""
	return network
}

// decodeAsk returns how long a connection waits for the user's decision, or zero if the user is not asked.
func decodeAsk(b *block) time.Duration {
	const defaultTimeout = 2 * time.Minute
	// Read ask_timeout even if ask is off, or b.finish would report it as unknown.
	timeout := parsed(b, "ask_timeout", defaultTimeout, `"2m"`, parseAskTimeout)
	if !b.boolean("ask") {
		return 0
	}
	return timeout
}

func parseAskTimeout(written string) (timeout time.Duration, complaint string) {
	timeout, err := time.ParseDuration(strings.ReplaceAll(written, " ", ""))
	if err != nil || timeout < time.Second || timeout > 24*time.Hour {
		return 0, `Give a time from "1s" to "24h", such as "2m".`
	}
	return timeout, ""
}

var bridgePattern = lazy.Regexp(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,14}$`)

func parseBridge(written string) (name, complaint string) {
	name = strings.TrimSpace(written)
	if !bridgePattern().MatchString(name) {
		return "", `Give the name of a bridge on the host, as "ip link show type bridge" lists it.`
	}
	return name, ""
}

// decodeRules reads a list of destinations, and returns them sorted and in canonical form. parse returns the canonical
// form of one entry, or an error that is a sentence for the user.
func decodeRules(b *block, name, example string, parse func(string) (string, error)) []string {
	var rules []string
	for _, item := range b.items(name, cty.List(cty.String), example) {
		rule, err := parse(item.value)
		if err != nil {
			b.add(item.at, "Invalid destination", err.Error())
			continue
		}
		rules = append(rules, rule)
		b.origins[b.path+name+"."+rule] = b.place(item.at)
	}
	slices.Sort(rules)
	return slices.Compact(rules)
}

// parsePrivateRule parses an entry of allow_private, and refuses a rule that can never be granted. It spells every name
// of the host alike, so "localhost:5432" becomes "host:5432".
func parsePrivateRule(text string) (string, error) {
	rule, err := netrule.Parse(text)
	if err != nil {
		return "", err
	}
	if rule.NamesHost() {
		return netrule.Rule{Name: netrule.Host, Ports: rule.Ports}.String(), nil
	}
	if ungrantable, ok := netrule.EnclosingRange(rule.Prefix, netrule.Ungrantable()); ok {
		return "", netrule.ParseError(fmt.Sprintf(
			`No address in %s can be opened. For a service of the host, write "host:PORT".`, ungrantable.Prefix))
	}
	return rule.String(), nil
}

// InspectsRequests reports whether the host may have to read the guest's HTTPS requests to apply its network policy:
// the sandbox has a rule with an HTTP method, such as "GET example.com/docs/**", or asks the user about unlisted names.
func (s *Sandbox) InspectsRequests() bool {
	entries := slices.Concat(s.Network.Allow, s.Network.AllowPrivate)
	if s.Setup != nil && s.Network.Mode != Internet { // With the whole internet open, the setup's rules limit nothing.
		entries = append(entries, s.Setup.Allow...)
	}
	return s.Network.Asks() || slices.ContainsFunc(netrule.ParseAll(entries), netrule.Rule.IsRequestRule)
}

// Presets maps each preset that one of the sandbox's allow lists names, such as "@npm", to its rules.
func (s *Sandbox) Presets() map[string][]string {
	lists := [][]string{s.Network.Allow}
	if s.Setup != nil {
		lists = append(lists, s.Setup.Allow)
	}
	if s.Build != nil {
		lists = append(lists, s.Build.Allow)
	}
	return netrule.PresetsIn(lists...)
}

// networkProblems lists the allow_private rules and the secrets that conflict with the rest of the sandbox.
func (s *Sandbox) networkProblems() []Problem {
	var problems []Problem
	for _, r := range netrule.ParseAll(s.Network.AllowPrivate) {
		if s.Docker != nil && r.Prefix.Overlaps(s.Docker.Subnet) {
			problems = append(problems, Problem{
				Setting: "network." + netrule.PrivateSetting + "." + r.String(),
				Summary: "Grant overlaps Docker's subnet",
				Detail: fmt.Sprintf("In the guest, %s would lead to Docker's %s. "+
					"Give the docker block another subnet, or narrow this.", r.Prefix, s.Docker.Subnet),
			})
		}
	}

	for _, secret := range s.Secrets {
		if _, taken := s.Env[secret.Name]; taken {
			problems = append(problems, Problem{
				Setting: "secret." + secret.Name,
				Summary: "Variable set twice",
				Detail:  fmt.Sprintf("%s is in env too. Remove it there.", secret.Name),
			})
		}
		if len(secret.Hosts) > 0 && s.Network.Mode == Bridged {
			problems = append(problems, Problem{
				Setting: "secret." + secret.Name + ".hosts",
				Summary: "Cannot swap a secret in on a bridge",
				Detail:  "The guest's requests do not pass through vivarium. Use another network mode, or expose = true.",
			})
		}
	}
	return problems
}

func decodeForward(b *block) Forward {
	defer b.finish()
	const maxPort = 65535

	b.require("guest", "3000")
	return Forward{
		Name:    b.name,
		Host:    uint16(b.integer("host", 0, 1, maxPort)),
		Guest:   uint16(b.integer("guest", 0, 1, maxPort)),
		Address: parsed(b, "address", netip.Addr{}, `"0.0.0.0"`, parseListenAddress),
	}
}

// parseListenAddress parses the address of a forward. For "localhost" it returns the zero value.
func parseListenAddress(written string) (addr netip.Addr, complaint string) {
	written = strings.Trim(written, " []")
	if strings.EqualFold(written, "localhost") {
		return netip.Addr{}, ""
	}

	addr, err := netip.ParseAddr(written)
	if err != nil || addr.Zone() != "" || addr.IsMulticast() {
		return addr, `Give an IP address of the host, without a port, or "0.0.0.0" for all of them.`
	}
	return addr.Unmap(), ""
}

// forwardProblems lists the forwards that would listen on the same address and port as an earlier forward.
func (s *Sandbox) forwardProblems() []Problem {
	var problems []Problem
	byPort := map[uint16][]Forward{}
	for _, f := range s.Network.Forwards {
		if f.Host == 0 { // The forward takes any free port.
			continue
		}
		i := slices.IndexFunc(byPort[f.Host], f.overlaps)
		if i >= 0 {
			problems = append(problems, Problem{
				Setting: "network.forward." + f.Name + ".host",
				Summary: "Port forwarded twice",
				Detail: fmt.Sprintf(`Forward %q has port %d already. Choose another, or leave out "host" to get a free one.`,
					byPort[f.Host][i].Name, f.Host),
			})
			continue
		}
		byPort[f.Host] = append(byPort[f.Host], f)
	}
	return problems
}

// overlaps reports whether two forwards listen on a common address.
func (f Forward) overlaps(other Forward) bool {
	covers := func(a, b netip.Addr) bool {
		isLocalhost := !a.IsValid() // The zero value stands for both loopback addresses.
		return a == b || a.IsUnspecified() || (isLocalhost && b.IsLoopback())
	}
	return covers(f.Address, other.Address) || covers(other.Address, f.Address)
}
