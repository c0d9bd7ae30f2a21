package config

import (
	"strings"
	"testing"
)

func TestAllowlistSettings(t *testing.T) {
	s := mustParse(t, devSandbox(`
		network {
		  allow = ["@NPM", "get https://api.example.com/v1/docs/**"]
		  ask   = true
		}
		secret "GH_TOKEN" {
		  from_env     = "GH_TOKEN"
		  hosts        = ["github.com"]
		  git_push     = ["me/repo.git:vivarium/*"]
		  allow_writes = ["POST https://api.github.com/repos/me/repo/pulls"]
		}
		dotenv "./app/.env" {
		  secrets = { STRIPE_KEY = ["https://api.stripe.com"] }
		  expose  = ["PORT", "LOG_*"]
		}
		provider "openai" { hosted_tools = false }`))
	for _, want := range []string{
		`"allow":["@npm","GET https://api.example.com/v1/docs/**"],"ask_timeout_ns":120000000000`,
		`"git_push":["me/repo:vivarium/*"]`,
		`"dotenvs":[{"path":"app/.env","secrets":{"STRIPE_KEY":["api.stripe.com"]},"expose":["LOG_*","PORT"]}]`,
		`"no_hosted_tools":true`,
	} {
		if !strings.Contains(asJSON(s), want) {
			t.Errorf("no %s in %s", want, asJSON(s))
		}
	}
	if len(s.Presets()["@npm"]) == 0 || !s.InspectsRequests() {
		t.Errorf("the presets are %v", s.Presets())
	}
	if asking := mustParse(t, devSandbox(`network { ask = true }`)); asking.Network.Mode != Allowlist {
		t.Errorf("ask alone gives the mode %s", asking.Network.Mode)
	}
	if mustParse(t, devSandbox(`network { allow = ["github.com", "@github"] }`)).InspectsRequests() {
		t.Error("rules for whole hosts need no inspection")
	}
}

func TestMistakesInAllowlistSettings(t *testing.T) {
	secret := func(body string) string { return "secret \"T\" {\nfrom_env = \"T\"\n" + body + "\n}" }
	const hosts = "hosts = [\"a.test\"]\n"
	for body, want := range map[string]string{
		`network { allow = ["@nmp"] }`:                         "no such preset",
		`network { allow_private = ["@npm"] }`:                 "only in allow",
		"network {\nmode = \"internet\"\nask = true\n}":        "Only an allowlist",
		"network {\nask = true\nask_timeout = 5\n}":            `such as "2m"`,
		secret(`hosts = ["GET a.test/x"]`):                     "put this rule in allow",
		secret(hosts + `git_push = ["me/repo"]`):               "a colon, and a branch",
		secret(hosts + `git_push = []`):                        "Nothing to push to",
		secret(hosts + `allow_writes = ["POST a.test/x"]`):     `needs "git_push"`,
		secret("expose = true\ngit_push = [\"me/repo:main\"]"): "Cannot limit an exposed secret",
		`dotenv "../.env" {}`:                                  "not in the workspace",
		`dotenv "/etc/.env" {}`:                                "not in the workspace",
		"dotenv \".env\" {}\ndotenv \"./.env\" {}":             "Two blocks",
		`dotenv ".env" { secrets = { A = [] } }`:               "List the servers",
		`dotenv ".env" { secrets = { A = ["203.0.113.7"] } }`:  "not an address",
		`dotenv ".env" { secrets = ["A"] }`:                    "STRIPE_KEY",
		`dotenv ".env" { expose = ["A B"] }`:                   "one key per string",
	} {
		if _, err := parse(devSandbox(body), Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", body, err, want)
		}
	}
}
