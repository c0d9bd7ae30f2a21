package settings

import (
	"context"
	"errors"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file keeps what the user has decided with `vivarium net allow` and `vivarium net deny`. The decisions last until
// the machine stops, even if the user runs `vivarium apply` in the meantime.

var _ approval.Machine = (*Live)(nil)

// decisions holds what the user has allowed and denied. It is immutable.
type decisions struct {
	// allowed holds entries for the allow list.
	allowed []string
	denied  []netrule.Denial
}

// appliedTo returns a copy of sandbox, with d.allowed added to its allowlist. Nothing is added if the sandbox has no
// allowlist, or if the allowlist is frozen.
func (d decisions) appliedTo(sandbox *config.Sandbox) *config.Sandbox {
	widened := *sandbox
	if widened.Network.Mode == config.Allowlist && !widened.Network.Frozen {
		widened.Network.Allow = slices.Concat(sandbox.Network.Allow, d.allowed)
	}
	return &widened
}

var (
	errNoAllowlist = hint.Wrap(errors.New("the sandbox has no allowlist"),
		"to get one, write `allow = []` in its network block, and run `vivarium apply`")
	errCannotInspect = hint.Wrap(
		errors.New("presets and rules for HTTP methods need vivarium's CA certificate, and this guest booted without it"),
		"put the entry in vivarium.hcl, for example with --save, and run `vivarium apply` to restart the sandbox")
)

// Pending implements [approval.Machine].
func (l *Live) Pending(ctx context.Context) []approval.Request { return l.network.Pending(ctx) }

// Allow implements [approval.Machine]. The entry overrides the denials that came before it.
func (l *Live) Allow(ctx context.Context, entry string) error {
	entry, err := netrule.ParsePublic(entry)
	if err != nil {
		return err
	}
	rules := netrule.ParseAll([]string{entry}) // A preset, such as "@npm", stands for several rules.
	if slices.ContainsFunc(rules, netrule.Rule.IsRequestRule) && !l.network.CanInspectRequests() {
		return errCannotInspect
	}

	return l.decide(ctx, func(d decisions) decisions {
		// A denial wins over the allow list, so the entry also becomes an exception to every denial so far.
		denied := slices.Clone(d.denied)
		for i := range denied {
			denied[i].Except = slices.Concat(denied[i].Except, rules)
		}
		return decisions{allowed: append(slices.Clip(d.allowed), entry), denied: denied}
	})
}

// Deny implements [approval.Machine].
func (l *Live) Deny(ctx context.Context, name string) error {
	rule, err := netrule.ParseName(name)
	if err != nil {
		return err
	}
	return l.decide(ctx, func(d decisions) decisions {
		return decisions{allowed: d.allowed, denied: append(slices.Clip(d.denied), netrule.Denial{Rule: rule})}
	})
}

// decide replaces the decisions with the result of change, and puts them in force.
func (l *Live) decide(ctx context.Context, change func(decisions) decisions) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.Current().Sandbox.Network.Mode != config.Allowlist {
		return errNoAllowlist
	}
	l.decisions = change(l.decisions)
	return l.enforce(ctx, l.Current(), nil) // The guest needs no new files.
}
