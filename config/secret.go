package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

func decodeSecret(b *block) Secret {
	defer b.finish()

	if !envPattern.MatchString(b.name) {
		b.add(b.at, "Invalid name",
			`A secret is named for its variable: use letters, digits and "_", and do not start with a digit.`)
	}
	secret := Secret{
		Name:   b.name,
		Source: decodeSource(b, true),
		Expose: b.boolean("expose"),
		Hosts:  decodeRules(b, "hosts", `["api.github.com"]`, checkSecretHost),
	}

	switch {
	case secret.Expose && len(secret.Hosts) > 0:
		b.add(b.at, "Secret is both kept and exposed",
			`With "hosts" the guest never has the value, and with "expose" it does. Remove one of the two.`)
	// Count the hosts as written. secret.Hosts leaves out invalid hosts, and they have been reported already.
	case !secret.Expose && len(b.items("hosts", cty.List(cty.String), "")) == 0:
		b.add(b.at, "Secret has no use",
			`Write hosts = ["api.example.com"] to have it put into requests there, or expose = true to give it to the guest.`)
	}
	return secret
}

// checkSecretHost returns a complaint unless a rule names a server whose certificate can be verified.
func checkSecretHost(r *netrule.Rule) string {
	if namesHost(*r) || r.Name == "" {
		return "A secret goes only to a server with a certificate for its name. " +
			"Give that name, and not an address or the host."
	}
	return ""
}

// decodeSource reads the from_env, from_file and from_command settings. If vivarium.local.hcl sets any of the three,
// all three are ignored in vivarium.hcl. If required is false, the block may have no source.
func decodeSource(b *block, required bool) Source {
	env := parsed(b, "from_env", "", `"GH_TOKEN"`, parseEnvName)
	file := parsed(b, "from_file", "", `"~/.token"`, parseSecretFile)
	command := b.command("from_command", `["gh", "auth", "token"]`)

	given := setInLastLayer(b, "from_env", "from_file", "from_command")
	switch {
	case len(given) == 0 && !required:
		return Source{}
	case len(given) != 1 && !required:
		b.add(b.at, "Key has several sources", `Keep one of "from_env", "from_file" and "from_command".`)
		return Source{}
	case len(given) != 1:
		b.add(b.at, "Secret needs one source",
			fmt.Sprintf(`Give one of "from_env", "from_file" and "from_command", as in: from_env = %q`, b.name))
		return Source{}
	case given[0] == "from_env":
		return Source{Env: env}
	case given[0] == "from_file":
		return Source{File: file}
	default:
		return Source{Command: command}
	}
}

// setInLastLayer finds the last layer of b that sets any of the named settings, and returns the names set there.
func setInLastLayer(b *block, names ...string) []string {
	var given []string
	lastLayer := -1
	for _, name := range names {
		if b.isSet(name) {
			given = append(given, name)
			lastLayer = max(lastLayer, b.layerOf(name))
		}
	}
	return slices.DeleteFunc(given, func(name string) bool { return b.layerOf(name) < lastLayer })
}

func parseEnvName(written string) (name, complaint string) {
	name = strings.TrimPrefix(strings.TrimSpace(written), "$")
	if !envPattern.MatchString(name) {
		return "", "Give the name of a variable of the host, and not its value."
	}
	return name, ""
}

// parseSecretFile parses a path as parseSource does, but its complaint asks for a file rather than a directory.
func parseSecretFile(written string) (path, complaint string) {
	path, complaint = parseSource(written)
	return path, strings.Replace(complaint, `directory, such as "./docs"`, `file, such as "~/.token"`, 1)
}
