package project

import (
	"context"
	"errors"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Throwaway is a temporary machine for one command, such as `vivarium run`. It is separate from the machine that
// apply starts, and keeps no disk. It is either a [runner.Machine] in this process, or a machine that is leased from a
// keeper's pool.
type Throwaway interface {
	Exec(context.Context, runner.Command, runner.Stdio) (int, error)
	Destinations(context.Context) []runner.Destination
	EndPrograms(context.Context) error
	Dir() string
	Stop() error
}

// StartThrowaway starts a throwaway machine of a sandbox.
//
// The machine may come from the pool of the sandbox's keeper. If the sandbox's main guest crashes, the keeper exits and
// takes the pool's machines with it. Set noPool if the throwaway's work must survive such a crash.
func (p *Project) StartThrowaway(ctx context.Context, sandbox *config.Sandbox, noPool bool) (Throwaway, error) {
	c, err := p.PlanThrowaway(ctx, sandbox)
	if err != nil {
		return nil, err
	}
	opts, err := p.RealizeThrowaway(ctx, c)
	if err != nil {
		return nil, err
	}

	if p.FitsKeepersPool(c) && !noPool {
		lease, err := p.AcquireFromKeeper(ctx, c)
		if err == nil {
			return lease, nil
		}
		if !errors.Is(err, keeperapi.ErrPoolEmpty) {
			return nil, err
		}
	}

	machine, err := c.Blueprint.Launch(ctx, opts)
	if err != nil {
		return nil, err
	}
	return machine, nil
}

// FitsKeepersPool reports whether a planned throwaway machine can come from the pool of the sandbox's keeper. That
// pool's machines have the settings of the last apply, so they fit only if the plan has no changes.
func (p *Project) FitsKeepersPool(c *Change) bool {
	return c.Next.Sandbox.Pool > 0 && c.Plan.Action == plan.None && !p.Cold
}

// AcquireFromKeeper leases a throwaway machine from the keeper's pool, or returns [keeperapi.ErrPoolEmpty].
// [Project.RealizeThrowaway] must have been called on c.
func (p *Project) AcquireFromKeeper(ctx context.Context, c *Change) (*keeperclient.Lease, error) {
	client := keeperclient.For(c.Dir)
	lease, err := client.Acquire(ctx, c.Blueprint, p.Progress)
	if errors.Is(err, keeperapi.ErrPoolEmpty) {
		// The pool may be out of date, for example after a tool was upgraded, so give it the current blueprint. If that call
		// fails, the only cost is that the next run gets no machine from the pool either.
		_ = client.SetPoolTemplate(ctx, c.Blueprint)
	}
	return lease, err
}

// PlanThrowaway resolves a sandbox for a throwaway machine, and asks the user to approve its grants.
func (p *Project) PlanThrowaway(ctx context.Context, sandbox *config.Sandbox) (*Change, error) {
	dir, err := state.For(p.Path, sandbox.Name)
	if err != nil {
		return nil, err
	}
	current := currentState{dir: dir}
	if sandbox.Pool > 0 { // the keeper matters only for its pool
		current.status = keeperclient.For(dir).Status(ctx)
	}
	current.applied, err = dir.Applied()
	if err != nil {
		return nil, err
	}

	c, err := p.planFrom(ctx, current, sandbox, plan.Options{IgnoreSetupInputs: true})
	if err != nil {
		return nil, err
	}
	if err := p.authorize(c); err != nil {
		return nil, err
	}
	return c, dir.Create()
}

// PlanThrowawayForTask is like [Project.PlanThrowaway], but also installs the agents that the host lacks.
func (p *Project) PlanThrowawayForTask(ctx context.Context, sandbox *config.Sandbox) (*Change, error) {
	c, err := p.PlanThrowaway(ctx, sandbox)
	if err != nil {
		return nil, err
	}
	return p.withAgentsInstalled(ctx, c)
}

// RealizeThrowaway builds the blueprint of a planned throwaway machine, and returns the options to launch it with.
func (p *Project) RealizeThrowaway(ctx context.Context, c *Change) (runner.Options, error) {
	opts := keeper.ThrowawayOptions(c.Dir)
	opts.Inputs = p.withLastInputs(c.Dir, c.Last).Inputs
	opts.Progress = p.Progress
	opts.Cold = p.Cold
	opts.FreshSetup = p.FreshSetup
	opts = p.withNetworkPrompts(c, opts)
	p.recordAgents(c)
	return opts, p.realize(ctx, c, opts)
}

// withNetworkPrompts returns opts with the prompts for a machine that runs in this process. A guest can ask to reach a
// name that its allowlist lacks. The user is then told on the terminal, as well as by the usual desktop notification.
func (p *Project) withNetworkPrompts(c *Change, opts runner.Options) runner.Options {
	// The user's decisions reach a machine through a socket in opts.Approvals, which is left behind if this process is
	// killed. So a machine that never asks gets no socket.
	neverAsks := c.Next.Sandbox.Network.AskTimeout == 0
	if neverAsks {
		opts.Approvals = ""
		return opts
	}

	defaults := keeper.ThrowawayOptions(c.Dir)
	opts.Approvals = defaults.Approvals
	opts.Asked = func(request runner.HostRequest) {
		p.Progress("vivarium: the guest waits to reach " + request.Rule + "; to decide, run `vivarium net --watch`")
		defaults.Asked(request) // shows the desktop notification
	}
	return opts
}
