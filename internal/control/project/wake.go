package project

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file boots a sandbox for a command that needs it to be running, such as exec or task add.

// A Target is the sandbox in which a command is about to run something.
type Target struct {
	// Applied has the settings with which the sandbox runs, or is about to boot.
	*state.Applied
	// boot is the change that is about to boot the sandbox. It is nil if the sandbox is already running.
	boot *Change
}

// EnsureRunning boots a sandbox that is not running. The sandbox boots with the settings of its last apply. The
// configuration file is read instead if the sandbox was never applied, or if the user's flags change the settings.
func (p *Project) EnsureRunning(ctx context.Context, dir state.Dir) error {
	return p.EnsureRunningWithChecks(ctx, dir, Checks{})
}

// Checks are what a command does before its sandbox boots. Either function may be nil.
type Checks struct {
	// BeforeApproval is called before the user is asked to approve a boot, so it may only look at the settings.
	// It is not called for a sandbox that is already running.
	BeforeApproval func(*config.Sandbox) error
	// BeforeUse is called after the approval, or at once if the sandbox is already running.
	BeforeUse func(Target) error
}

// EnsureRunningWithChecks is like [Project.EnsureRunning], but first runs checks. If a check fails, nothing is built or
// booted.
func (p *Project) EnsureRunningWithChecks(ctx context.Context, dir state.Dir, checks Checks) error {
	// A running sandbox can be used at once, even while another command holds its lock.
	if status := keeperclient.For(dir).Status(ctx); status.Running() {
		return p.useRunning(dir, status, checks)
	}

	lock, err := lockSandbox(ctx, dir, p.Progress)
	if err != nil {
		return err
	}
	defer lock.Close()
	current, err := readCurrentState(ctx, dir)
	switch {
	case err != nil:
		return err
	case current.status.Running(): // another command has booted the sandbox meanwhile
		return p.useRunning(dir, current.status, checks)
	case current.status.State == keeperapi.Unresponsive: // the guest may still be working, so do not boot over it
		return hint.Wrap(errors.New(current.status.Reason), keeperclient.UnresponsiveHint)
	default:
		return p.bootStopped(ctx, current, checks)
	}
}

func (p *Project) useRunning(dir state.Dir, status keeperapi.Status, checks Checks) error {
	if err := p.checkBackend(dir, status.Backend); err != nil {
		return err
	}
	if checks.BeforeUse == nil {
		return nil
	}
	applied, err := dir.Applied()
	if err != nil {
		return err
	}
	if applied == nil { // the sandbox has just been destroyed
		return keeperapi.ErrNotRunning
	}
	return checks.BeforeUse(Target{Applied: applied})
}

// checkBackend returns an error if the sandbox runs on a different backend than the command's flags ask for.
func (p *Project) checkBackend(dir state.Dir, running string) error {
	if p.Override.Hypervisor == "" && p.Override.Isolation == "" {
		return nil
	}
	last, _ := dir.Applied()
	wanted, err := p.withLastInputs(dir, last).Sandbox()
	if err != nil {
		return err
	}
	if wanted.Backend() == running {
		return nil
	}
	return hint.Wrap(fmt.Errorf("sandbox %q runs on %s, and not on %s", dir.Name, running, wanted.Backend()),
		"give the same flag to `vivarium apply` first")
}

func (p *Project) bootStopped(ctx context.Context, current currentState, checks Checks) error {
	project := p.withLastInputs(current.dir, current.applied)
	sandbox, err := p.sandboxToBoot(current)
	if err != nil {
		return err
	}
	if checks.BeforeApproval != nil {
		if err := checks.BeforeApproval(sandbox); err != nil {
			return err
		}
	}
	c, err := project.planFrom(ctx, current, sandbox, plan.Options{IgnoreSetupInputs: true})
	if err != nil {
		return err
	}
	if err := project.authorize(c); err != nil {
		return err
	}
	c, err = project.withAgentsInstalled(ctx, c)
	if err != nil {
		return err
	}
	if checks.BeforeUse != nil {
		if err := checks.BeforeUse(Target{Applied: c.Next, boot: c}); err != nil {
			return err
		}
	}
	return project.execute(ctx, c)
}

// sandboxToBoot returns the last applied sandbox. It reads the configuration file only if the sandbox was never
// applied, or if the user has given flags that change what the file means.
func (p *Project) sandboxToBoot(current currentState) (*config.Sandbox, error) {
	hasFlags := len(p.Vars) > 0 || len(p.Inputs) > 0 || p.Override != (config.Override{})
	if current.applied == nil || hasFlags {
		return p.withLastInputs(current.dir, current.applied).Sandbox()
	}
	sandbox := current.applied.Sandbox
	// Keep the container image of the last apply. The guest's changes to system files are stored on top of that image, and
	// would be left behind with another one.
	if sandbox.Image.IsContainerImage() {
		sandbox.BuiltImage = current.applied.Built
	}
	// An apply may have grown the disk and then failed, and a disk cannot shrink.
	if info, err := os.Stat(current.dir.Path(runner.DiskFile)); err == nil {
		sandbox.Disk = max(sandbox.Disk, config.Size(info.Size()))
	}
	return sandbox, nil
}

// withLastInputs returns a copy of the project that selects the sandbox of dir. last is that sandbox's last apply, or
// nil. The copy inherits the variables and the flake inputs of last, so that the user need not repeat them.
//
// A --var that the user gives now replaces only that variable. Environ and Inputs are replaced as a whole.
func (p *Project) withLastInputs(dir state.Dir, last *state.Applied) *Project {
	project := *p
	project.Selected = dir.Name
	if last == nil {
		return &project
	}
	project.Vars = map[string]string{}
	maps.Copy(project.Vars, last.Vars)
	maps.Copy(project.Vars, p.Vars)
	if len(p.Environ) == 0 {
		project.Environ = last.Environ
	}
	if len(p.Inputs) == 0 {
		project.Inputs = last.Inputs
	}
	return &project
}

// SettledStatus returns a sandbox's status once no other command is changing the sandbox.
// Unlike a plain status, it cannot mistake the middle of a restart for a stop.
func SettledStatus(ctx context.Context, dir state.Dir) (keeperapi.Status, error) {
	lock, err := dir.Lock(ctx, nil /* waiting */)
	if err != nil {
		return keeperapi.Status{}, err
	}
	defer lock.Close()
	return keeperclient.For(dir).Status(ctx), nil
}

// WarnIfOutdated prints a warning if [Project.Outdated] is true.
func (p *Project) WarnIfOutdated(dir state.Dir) {
	if p.Outdated(dir) {
		p.Progress(fmt.Sprintf(
			"warning: sandbox %q runs as it was last applied, and its file has changed since; see `vivarium plan`",
			dir.Name))
	}
}

// Outdated reports whether a sandbox's settings in the configuration file have changed since the last apply.
func (p *Project) Outdated(dir state.Dir) bool {
	last, _ := dir.Applied()
	if last == nil {
		return false
	}
	sandbox, err := p.withLastInputs(dir, last).Sandbox()
	if err != nil {
		return true
	}
	files, _ := gen.Generate(sandbox)
	return !maps.Equal(files, last.Files)
}
