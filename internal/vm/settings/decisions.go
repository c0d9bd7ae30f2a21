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
// the machine stops, whatever is applied meanwhile.

var _ approval.Machine = (*Live)(nil)

// decisions are never changed, only replaced.
type decisions struct {
	// allowed holds entries for the allow list.
	allowed []string
	denied  []netrule.Rule
}

// appliedTo returns a copy of a sandbox whose allowlist includes the allowed entries.
func (d decisions) appliedTo(sandbox *config.Sandbox) *config.Sandbox {
	widened := *sandbox
	if widened.Network.Mode == config.Allowlist {
		widened.Network.Allow = slices.Concat(sandbox.Network.Allow, d.allowed)
	}
	return &widened
}

var (
	errNoAllowlist = hint.Wrap(errors.New("the sandbox has no allowlist"),
		"to get one, write `allow = []` in its network block, and run `vivarium apply`")
	errCannotInspect = hint.Wrap(
		errors.New("a preset or a rule with a method needs a certificate that the guest gets only when it boots"),
		"put the entry in vivarium.hcl, for example with --save, and run `vivarium apply` to restart the sandbox")
)

// Pending implements [approval.Machine].
func (l *Live) Pending(ctx context.Context) []approval.Request { return l.network.Pending(ctx) }

// Allow implements [approval.Machine]. It undoes an earlier denial of the entry's names.
func (l *Live) Allow(ctx context.Context, entry string) error {
	entry, err := netrule.ParsePublic(entry)
	if err != nil {
		return err
	}
	rules := netrule.ParseAll([]string{entry})
	if slices.ContainsFunc(rules, netrule.Rule.IsRequestRule) && !l.network.CanInspectRequests() {
		return errCannotInspect
	}

	isUndone := func(denied netrule.Rule) bool {
		return slices.ContainsFunc(rules, func(r netrule.Rule) bool { return denied.HasName(r.Name) })
	}
	return l.decide(ctx, func(d decisions) decisions {
		return decisions{
			allowed: append(slices.Clip(d.allowed), entry),
			denied:  slices.DeleteFunc(slices.Clone(d.denied), isUndone),
		}
	})
}

// Deny implements [approval.Machine].
func (l *Live) Deny(ctx context.Context, name string) error {
	rule, err := netrule.ParseName(name)
	if err != nil {
		return err
	}
	return l.decide(ctx, func(d decisions) decisions {
		return decisions{allowed: d.allowed, denied: append(slices.Clip(d.denied), rule)}
	})
}

func (l *Live) decide(ctx context.Context, change func(decisions) decisions) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.Current().Sandbox.Network.Mode != config.Allowlist {
		return errNoAllowlist
	}
	l.decisions = change(l.decisions)
	return l.enforce(ctx, l.Current(), nil)
}
