package ondemand

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/pool"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file turns a template into a running machine.

// template reads vivarium.hcl, and returns the settings for a template's machines. name and isDefault are as in [Spec].
func (m *Manager) template(name string, isDefault bool) (*config.Sandbox, error) {
	declared, err := m.project.Sandboxes()
	if err != nil {
		return nil, err
	}
	var names []string
	for _, sandbox := range declared {
		if sandbox.Name == name {
			return isolated(sandbox), nil
		}
		names = append(names, sandbox.Name)
	}
	if isDefault && len(declared) > 0 {
		return isolated(slices.MinFunc(declared, config.CompareByPosition)), nil
	}
	err = errkind.NotFound.Mark(fmt.Errorf("there is no template %q, since vivarium.hcl has no such sandbox", name))
	return nil, hint.Wrap(err, hint.Suggest(name, names))
}

// isolated returns a copy of a sandbox's settings that is fit to be a template. Its guests cannot change the host's
// files, and forward no ports, so many of them can run at once.
func isolated(sandbox *config.Sandbox) *config.Sandbox {
	template := *sandbox
	if template.Workspace.Mode != config.NoShare {
		template.Workspace.Mode = config.Clone
	}
	template.Shares = slices.Clone(template.Shares)
	for i := range template.Shares {
		template.Shares[i].Mode = config.ReadOnly
	}
	template.Network.Forwards = nil
	// Never ask the user about a destination. An approved name would stay reachable after a client has closed the network.
	template.Network.AskTimeout = 0
	return &template
}

// Prepare asks the user to approve each template's grants, builds the templates that have a pool, and starts to fill
// those pools. It fails only if no template can be used. For any other template that cannot be used, it prints a
// warning. interactive is a copy of the manager's project that may prompt the user, which the manager's own may not.
func (m *Manager) Prepare(ctx context.Context, interactive *project.Project) error {
	declared, err := interactive.Sandboxes()
	if err != nil {
		return err
	}
	var errs []error
	for _, sandbox := range declared {
		if err := m.prepare(ctx, interactive, isolated(sandbox)); err != nil {
			errs = append(errs, fmt.Errorf("template %q: %w", sandbox.Name, err))
		}
	}
	if len(errs) == len(declared) {
		return errors.Join(errs...)
	}
	for _, err := range errs {
		interactive.Progress(fmt.Sprint("warning: ", err))
	}
	return nil
}

func (m *Manager) prepare(ctx context.Context, interactive *project.Project, template *config.Sandbox) error {
	c, err := interactive.PlanThrowaway(ctx, template)
	if err != nil {
		return err
	}
	if template.Pool == 0 {
		return nil
	}
	opts, err := interactive.RealizeThrowaway(ctx, c)
	if err != nil {
		return err
	}
	m.keepSpares(c, opts)
	return nil
}

// start returns a fresh machine of a template. The machine comes from a pool, if the template has a pool with a spare.
func (m *Manager) start(ctx context.Context, template *config.Sandbox) (machine, error) {
	endClaim := m.claimSpare(template.Name)
	defer endClaim()
	c, err := m.project.PlanThrowaway(ctx, template)
	if err != nil {
		return nil, err
	}
	opts, err := m.project.RealizeThrowaway(ctx, c)
	if err != nil {
		return nil, err
	}

	pooled, err := m.acquire(ctx, c, opts)
	endClaim()
	if err == nil {
		return pooled, nil
	}
	poolIsEmpty := errors.Is(err, keeperapi.ErrPoolEmpty) || errors.Is(err, pool.ErrEmpty)
	if !poolIsEmpty {
		return nil, err
	}
	launched, err := c.Blueprint.Launch(ctx, opts)
	if err != nil {
		return nil, err
	}
	return localMachine{Machine: launched, stop: launched.Stop}, nil
}

// A machine is a *keeperclient.Lease or a [localMachine].
type machine interface {
	Exec(context.Context, runner.Command, runner.Stdio) (int, error)
	Dial(ctx context.Context, host string, port uint16) (*runner.Conn, error)
	SetPaused(ctx context.Context, paused bool) error
	Update(context.Context, *config.Sandbox) error
	ResourceUse(context.Context) (keeperapi.ResourceUse, error)
	Stop() error
}

// A localMachine runs in this process.
type localMachine struct {
	*runner.Machine
	stop func() error
}

func (m localMachine) Dial(_ context.Context, host string, port uint16) (*runner.Conn, error) {
	return m.Machine.Dial(host, port)
}

func (m localMachine) SetPaused(_ context.Context, paused bool) error {
	if paused {
		return m.Pause()
	}
	return m.Resume()
}

func (m localMachine) Update(ctx context.Context, sandbox *config.Sandbox) error {
	return m.Machine.Update(ctx, sandbox, nil /* secrets */)
}

func (m localMachine) ResourceUse(context.Context) (keeperapi.ResourceUse, error) {
	return keeperapi.ResourceUseOf(m.Machine)
}

func (m localMachine) Stop() error { return m.stop() }
