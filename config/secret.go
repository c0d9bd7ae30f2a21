package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/policy/gitpush"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

func decodeSecret(b *block) Secret {
	defer b.finish()

	if !envPattern().MatchString(b.name) {
		b.add(b.at, "Invalid name",
			`A secret is named for its variable: use letters, digits and "_", and do not start with a digit.`)
	}
	secret := Secret{
		Name:   b.name,
		Source: decodeSource(b, sourceRequired),
		Expose: b.boolean("expose"),
		Hosts:  decodeRules(b, "hosts", `["api.github.com"]`, parseSecretHost),

		GitPush:     decodeRules(b, "git_push", `["me/repo:vivarium/*"]`, parsePushTarget),
		AllowWrites: decodeRules(b, "allow_writes", `["POST https://api.github.com/repos/me/repo/pulls"]`, parseWriteRule),
	}
	checkPushSettings(b, secret)

	switch {
	case secret.Expose && len(secret.Hosts) > 0:
		b.add(b.at, "Secret is both kept and exposed",
			`With "hosts" the guest never has the value, and with "expose" it does. Remove one of the two.`)
	// Count the hosts as written, because secret.Hosts leaves out invalid hosts. Those have been reported already, and
	// should not cause a second error here.
	case !secret.Expose && len(b.items("hosts", cty.List(cty.String), "")) == 0:
		b.add(b.at, "Secret has no use",
			`Write hosts = ["api.example.com"] to have it put into requests there, or expose = true to give it to the guest.`)
	}
	return secret
}

// parseSecretHost parses a rule that must name a server whose certificate can be verified.
func parseSecretHost(text string) (string, error) {
	rule, err := netrule.Parse(text)
	switch {
	case err != nil:
		return "", err
	case rule.NamesHost() || rule.Name == "":
		return "", netrule.ParseError("A secret goes only to a server with a certificate for its name. " +
			"Give that name, and not an address or the host.")
	case rule.Requests != nil:
		return "", netrule.ParseError("Give only the server's name here. To limit its requests, put this rule in allow.")
	}
	return rule.String(), nil
}

func parsePushTarget(text string) (string, error) {
	target, err := gitpush.ParseTarget(text)
	return target.String(), err
}

func parseWriteRule(text string) (string, error) {
	rule, err := netrule.Parse(text)
	if err != nil {
		return "", err
	}
	if rule.Requests == nil {
		return "", netrule.ParseError(`Give methods and a URL, as in "POST https://api.github.com/repos/me/repo/pulls".`)
	}
	return rule.String(), nil
}

// checkPushSettings reports a mistake if the git_push or allow_writes setting would have no effect.
func checkPushSettings(b *block, secret Secret) {
	limitsPushes := b.isSet("git_push")
	switch {
	case limitsPushes && secret.Expose:
		b.add(b.attribute("git_push").NameRange, "Cannot limit an exposed secret",
			`The guest could use the real value as it likes. Replace "expose" with "hosts".`)
	case limitsPushes && len(b.items("git_push", cty.List(cty.String), `["me/repo:vivarium/*"]`)) == 0:
		b.add(b.attribute("git_push").NameRange, "Nothing to push to",
			`List a repository and a branch. For a token that only reads, use read-only rules in allow, such as "@github-read".`)
	case !limitsPushes && len(secret.AllowWrites) > 0:
		b.add(b.attribute("allow_writes").NameRange, `"allow_writes" needs "git_push"`,
			`Without "git_push", the secret may be sent with every request. Add "git_push", or remove this.`)
	}
}

// These tell decodeSource whether the block must name a source. A secret must, but a provider need not.
const (
	sourceRequired = true
	sourceOptional = false
)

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
	case len(given) > 1 && !required:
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

// setInLastLayer returns those of the named settings that vivarium.local.hcl sets. If that file sets none of them, it
// returns those that vivarium.hcl sets.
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
	if !envPattern().MatchString(name) {
		return "", "Give the name of a variable of the host, and not its value."
	}
	return name, ""
}

// parseSecretFile parses a path as parseSource does, but its complaint asks for a file rather than a directory.
func parseSecretFile(written string) (path, complaint string) {
	path, complaint = parseSource(written)
	return path, strings.Replace(complaint, `directory, such as "./docs"`, `file, such as "~/.token"`, 1)
}
