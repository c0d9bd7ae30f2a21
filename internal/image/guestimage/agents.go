package guestimage

// This file installs the agents that a guest needs, and that neither the host nor the image has.

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/npmagent"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// MissingAgents returns the agents of a sandbox that the image lacks, each at the version that would be installed.
func (i *Image) MissingAgents(sandbox *config.Sandbox) []npmagent.Agent {
	var agents []npmagent.Agent
	for _, kind := range agentkind.All() {
		if i.Tools.Missing[kind.NixPackage] != "" {
			version := cmp.Or(sandbox.AgentPins[kind.NPMPackage], kind.TestedVersion)
			agents = append(agents, npmagent.Agent{Kind: kind, Version: version})
		}
	}
	return agents
}

// pinnedAgent returns the agent whose nixpkgs name is nixPackage, at the version that the lock file pins. ok is false
// if the package is not an agent, or if its version is not pinned.
func pinnedAgent(sandbox *config.Sandbox, nixPackage string) (agent npmagent.Agent, ok bool) {
	for _, kind := range agentkind.All() {
		version := sandbox.AgentPins[kind.NPMPackage]
		if kind.NixPackage == nixPackage && version != "" {
			return npmagent.Agent{Kind: kind, Version: version}, true
		}
	}
	return npmagent.Agent{}, false
}

// InstallAgent puts an agent in the cache, unless it is there already. [Builder.Plan] uses the cached agent only once
// the lock file pins the agent's version.
func InstallAgent(ctx context.Context, agent npmagent.Agent, request BuildRequest) error {
	dir, err := agent.Dir()
	if err != nil {
		return err
	}
	return hostfs.MakeOnce(ctx, dir, func(target string) error { return installInGuest(ctx, agent, request, target) })
}

func installInGuest(ctx context.Context, agent npmagent.Agent, request BuildRequest, target string) error {
	registry, err := npmagent.UsersRegistry(ctx)
	if err != nil {
		return err
	}
	// Check that the registry is reachable. On a host that is offline, this request fails at once, whereas npm would keep
	// trying for minutes.
	if _, err := registry.Resolve(ctx, agent.Kind, agent.Version); err != nil {
		return err
	}

	// The installer runs the host's Node. If Node is in the user's home directory, the user must approve that.
	installer := installerSandbox(request.Sandbox, registry)
	for _, grant := range (hostBuilder{}).Plan(ctx, PlanRequest{Sandbox: installer}).Grants {
		if err := request.Approve(grant); err != nil {
			return err
		}
	}
	request.Progress(fmt.Sprintf("Installing %s in a guest", agent))
	const noDiskDir = "" // The guest's disk is not kept.
	guest, err := request.StartBuilder(ctx, installer, noDiskDir)
	if err != nil {
		return fmt.Errorf("starting the guest: %w", err)
	}
	installErr := agent.InstallIn(ctx, guest.AsUser, registry, target)
	return errors.Join(installErr, guest.Stop())
}

// installerSandbox returns the settings of the guest that installs an agent. The guest uses the sandbox's backend. It
// gets nothing else from the sandbox, because the installed agent goes into a cache that every project shares. The
// guest can reach only the registry.
func installerSandbox(sandbox *config.Sandbox, registry npmagent.Registry) *config.Sandbox {
	return &config.Sandbox{
		Name:       "installer",
		Dir:        sandbox.Dir,
		Image:      config.HostImage,
		Isolation:  sandbox.Isolation,
		Hypervisor: sandbox.Hypervisor,
		Channel:    sandbox.Channel,
		CPUs:       1,
		Memory:     2 << 30,
		Disk:       2 * npmagent.MaxSize, // room for the agent, and for npm's cache of its tarballs
		Tools:      []string{"nodejs"},
		Workspace:  config.Share{Mode: config.NoShare},
		Network: config.Network{
			Mode:         config.Allowlist,
			Allow:        []string{registry.Rule()},
			AllowPrivate: []string{registry.Rule()}, // The user chose the registry, which may have a private address.
		},
	}
}
