package project

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/failpoint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/vm/programs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// Apply makes a sandbox run as declared, and returns the change that it made.
//
// It takes the sandbox's lock, reads the state, makes a plan, and then carries out that plan.
func (p *Project) Apply(ctx context.Context, sandbox *config.Sandbox, opts plan.Options) (*Change, error) {
	dir, err := state.For(p.Path, sandbox.Name)
	if err != nil {
		return nil, err
	}
	lock, err := lockSandbox(ctx, dir, p.Progress)
	if err != nil {
		return nil, err
	}
	defer lock.Close()

	c, err := p.Plan(ctx, sandbox, opts)
	if err != nil {
		return nil, err
	}
	if err := p.authorize(c); err != nil {
		return nil, err
	}
	c, err = p.withAgentsInstalled(ctx, c)
	if err != nil {
		return nil, err
	}
	return c, p.execute(ctx, c)
}

// execute carries out an authorized change. The caller holds the sandbox's lock. The checks and the build come before
// the old machine is stopped, so that machine keeps running if they fail.
func (p *Project) execute(ctx context.Context, c *Change) error {
	if err := p.refuse(ctx, c); err != nil {
		return err
	}
	for _, warning := range c.MissingCommandWarnings() {
		p.Progress(warning)
	}
	p.recordAgents(c)

	// With --override-input, the replacement for a flake's input may have changed since the last apply, and only a build
	// can tell.
	needsBuild := c.Plan.Boots() || len(p.Inputs) > 0
	if needsBuild {
		if err := p.build(ctx, c); err != nil {
			return err
		}
	}
	if c.Plan.Boots() {
		return p.reboot(ctx, c)
	}
	return p.updateLive(ctx, c, needsBuild)
}

// refuse returns the first of a change's refusals, or nil.
func (p *Project) refuse(ctx context.Context, c *Change) error {
	refusals := p.Refusals(ctx, c)
	if len(refusals) == 0 {
		return nil
	}
	return refusals[0].Err
}

// build builds or fetches everything that the guest boots from. If the result is not the image that was last applied,
// the change becomes a rebuild.
func (p *Project) build(ctx context.Context, c *Change) error {
	if c.Last == nil && c.Next.Sandbox.Image == config.AutoImage {
		p.Progress(fmt.Sprintf("Using the %s image for sandbox %q", c.Next.Image, c.Dir.Name))
	}
	opts := keeper.ThrowawayOptions(c.Dir) // To cache the setup's result, the build boots a temporary machine.
	opts.Inputs = p.Inputs
	opts.Cold = p.Cold
	opts.FreshSetup = c.opts.Fresh
	// Only a new disk can use the setup's cached result. If the sandbox keeps its disk, point the build at that disk, and
	// the build skips caching the setup.
	if c.keepsDisk() {
		opts.Dir = c.Dir.Root
	}
	if err := p.realize(ctx, c, p.withNetworkPrompts(c, opts)); err != nil {
		return err
	}
	if c.Last == nil || c.Next.Built == c.Last.Built {
		return nil
	}

	// The build has produced a different image, so plan again. The revised plan always boots the sandbox.
	alreadyPlannedBoot := c.Plan.Boots()
	revised, err := plan.Make(c.observed, c.Next, c.opts)
	if err != nil {
		return err
	}
	c.Plan = revised
	if alreadyPlannedBoot { // execute has already checked the reasons to refuse a boot
		return nil
	}
	return p.refuse(ctx, c)
}

// updateLive changes a running sandbox without a restart. It is needed even if the plan has no action: it stores new
// values of --image, --hypervisor and --isolation, and sends the keeper the current value of each secret.
//
// built says whether [Project.build] has run. A build reads the secrets, so updateLive then need not read them again.
func (p *Project) updateLive(ctx context.Context, c *Change, built bool) error {
	sandbox := c.Next.Sandbox
	client := keeperclient.For(c.Dir)
	c.Next.Built = c.Last.Built

	secrets := c.Blueprint.Secrets()
	if !built {
		var err error
		secrets, err = runner.ReadSecrets(ctx, sandbox)
		if err != nil {
			p.Progress(fmt.Sprintf("warning: sandbox %q keeps the secrets that it has: %v", sandbox.Name, err))
		}
	}

	if c.Plan.AddsTools {
		p.Progress(fmt.Sprintf("Copying the tools of its agents into sandbox %q, which keeps running", sandbox.Name))
		if err := client.AddTools(ctx, c.Blueprint); err != nil {
			return err
		}
	}

	warnOfMissingKeys := c.Plan.AddsTools
	keys := p.readAllKeys(ctx, sandbox, warnOfMissingKeys)
	status, err := client.Update(ctx, keeperapi.UpdateRequest{Applied: c.Next, Secrets: secrets, Keys: keys})
	if err != nil {
		return err
	}
	c.Status = status
	return p.updatePool(ctx, c, built)
}

// updatePool passes the new settings to a running sandbox's pool, after a change that needed no restart. built says
// whether the change's blueprint has been built already.
func (p *Project) updatePool(ctx context.Context, c *Change, built bool) error {
	if c.Next.Sandbox.Pool == 0 && c.Last.Sandbox.Pool == 0 {
		return nil
	}
	if c.Next.Sandbox.Pool > 0 && !built {
		if err := c.Blueprint.Build(ctx, runner.Options{Inputs: p.Inputs}); err != nil {
			return err
		}
	}
	return keeperclient.For(c.Dir).SetPoolTemplate(ctx, c.Blueprint)
}

// reboot stops the old machine, if there is one, and starts a keeper for the new machine.
func (p *Project) reboot(ctx context.Context, c *Change) error {
	// Another process may have taken a port during the build.
	// (failpoint.Step fails only in tests, which use it to inject a fault.)
	if err := errors.Join(c.checkPorts(), failpoint.Step()); err != nil {
		return err
	}
	if c.Plan.IgnoresHideList {
		p.Progress("warning: the guest's copy keeps the files that it has; " +
			"`vivarium apply --fresh` takes a new copy with the new hide list")
	}
	if c.LeavesSystemChanges() {
		p.Progress(LeftChangesWarning)
	}
	keys := p.readAllKeys(ctx, c.Next.Sandbox, true /* warn */)

	if err := p.stopOldMachine(ctx, c); err != nil {
		return err
	}
	if err := p.markPersistence(c); err != nil {
		return err
	}
	if c.Plan.RerunsSetup {
		if err := programs.ForgetSetup(c.Dir.Root); err != nil {
			return err
		}
	}

	message := fmt.Sprintf("Booting sandbox %q", c.Dir.Name)
	if c.Next.Sandbox.Setup != nil {
		message += ", and running its setup if need be; `vivarium logs --setup --follow` shows that"
	}
	p.Progress(message)
	hadClone := HasClone(c.Dir)
	keeperConfig := keeper.Config{Blueprint: c.Blueprint, Applied: c.Next, Keys: keys, Cold: p.Cold}
	status, err := keeper.Start(ctx, c.Dir, keeperConfig)
	if err != nil {
		return err
	}
	c.Status = status
	if machine := status.Status; machine != nil && machine.Warning != "" {
		p.Progress("warning: " + machine.Warning)
	}
	if !hadClone {
		p.WarnAboutClone(c.Dir.Path(clone.DirName))
	}
	return nil
}

// stopOldMachine stops the sandbox, and deletes its disk or its clone if the plan says so.
//
// The guest has kept running since the plan was made, perhaps through a long build. So stopOldMachine first
// drains the sandbox, which keeps new work from starting, and then checks the plan's conditions once more.
func (p *Project) stopOldMachine(ctx context.Context, c *Change) error {
	resume, err := drain(ctx, c.Dir, c.opts.Force)
	if err != nil {
		return c.explainBusy(err)
	}
	defer resume()

	if err := p.confirmRestart(ctx, c); err != nil {
		return err
	}
	if c.Plan.MustBeDelivered {
		if err := refuseToLoseTaskWork(ctx, c.Dir); err != nil {
			return err
		}
	}
	if c.Plan.MustBePulled {
		if err := refuseToLoseClone(ctx, c.Dir); err != nil {
			return err
		}
	}

	if c.Plan.DiskIsWrongKind {
		p.Progress(fmt.Sprintf("Sandbox %q starts on an empty disk, as %v", c.Dir.Name, runner.ErrOtherDisk))
	}
	if err := errors.Join(stop(ctx, c.Dir, c.Plan.DropsDisk, p.Progress), failpoint.Step()); err != nil {
		return err
	}
	if !c.Plan.DropsClone {
		return nil
	}
	return os.RemoveAll(c.Dir.Path(clone.DirName))
}

// confirmRestart names the shells and commands that a restart would end. Unless the change is forced,
// it also asks the user whether to go on, if the user is there to answer.
func (p *Project) confirmRestart(ctx context.Context, c *Change) error {
	status := keeperclient.For(c.Dir).Status(ctx) // the plan's status may be as old as the build
	commands := status.Commands
	if status.LegacyKeeper || status.State == keeperapi.Unresponsive {
		commands = []string{"any shell or command that is running; its keeper cannot list them"}
	}
	if len(commands) == 0 {
		return nil
	}
	p.Progress(fmt.Sprintf("Restarting sandbox %q interrupts:\n  %s", c.Dir.Name, strings.Join(commands, "\n  ")))
	if c.opts.Force || p.Proceed == nil || p.Proceed("Restart it?") {
		return nil
	}
	return hint.Wrap(fmt.Errorf("sandbox %q was not restarted", c.Dir.Name),
		"apply again when those commands have ended, or pass --force")
}

// lockSandbox waits until no other command is changing a sandbox. Closing the result lets the next command in.
func lockSandbox(ctx context.Context, dir state.Dir, progress func(string)) (*os.File, error) {
	return dir.Lock(ctx, func() { progress(fmt.Sprintf("Waiting for another command on sandbox %q", dir.Name)) })
}
