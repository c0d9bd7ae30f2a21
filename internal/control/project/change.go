package project

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/net/portforward"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Change is what apply would do to one sandbox. It also holds everything that was read to make the plan.
type Change struct {
	Dir  state.Dir
	Plan plan.Plan
	// Last is what was last applied, or nil. Next is what the change applies.
	Last, Next *state.Applied
	Blueprint  *runner.Blueprint
	// Status is the sandbox's status before the change. After [Project.Apply], it is the status after the change.
	Status keeperapi.Status
	// PendingGrants are the grants that the user has not approved yet.
	PendingGrants []trust.Grant
	// HostErr says what this host lacks to run the sandbox, or is nil.
	HostErr *config.Error

	observed plan.Observed
	opts     plan.Options
}

// A currentState is the state of a sandbox from which a plan is made.
type currentState struct {
	dir     state.Dir
	applied *state.Applied
	status  keeperapi.Status
}

func readCurrentState(ctx context.Context, dir state.Dir) (currentState, error) {
	status := keeperclient.For(dir).Status(ctx)
	applied, err := dir.Applied()
	return currentState{dir: dir, applied: applied, status: status}, err
}

// Plan works out what applying a sandbox would do. It changes nothing. [Project.Refusals] then says whether apply would
// refuse the change.
func (p *Project) Plan(ctx context.Context, sandbox *config.Sandbox, opts plan.Options) (*Change, error) {
	dir, err := state.For(p.Path, sandbox.Name)
	if err != nil {
		return nil, err
	}
	current, err := readCurrentState(ctx, dir)
	if err != nil {
		return nil, err
	}
	return p.planFrom(ctx, current, sandbox, opts)
}

// planFrom is [Project.Plan] for a caller that has already read the sandbox's state.
func (p *Project) planFrom(
	ctx context.Context,
	s currentState,
	sandbox *config.Sandbox,
	opts plan.Options,
) (*Change, error) {
	c := &Change{Dir: s.dir, Last: s.applied, Status: s.status, opts: opts}

	autoImage := config.AutoImage
	if c.Last != nil {
		autoImage = c.Last.Image // "auto" keeps meaning the same image until the sandbox is destroyed
	}
	var err error
	c.Blueprint, err = runner.PrepareWith(ctx, sandbox, autoImage)
	if err != nil {
		// If the host merely lacks what a setting asks for, there is still a blueprint, and planning can go on.
		hostErr, isHostErr := errors.AsType[*config.Error](err)
		if c.Blueprint == nil || !isHostErr {
			return nil, err
		}
		c.HostErr = hostErr
	}
	c.PendingGrants, err = trust.Pending(p.Path, c.Blueprint.Grants())
	if err != nil {
		return nil, err
	}

	c.Next = p.newApplied(sandbox, c.Blueprint, c.Last)
	c.observed = p.observe(s, sandbox, opts)
	c.Plan, err = plan.Make(c.observed, c.Next, opts)
	if err != nil {
		return nil, err
	}
	keepsSetupResult := c.Last != nil && c.keepsDisk() && !c.Plan.RerunsSetup && !c.Plan.DropsClone
	if keepsSetupResult {
		c.Next.SetupInputs = c.Last.SetupInputs // Keep the inputs with which the setup last ran on this disk.
	}
	return c, nil
}

// newApplied returns the record that the keeper stores once the sandbox runs.
func (p *Project) newApplied(sandbox *config.Sandbox, blueprint *runner.Blueprint, last *state.Applied) *state.Applied {
	// If any boot input changes, the sandbox must restart.
	bootInputs := blueprint.Folders() // the identity of each share's source directory
	if hash := trust.DevshellHash(sandbox); hash != "" {
		bootInputs = append(bootInputs, hash)
	}
	// A script that supplies a key is a protected file, so the guest's changes to it need review. The list of protected
	// files is fixed at boot, so a change in the list of these scripts must restart the sandbox.
	for _, provider := range sandbox.Providers {
		bootInputs = append(bootInputs, secret.CommandFiles(sandbox, provider.Source)...)
	}

	return &state.Applied{
		Sandbox:     sandbox,
		Files:       blueprint.Files(),
		Image:       blueprint.Image(),
		Built:       blueprint.Built(),
		Shares:      blueprint.Shares(),
		BootInputs:  bootInputs,
		SetupInputs: blueprint.SetupInputs(),
		Missing:     blueprint.Missing(),
		CanAddTools: blueprint.ToolsCanBeAdded(),
		Override:    p.effectiveOverride(sandbox.Name, last),
		Vars:        p.Vars,
		Environ:     p.Environ,
		Inputs:      p.Inputs,

		InstalledAgents: blueprint.InstalledAgents(),
	}
}

// observe returns the input for [plan.Make]: the current state, plus what the plan needs to know about the sandbox's
// disk.
func (p *Project) observe(s currentState, sandbox *config.Sandbox, opts plan.Options) plan.Observed {
	observed := plan.Observed{
		Applied: s.applied,
		Running: s.status.Running(),
		DiskErr: runner.CheckDisk(s.dir.Root, sandbox),
	}
	mayDropDisk := opts.Fresh || observed.DiskErr != nil
	if mayDropDisk { // Otherwise the plan does not need to know.
		observed.DiskIsPersistent = p.isPersistent(s.dir)
	}
	if record, _ := clone.Load(s.dir.Path(clone.DirName)); record != nil {
		observed.CloneSource = record.Source
		observed.HasClone = HasClone(s.dir)
	}
	return observed
}

// Refusals returns every reason why apply would refuse a change, apart from HostErr and PendingGrants.
// It changes nothing, but it may run git in the guest to see whether the guest's clone has new work.
func (p *Project) Refusals(ctx context.Context, c *Change) []plan.Refusal {
	var hazards plan.Hazards
	if c.Plan.Boots() {
		hazards.PortInUse = c.checkPorts()
	}
	if c.Plan.MustBeIdle {
		hazards.Busy = c.explainBusy(checkIdle(ctx, c.Dir, c.Status))
	}
	if c.Plan.MustBeDelivered {
		hazards.Undelivered = refuseToLoseTaskWork(ctx, c.Dir)
	}
	if c.Plan.MustBePulled {
		hazards.Unpulled = explainUnpulled(checkPulled(ctx, c.Dir, false /* endPrograms */))
	}
	return c.Plan.Refusals(hazards)
}

// checkPorts returns an error if a forwarded port is taken by anything but the sandbox's own keeper.
func (c *Change) checkPorts() error {
	for _, forward := range c.Next.Sandbox.Network.Forwards {
		err := portforward.CheckFree(forward)
		if err == nil {
			continue
		}
		inUse, ok := errors.AsType[portforward.PortInUseError](err)
		heldByKeeper := ok && inUse.PID != 0 && inUse.PID == c.Status.Keeper
		if !heldByKeeper {
			return err
		}
	}
	return nil
}

// explainBusy wraps busy, an error that names running work, to say that the change would restart the sandbox. It
// returns nil if busy is nil.
func (c *Change) explainBusy(busy error) error {
	if busy == nil {
		return nil
	}
	return fmt.Errorf("sandbox %q would restart, and %w", c.Dir.Name, busy)
}

// Diff returns the unified diff of the generated files since the last apply.
func (c *Change) Diff() string {
	var lastFiles gen.Files
	if c.Last != nil {
		lastFiles = c.Last.Files
	}
	return gen.Diff(c.Dir.Name, lastFiles, c.Next.Files)
}

// MissingCommands returns the sorted names of the agents' commands that are missing from the host.
func (c *Change) MissingCommands() []string {
	return slices.Sorted(maps.Values(c.Blueprint.MissingCommands()))
}

// MissingCommandWarnings returns a warning for each of [Change.MissingCommands].
func (c *Change) MissingCommandWarnings() []string {
	var warnings []string
	for _, command := range c.MissingCommands() {
		warnings = append(warnings, fmt.Sprintf(
			"warning: the agents of sandbox %q need %q, which is not on PATH\nhint: %s",
			c.Dir.Name, command, hostimage.InstallHint(command)))
	}
	return warnings
}

// PlannedInstallWarnings is like [Change.MissingCommandWarnings], but says which agents apply would try to install.
func (c *Change) PlannedInstallWarnings() []string {
	warnings := c.MissingCommandWarnings() // one for each missing command, in the same order
	for i, command := range c.MissingCommands() {
		isAgent := slices.ContainsFunc(agentkind.All(), func(kind agentkind.Kind) bool { return kind.Command == command })
		if isAgent {
			warnings[i] += "; otherwise `vivarium apply` installs it in a guest"
		}
	}
	return warnings
}

// CheckHost returns an error if something on this host would keep the sandbox from booting. Besides HostErr, it checks
// Nix and the forwarded ports.
func (c *Change) CheckHost(ctx context.Context) error {
	if c.HostErr != nil {
		return c.HostErr
	}
	// Planning has only checked that the nix command exists, because checking that it works is slow.
	if c.Next.Image == config.NixOSImage {
		if err := nix.Check(ctx); err != nil {
			return fmt.Errorf("the nixos image needs Nix, and %w", err)
		}
	}
	return c.checkPorts()
}
