package manager

import (
	"strings"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// managerWithKey returns a Manager for the project in dir, whose key from source has the value "old".
func managerWithKey(dir string, source config.Source) *Manager {
	sandbox := &config.Sandbox{Dir: dir}
	use := secret.KeyUse(sandbox, config.Provider{Name: config.Anthropic, Source: source})
	return &Manager{sandbox: sandbox, keys: secret.Keys{use: {Value: []byte("old")}}}
}

// routeWithKey returns a route whose key came from source, and has the given value.
func routeWithKey(source config.Source, value string) modelproxy.Route {
	return modelproxy.Route{
		Provider: config.Provider{Name: config.Anthropic, Source: source},
		Key:      secret.Key{Value: []byte(value)},
	}
}

// renew tells a Manager that the provider has rejected a key, and returns the key to use instead.
func renew(t *testing.T, m *Manager, source config.Source, rejected string) string {
	t.Helper()
	key, err := m.renewKey(t.Context(), routeWithKey(source, rejected))
	testenv.Must(t, err)
	return string(key.Value)
}

func TestACommandRenewsAKeyOutsideTheProjectAndNotTooOften(t *testing.T) {
	dir := t.TempDir()
	testenv.WriteFiles(t, dir, map[string]string{"get": "#!/bin/sh\necho first in $PWD\n"})
	source := config.Source{Command: []string{dir + "/get"}}
	m := managerWithKey(t.TempDir(), source)
	testenv.Equal(t, renew(t, m, source, "old"), "first in /")

	testenv.WriteFiles(t, dir, map[string]string{"get": "#!/bin/sh\necho second\n"})
	setLastRenewal := func(at time.Time) {
		for use := range m.renewals.last {
			m.renewals.last[use] = at
		}
	}
	setLastRenewal(time.Now().Add(time.Hour)) // the renewal stays recent, however slowly this test runs
	testenv.Equal(t, renew(t, m, source, "old"), "first in /")
	testenv.Equal(t, renew(t, m, source, "first in /"), "first in /")

	setLastRenewal(time.Now().Add(-time.Hour))
	testenv.Equal(t, renew(t, m, source, "first in /"), "second")
}

func TestOnlyTheApprovedFileRenewsAKey(t *testing.T) {
	dir := t.TempDir()
	testenv.Shell(t, dir, "echo new > approved; echo private > other; ln -s approved key")
	source := config.Source{File: "key"}
	m := managerWithKey(dir, source)
	testenv.Equal(t, renew(t, m, source, "old"), "new")

	m = managerWithKey(dir, source)
	testenv.Shell(t, dir, "ln -sf other key")
	testenv.Equal(t, renew(t, m, source, "old"), "old")
}

func TestAVariableIsNotReadAgain(t *testing.T) {
	t.Setenv("KEY", "older")
	source := config.Source{Env: "KEY"}
	m := managerWithKey(t.TempDir(), source)
	testenv.Equal(t, renew(t, m, source, "old"), "old")
}

func TestNoFileThatTheGuestCanReachRenewsAKey(t *testing.T) {
	project := t.TempDir()
	outside := t.TempDir()
	testenv.WriteFiles(t, project, map[string]string{"get": "#!/bin/sh\necho new\n"})
	testenv.Shell(t, outside, "ln -s "+project+"/get link")

	commands := [][]string{
		{"./get"},
		{outside + "/link"},
		{"sh", project + "/get"},
		{"sh", "-c", "cat " + project + "/absent || echo new"},
	}
	for _, command := range commands {
		source := config.Source{Command: command}
		_, err := managerWithKey(project, source).renewKey(t.Context(), routeWithKey(source, "old"))
		if err == nil || !strings.Contains(err.Error(), "where the guest can write") {
			t.Errorf("%q: %v", command, err)
		}
	}
}

func TestAnAgentWhoseProviderIsGoneDoesNotStart(t *testing.T) {
	provider := config.Provider{Name: "local", API: config.OpenAI, BaseURL: "http://localhost:1"}
	sandbox := &config.Sandbox{Providers: []config.Provider{provider}}
	m := &Manager{sandbox: sandbox, keys: secret.Keys{secret.KeyUse(sandbox, provider): {}}}
	agent := config.Agent{Kind: config.Pi, Provider: "local"}
	_, err := m.routesOf(agent)
	testenv.Must(t, err)

	m.Update(&config.Sandbox{}, nil)
	_, err = m.routesOf(agent)
	testenv.ErrorContains(t, err, "no longer has")
}
