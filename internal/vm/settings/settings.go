// Package settings holds the settings of a running guest that can change without a restart: its forwards,
// what its network may reach, its secrets, its agents, and the environment of later commands.
package settings

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/guest/client"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
	"github.com/vivarium-sandbox/vivarium/internal/vm/network"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
)

// ErrGuestUnchanged means that a change is in force on the host, but the guest failed to apply it.
var ErrGuestUnchanged = errors.New("the host has made the change, but the guest has not")

// Values are the settings that are in force at one moment. They are never changed, only replaced.
type Values struct {
	Sandbox *config.Sandbox
	Secrets secret.Values
}

// Live holds the current [Values] of one guest. Its methods are safe for concurrent use.
type Live struct {
	spec    *spec.Resolved
	guest   *client.Client
	network *network.Network
	current atomic.Pointer[Values]

	// mu lets one change happen at a time.
	mu sync.Mutex
	// guestFirewall is the text of the rules that the guest has loaded.
	guestFirewall string
	decisions     decisions
}

// New returns the settings of a guest that has just been set up. The settings hold no secrets yet.
func New(s *spec.Resolved, guest *client.Client, net *network.Network) *Live {
	l := &Live{spec: s, guest: guest, network: net, guestFirewall: s.Files[gen.NftablesFile]}
	l.current.Store(&Values{Sandbox: s.Sandbox})
	return l
}

// Current returns the values that are in force.
func (l *Live) Current() Values { return *l.current.Load() }

// EnforceOnHost puts values in force for the network stack and for later commands. It tells the guest nothing.
func (l *Live) EnforceOnHost(values Values) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.enforceOnHost(values)
}

func (l *Live) enforceOnHost(values Values) {
	l.current.Store(&values)
	l.network.Enforce(l.decisions.appliedTo(values.Sandbox), values.Secrets, l.decisions.denied)
}

// Update applies those settings of sandbox that can change without a restart, and ignores its other settings. secrets
// has new values for any of the secrets that the guest was started with.
func (l *Live) Update(ctx context.Context, sandbox *config.Sandbox, secrets secret.Values) error {
	l.mu.Lock()
	defer l.mu.Unlock()

	current := l.Current()
	next := *current.Sandbox
	next.Env = sandbox.Env
	next.Agents = sandbox.Agents
	next.Providers = sandbox.Providers
	next.Profiles = sandbox.Profiles
	// The network's settings can change only if the host filters the guest's traffic both before and after the change.
	// Otherwise a new mode is an error, and the other network settings stay as they are.
	switch {
	case next.Network.Filtered() && sandbox.Network.Filtered():
		next.Network = sandbox.Network
	case next.Network.Mode != sandbox.Network.Mode:
		return errors.New("this change of the network's mode needs a restart")
	}
	// next keeps the old setup, but the new setup's `allow` list counts too. InspectsRequests reads only these two fields.
	requested := config.Sandbox{Network: next.Network, Setup: sandbox.Setup}
	needsInspection := next.Network.Filtered() && requested.InspectsRequests()
	if needsInspection && !l.network.CanInspectRequests() {
		return errors.New("the sandbox must restart, to get the certificate that presets, rules with a method and ask need")
	}

	nextSecrets := secret.Values{}
	maps.Copy(nextSecrets, current.Secrets)
	maps.Copy(nextSecrets, secrets)

	if err := l.network.UpdateForwards(sandbox.Network.Forwards); err != nil {
		return err
	}
	return l.enforce(ctx, Values{Sandbox: &next, Secrets: nextSecrets}, guestconfig.SecretFiles(&next, nextSecrets))
}

// Replace puts values in force, first on the host and then in the guest.
func (l *Live) Replace(ctx context.Context, values Values) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.enforce(ctx, values, guestconfig.SecretFiles(values.Sandbox, values.Secrets))
}

// enforce puts values in force, and writes files in the guest. The caller holds l.mu.
func (l *Live) enforce(ctx context.Context, values Values, files []proto.File) error {
	withDecisions := l.decisions.appliedTo(values.Sandbox)
	generated, err := gen.Generate(withDecisions)
	if err != nil {
		return err
	}
	// The host's filter is updated first, because it is what enforces the rules. The guest's firewall is only a second
	// line of defence, which root in the guest may have broken.
	l.enforceOnHost(values)

	change := &proto.Change{Time: time.Now(), Files: files}
	if generated[gen.NftablesFile] != l.guestFirewall {
		change.Firewall, err = guestconfig.Firewall(withDecisions)
		if err != nil {
			return fmt.Errorf("%w: %w", ErrGuestUnchanged, err)
		}
	}
	if len(change.Files) == 0 && len(change.Firewall) == 0 {
		return nil
	}
	if err := l.guest.Do(ctx, proto.Request{Change: change}); err != nil {
		return fmt.Errorf("%w: %w", ErrGuestUnchanged, err)
	}
	l.guestFirewall = generated[gen.NftablesFile]
	return nil
}
