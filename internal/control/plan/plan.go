// Package plan decides what `vivarium apply` does to a sandbox, and why it may refuse. The package is pure:
// the caller observes the host, and carries the plan out. `vivarium plan` prints the very same plan.
package plan

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/vm/disk"
)

// Observed is the state of a sandbox before an apply.
type Observed struct {
	// Applied is nil if the sandbox was never applied.
	Applied *state.Applied
	Running bool

	// DiskErr says why the sandbox's disk does not fit the new settings, or is nil.
	DiskErr error
	// DiskIsPersistent means that the sandbox has a disk which must not be dropped without --force.
	DiskIsPersistent bool
	// CloneSource is the host directory from which the guest's workspace was cloned, or "" if no clone is recorded.
	CloneSource string
	// HasClone means that the disk holds the files of that clone.
	HasClone bool
}

// Options are the flags of apply that say what it may discard.
type Options struct {
	// Fresh restarts the sandbox on an empty disk.
	Fresh bool
	// Force interrupts agents and commands. It also allows losing a persistent disk, or work that is only on the disk.
	Force bool
	// IgnoreSetupInputs means that the setup does not run again even if its input files have changed. It is set when a
	// command such as exec boots the sandbox. A guest can change those files, so only an explicit apply acts on them.
	IgnoreSetupInputs bool
}

// A Plan is what apply does to one sandbox.
type Plan struct {
	Action Action
	// AddsTools means that a live change copies tools into the guest.
	AddsTools bool

	// The remaining fields are set only if the plan boots the sandbox.

	// RerunsSetup means that the setup runs again because its inputs have changed, even if the disk is kept.
	RerunsSetup bool
	// DropsDisk means that the guest starts on an empty disk.
	DropsDisk bool
	// DiskIsWrongKind means that the disk is dropped because the sandbox changes between a VM and a container. It is never
	// set for a persistent disk, which is not dropped for that reason alone.
	DiskIsWrongKind bool
	// DropsClone means that the guest's copy of the workspace is deleted, or can no longer be reached.
	DropsClone bool
	// IgnoresHideList means that the workspace's list of hidden files has changed, but the change has no effect. The guest
	// keeps its clone, which was made with the old list.
	IgnoresHideList bool

	// MustBeIdle means that apply refuses while an agent, a task or a `vivarium run` from the pool is running.
	MustBeIdle bool
	// MustBeDelivered means that apply refuses if a task has work that is only on the guest's disk.
	MustBeDelivered bool
	// MustBePulled means that apply refuses if the guest's clone has work that the user has not pulled.
	MustBePulled bool

	// refusals are the reasons to refuse the plan that [Make] can find without any [Hazards].
	refusals []Refusal
}

// Boots reports whether the plan starts a new guest.
func (p Plan) Boots() bool { return p.Action != None && p.Action != Live }

// Make returns the plan that gets a sandbox from its observed state to next.
func Make(observed Observed, next *state.Applied, opts Options) (Plan, error) {
	last := observed.Applied
	action, err := decideAction(last, next, observed.Running)
	if err != nil {
		return Plan{}, err
	}
	p := Plan{Action: action}
	inputsChanged := last != nil && !maps.Equal(last.SetupInputs, next.SetupInputs)
	// The setup runs again if its input files have changed on the host. A guest with a clone is an exception: it still has
	// the old files, so running the setup again would gain nothing.
	p.RerunsSetup = inputsChanged && !opts.IgnoreSetupInputs && !observed.HasClone
	if (opts.Fresh || p.RerunsSetup) && !p.Boots() {
		p.Action = Restart
	}
	if !p.Boots() { // last is not nil here, because a first apply always boots.
		p.AddsTools = changesTools(last, next)
		return p, nil
	}

	p.DiskIsWrongKind = errors.Is(observed.DiskErr, disk.ErrWrongKind) && !observed.DiskIsPersistent
	p.DropsDisk = opts.Fresh || p.DiskIsWrongKind
	if observed.DiskErr != nil && !p.DropsDisk {
		p.refusals = append(p.refusals, Refusal{Summary: "The disk does not fit", Err: observed.DiskErr})
	}
	if p.DropsDisk && observed.DiskIsPersistent && !opts.Force {
		err := fmt.Errorf("sandbox %q: %w", next.Sandbox.Name, ErrPersistent)
		p.refusals = append(p.refusals, Refusal{Summary: "The disk is persistent", Err: err})
	}

	losesAlternates := losesGitAlternates(last, next)
	hadClone := observed.CloneSource != ""
	cloneUnreachable := hadClone && (losesAlternates || !hasCloneShare(next, observed.CloneSource))
	p.DropsClone = p.DropsDisk || cloneUnreachable
	hideListChanged := last != nil && !slices.Equal(last.Sandbox.Workspace.Hide, next.Sandbox.Workspace.Hide)
	p.IgnoresHideList = hideListChanged && observed.HasClone && !p.DropsDisk

	if !opts.Force {
		p.MustBeIdle = true
		p.MustBeDelivered = p.DropsDisk || losesAlternates
		p.MustBePulled = p.DropsClone
	}
	return p, nil
}

// losesGitAlternates reports whether the sandbox moves from a backend that supports shares to one that does not. The
// clones on the disk may borrow git objects from the host through a share, as git alternates, and would be unreadable
// without that share.
func losesGitAlternates(last, next *state.Applied) bool {
	return last != nil && caps.Of(last.Sandbox.Backend()).HasShares && !caps.Of(next.Sandbox.Backend()).HasShares
}

// hasCloneShare reports whether a sandbox has a share in clone mode with the given source.
func hasCloneShare(applied *state.Applied, source string) bool {
	return slices.ContainsFunc(applied.Shares, func(share config.Share) bool {
		return share.Mode == config.Clone && share.Source == source
	})
}
