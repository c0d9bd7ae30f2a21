package project

import (
	"context"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file gets agents ready to start.

// An AgentRequest names an agent that is about to start.
type AgentRequest struct {
	// Name may be empty if the sandbox has only one agent.
	Name string
	// ForTask is false for the agent's interactive interface.
	ForTask bool
	// BeforeBoot, if it is not nil, is called once the agent has been checked, and before anything boots. It is called
	// even if the sandbox is already running.
	BeforeBoot func(Target, config.Agent) error
}

// PrepareAgent returns one of a sandbox's agents, once that agent can start. It checks the agent first,
// then boots the sandbox if necessary, and then gives the keeper the keys that this process can read.
func (p *Project) PrepareAgent(ctx context.Context, dir state.Dir, request AgentRequest) (config.Agent, error) {
	var sandbox *config.Sandbox
	var agent config.Agent
	checkName := func(declared *config.Sandbox) error {
		_, err := manager.FindAgent(declared, request.Name)
		return err
	}
	prepare := func(target Target) (err error) {
		sandbox = target.Sandbox
		agent, err = p.checkAgent(ctx, target, request)
		if err != nil {
			return err
		}
		if request.BeforeBoot == nil {
			return nil
		}
		return request.BeforeBoot(target, agent)
	}
	if err := p.EnsureRunningWithChecks(ctx, dir, Checks{BeforeApproval: checkName, BeforeUse: prepare}); err != nil {
		return agent, err
	}
	return agent, handOverKeys(ctx, dir, sandbox, agent, request.ForTask)
}

// checkAgent makes every check of an agent that needs no keeper.
func (p *Project) checkAgent(ctx context.Context, target Target, request AgentRequest) (config.Agent, error) {
	sandbox := target.Sandbox
	agent, err := manager.FindAgent(sandbox, request.Name)
	if err != nil {
		return agent, err
	}
	if target.boot == nil {
		// The sandbox is already running, but the user may have revoked an approval since it booted.
		return agent, p.requireGrants(sandbox.Name, trust.ForAgent(sandbox, agent))
	}
	if err := target.boot.CheckAgentCommands(agent, request.ForTask); err != nil {
		return agent, err
	}
	return agent, checkKeyIsReadable(ctx, sandbox, agent)
}

// checkKeyIsReadable checks, before a boot, that this process can read an API key for the agent. The new keeper gets
// its keys from this process.
func checkKeyIsReadable(ctx context.Context, sandbox *config.Sandbox, agent config.Agent) error {
	// Skip the check if any key comes from a command. The boot is about to run that command, which should not run twice.
	for _, provider := range sandbox.ProvidersOf(agent) {
		if len(provider.Command) > 0 {
			return nil
		}
	}
	keys, err := manager.ReadKeys(ctx, sandbox, []config.Agent{agent}, false /* runCommands */)
	if len(keys) > 0 { // an agent that may use several providers can start with any one key
		return nil
	}
	return err
}

// CheckAgentCommands returns an error if the guest would lack a command that an agent needs. The error names the
// command.
func (c *Change) CheckAgentCommands(agent config.Agent, forTask bool) error {
	missing := c.Blueprint.MissingCommands()
	for _, name := range manager.RequiredPackages(agent, forTask) {
		command := missing[name]
		if command == "" {
			continue
		}
		err := fmt.Errorf("agent %q needs %q, which is not on PATH; the host image uses the host's own programs",
			agent.Name, command)
		return hint.Wrap(err, hostimage.InstallHint(command))
	}
	return nil
}

// handOverKeys gives the keeper an agent's keys. If the agent cannot start, it returns an error that says why. Some
// keys come from a command, which may be slow or ask for a password. So handOverKeys runs those commands only if the
// agent cannot start with the other keys.
func handOverKeys(ctx context.Context, dir state.Dir, sandbox *config.Sandbox, agent config.Agent, forTask bool) error {
	handOver := func(runCommands bool) error {
		keys, readErr := manager.ReadKeys(ctx, sandbox, []config.Agent{agent}, runCommands)
		request := keeperapi.CheckAgentRequest{Name: agent.Name, ForTask: forTask, Keys: keys}
		err := keeperclient.For(dir).CheckAgent(ctx, request)
		if err != nil && readErr != nil { // this process knows better than the keeper why a key is missing
			return readErr
		}
		return err
	}
	if err := handOver(false /* runCommands */); err == nil {
		return nil
	}
	return handOver(true /* runCommands */)
}

// readAllKeys reads the keys of all of a sandbox's agents. A key that cannot be read is not an error, because it
// affects only the agents that need it. If warn is set, the user gets a warning.
func (p *Project) readAllKeys(ctx context.Context, sandbox *config.Sandbox, warn bool) secret.Keys {
	keys, err := manager.ReadKeys(ctx, sandbox, sandbox.Agents, true /* runCommands */)
	if err != nil && warn {
		p.Progress(fmt.Sprintf("warning: %v; the rest works without it", err))
	}
	return keys
}

// CheckKeeperIsCurrent returns an error if a sandbox is running under the keeper of an older vivarium, which would
// ignore the task settings that it does not know, such as a verify command.
func CheckKeeperIsCurrent(ctx context.Context, dir state.Dir) error {
	if keeperclient.For(dir).Status(ctx).LegacyKeeper {
		return keeperclient.ErrOldKeeper
	}
	return nil
}
