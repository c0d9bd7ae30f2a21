package manager

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
)

// ReadKeys reads the keys of the providers that the given agents use. Unless runCommands is set, it leaves out the
// keys that come from a command. If a key cannot be read, ReadKeys still reads the other keys, and returns them
// along with the first error.
func ReadKeys(
	ctx context.Context, sandbox *config.Sandbox, agents []config.Agent, runCommands bool,
) (secret.Keys, error) {
	keys := secret.Keys{}
	tried := map[string]bool{}
	var firstErr error
	for _, agent := range agents {
		for _, provider := range sandbox.ProvidersOf(agent) {
			needsCommand := len(provider.Command) > 0
			if tried[provider.Name] || (needsCommand && !runCommands) {
				continue
			}
			tried[provider.Name] = true

			key, err := secret.ReadKey(ctx, sandbox, provider)
			if err != nil {
				if firstErr == nil {
					firstErr = fmt.Errorf("agent %q: %w", agent.Name, err)
				}
				continue
			}
			keys[secret.KeyUse(sandbox, provider)] = key
		}
	}
	return keys, firstErr
}

// routesOf returns a route for each of an agent's providers. It skips a provider if the Manager has no key for it.
func (m *Manager) routesOf(agent config.Agent) ([]modelproxy.Route, error) {
	m.mu.Lock()
	defer m.mu.Unlock()

	providers := m.sandbox.ProvidersOf(agent)
	// agent may be a copy that a task made earlier, and `vivarium apply` may have removed its provider since then.
	needsProvider := !agent.Login && !agent.HasOwnCommand()
	if needsProvider && len(providers) != 1 {
		return nil, errors.New("the sandbox no longer has the agent's provider")
	}

	var routes []modelproxy.Route
	for _, provider := range providers {
		if key, ok := m.keys[secret.KeyUse(m.sandbox, provider)]; ok {
			routes = append(routes, modelproxy.Route{Provider: provider, Key: key})
		}
	}

	// Fail only if every key is missing. An agent of kind "command" gets all providers, and might use only some of them.
	if len(routes) == 0 && len(providers) > 0 {
		return nil, secret.MissingKey(m.sandbox, providers[0])
	}
	return routes, nil
}

// keyRenewals limits how often a key is renewed. To renew a key is to read it again from its source after the provider
// has rejected it. Only one model call at a time may renew a key. The limits are needed because a guest can repeat a
// rejected call at will, and each renewal may run a command on the host.
type keyRenewals struct {
	mu sync.Mutex
	// last is when each key was last read again, by its [secret.KeyUse].
	last map[string]time.Time
}

// allow reports whether a key may be read again now, and if so, records the renewal. The caller holds r.mu.
func (r *keyRenewals) allow(use string) bool {
	const minInterval = 30 * time.Second
	if time.Since(r.last[use]) < minInterval {
		return false
	}
	if r.last == nil {
		r.last = map[string]time.Time{}
	}
	r.last[use] = time.Now()
	return true
}

// renewKey returns a route's newest key, after the provider has rejected the key in the route. If there is no newer
// key, renewKey returns the rejected key.
func (m *Manager) renewKey(ctx context.Context, rejected modelproxy.Route) (secret.Key, error) {
	m.renewals.mu.Lock()
	defer m.renewals.mu.Unlock()

	// A key's file must not be read if a symbolic link has redirected its path since the user approved it. The lookup
	// below checks that: m.keys is indexed by [secret.KeyUse], a text that includes the file's resolved path.
	sandbox := m.Sandbox()
	use := secret.KeyUse(sandbox, rejected.Provider)
	m.mu.Lock()
	current, approved := m.keys[use]
	m.mu.Unlock()
	if !approved {
		return rejected.Key, nil
	}
	alreadyRenewed := !bytes.Equal(current.Value, rejected.Key.Value)
	if alreadyRenewed {
		return current, nil
	}

	// A key from an environment variable is not read again. This process's environment never changes, so its value could
	// only overwrite a newer key that a later vivarium command has handed over.
	canChange := rejected.File != "" || len(rejected.Command) > 0
	if !canChange {
		return current, nil
	}
	if !m.renewals.allow(use) {
		return current, nil
	}

	renewed, err := readKeyUnattended(ctx, sandbox, rejected.Provider)
	if err != nil {
		return secret.Key{}, err
	}
	m.Update(nil, secret.Keys{use: renewed})
	return renewed, nil
}

// readKeyUnattended reads a provider's key while the user is not involved. A guest's model call causes the read, so the
// guest chooses the moment.
func readKeyUnattended(ctx context.Context, sandbox *config.Sandbox, provider config.Provider) (secret.Key, error) {
	const timeout = time.Minute
	if err := secret.CheckUnattended(sandbox, provider.Source); err != nil {
		return secret.Key{}, fmt.Errorf("%w; move that file, or run `vivarium apply` for a new key", err)
	}

	// The guest may be writing to the project, so a command such as `make token` must not run there.
	outsideProject := *sandbox
	outsideProject.CommandDir = "/"

	// A guest that hangs up must not cut the command short, perhaps halfway through rotating a refresh token.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	return secret.ReadKey(ctx, &outsideProject, provider)
}
