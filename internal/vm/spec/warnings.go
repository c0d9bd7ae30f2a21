package spec

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/guestimage"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// warnings lists what works, but perhaps not as the user expects. r.Built must be set.
func (r *Resolved) warnings(ctx context.Context) []string {
	return slices.Concat(
		r.Workspace.Warnings(),
		gitWarnings(r.Sandbox, r.Built.User.Git),
		r.PlanWarnings(ctx),
		cpuWarnings(r.Sandbox),
		secretWarnings(r.Sandbox),
		loginWarnings(r.Sandbox),
	)
}

// PlanWarnings returns the warnings that belong in a plan. They cover a tool whose package name asks for a different
// version than the guest will get, settings that have no effect, and ways for the guest to bypass the allowlist.
func (r *Resolved) PlanWarnings(ctx context.Context) []string {
	imageWarnings := guestimage.For(r.Image.Kind).Warnings(ctx, r.Sandbox, r.Workspace.Shares)
	return slices.Concat(
		imageWarnings,
		mountWarnings(r.Sandbox, r.Workspace.Shares),
		secret.DotenvWarnings(r.Sandbox),
		hostedToolWarnings(r.Sandbox),
		notifyWarnings(r.Sandbox),
		r.setupWarnings(),
	)
}

// notifyWarnings warns if the sandbox's notify command is missing, or would be refused.
func notifyWarnings(sandbox *config.Sandbox) []string {
	err := secret.CheckUnattended(sandbox, config.Source{Command: sandbox.Notify})
	if err == nil {
		return nil
	}
	return []string{"warning: notify has no effect: " + termtext.Line(err.Error()) +
		"\nhint: name a command that is installed outside the project"}
}

// hostedToolWarnings warns if the guest's network is limited, but the guest could still reach the internet through a
// model provider's hosted tools, such as web search. With hosted_tools = false, the gateway removes those tools from
// each call. So there is one warning for an agent that bypasses the gateway, and another for a provider that lacks the
// setting.
func hostedToolWarnings(sandbox *config.Sandbox) []string {
	mode := sandbox.Network.Mode
	networkIsLimited := mode == config.Allowlist || mode == config.NoNetwork
	var warnings []string
	for _, agent := range sandbox.Agents {
		disablesHostedTools := func(p config.Provider) bool {
			return p.NoHostedTools && slices.Contains(agentkind.Named(agent.Kind).APIs, p.Name)
		}
		wantsLimit := mode == config.Allowlist || slices.ContainsFunc(sandbox.Providers, disablesHostedTools)
		if callsProviderDirectly(agent) && wantsLimit {
			warnings = append(warnings, fmt.Sprintf(
				"warning: agent %q logs in itself, so vivarium cannot remove web search and web fetch from its model calls\n"+
					"hint: use the gateway, with hosted_tools = false", agent.Name))
		}
		providers := sandbox.ProvidersOf(agent)
		logsInThroughGateway := agent.Login && !callsProviderDirectly(agent)
		if logsInThroughGateway {
			api := agentkind.Named(agent.Kind).APIs[0] // An agent whose login the host keeps has exactly one API.
			providers = append(providers, sandbox.SubscriptionProvider(api))
		}
		for _, provider := range providers {
			if provider.NoHostedTools || !networkIsLimited {
				continue
			}
			warnings = append(warnings, fmt.Sprintf(
				"warning: the guest can reach the internet through the web search and web fetch of provider %q\n"+
					"hint: to remove those tools, write provider %[1]q { hosted_tools = false }", provider.Name))
		}
	}
	slices.Sort(warnings)
	return slices.Compact(warnings)
}

// mountWarnings names each mount of a devcontainer that is not among the shares that the guest gets.
func mountWarnings(sandbox *config.Sandbox, mounted []config.Share) []string {
	var warnings []string
	for _, declared := range sandbox.Shares {
		isMounted := slices.ContainsFunc(mounted, func(share config.Share) bool { return share.Name == declared.Name })
		if !isMounted && strings.HasPrefix(declared.Name, config.DevcontainerMountPrefix) {
			warnings = append(warnings, fmt.Sprintf(
				"warning: the devcontainer's mount of %s is left out, because it is not a directory that can be shared",
				termtext.Line(declared.Source)))
		}
	}
	return warnings
}

// gitWarnings warns if one of the user's git settings could run code that the guest wrote. Suppose that a setting runs
// a script in the workspace. The script itself is protected: the guest's changes to it wait for the user's review. But
// the script may load other files from the workspace, and those are not protected.
func gitWarnings(sandbox *config.Sandbox, user git.UserSettings) []string {
	if sandbox.Workspace.Mode != config.ReadWrite {
		return nil
	}
	var warnings []string
	for _, key := range slices.Sorted(maps.Keys(user.LoadingFromTree)) {
		command := strings.TrimSpace(user.LoadingFromTree[key])
		warnings = append(warnings, fmt.Sprintf(
			"warning: your git runs `%s` for %s, and that loads code from the workspace, which the guest can change\n"+
				`hint: name a command outside the workspace, or use workspace { mode = "clone" }`,
			termtext.Line(command), termtext.Line(key)))
	}
	return warnings
}

// cpuWarnings warns of more CPUs than the host has. Such a guest works, but slowly.
func cpuWarnings(sandbox *config.Sandbox) []string {
	available := cmp.Or(len(sandbox.PinCPUs), runtime.NumCPU())
	if sandbox.CPUs <= available {
		return nil
	}
	return []string{fmt.Sprintf(
		"warning: the guest's %d CPUs share %d of the host's, which slows it\nhint: set cpus = %d, here or in %s",
		sandbox.CPUs, available, available, config.LocalFileName)}
}

// secretWarnings warns if a secret is meant for a network host, but the allowlist keeps the guest from reaching that
// host.
func secretWarnings(sandbox *config.Sandbox) []string {
	if sandbox.Network.Mode != config.Allowlist {
		return nil
	}
	allowed := sandbox.Network.Allow
	if sandbox.Setup != nil {
		allowed = slices.Concat(allowed, sandbox.Setup.Allow)
	}
	const isAllowlist = true
	policy := netrule.New(isAllowlist, allowed, sandbox.Network.AllowPrivate)

	var warnings []string
	for _, declared := range sandbox.Secrets {
		for _, host := range netrule.ParseAll(declared.Hosts) {
			if policy.HasName(host.Name) || strings.HasPrefix(host.Name, "*") {
				continue
			}
			warnings = append(warnings, fmt.Sprintf(
				"warning: secret %q is for %s, which the guest cannot reach\nhint: add %q to allow",
				declared.Name, host.Name, host))
		}
	}
	return warnings
}

// callsProviderDirectly reports whether an agent's model calls bypass the gateway.
func callsProviderDirectly(agent config.Agent) bool {
	return agent.Login && !agentkind.KeepsLoginOnHost(agent.Kind)
}

// loginWarnings names each agent that logs in by itself in a sandbox that has no network.
func loginWarnings(sandbox *config.Sandbox) []string {
	if sandbox.Network.Mode != config.NoNetwork {
		return nil
	}
	var warnings []string
	for _, agent := range sandbox.Agents {
		if callsProviderDirectly(agent) {
			warnings = append(warnings, fmt.Sprintf(
				"warning: agent %q logs in itself, and has no network to do it with\n"+
					"hint: allow its provider's hosts, or use the gateway", agent.Name))
		}
	}
	return warnings
}
