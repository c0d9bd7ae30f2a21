package project

import (
	"context"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/vm/setupcache"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A SetupPlan says what a change does about the sandbox's setup, the command that prepares a new guest. Its fields
// appear in --json.
type SetupPlan struct {
	// Runs is false if the disk has the setup's result already, or gets that result from the cache.
	Runs bool `json:"runs"`
	// Reason is a clause that can follow "because".
	Reason string `json:"reason"`
}

// PlanSetup says whether the change runs the sandbox's setup, and why. It returns nil if the sandbox declares no setup,
// or if the sandbox keeps running and its setup is up to date.
func (c *Change) PlanSetup(ctx context.Context) *SetupPlan {
	if c.Next.Sandbox.Setup == nil {
		return nil
	}
	if c.keepsDisk() {
		return c.planSetupOnKeptDisk()
	}
	if c.opts.Fresh {
		return &SetupPlan{Runs: true, Reason: "--fresh asks for that"}
	}
	if reason := c.Blueprint.WhySetupRuns(ctx); reason != "" {
		return &SetupPlan{Runs: true, Reason: reason}
	}
	return &SetupPlan{Reason: "its result is in the cache"}
}

// keepsDisk reports whether the sandbox has a disk, and still has that disk after the change.
func (c *Change) keepsDisk() bool { return runner.HasDisk(c.Dir.Root) && !c.Plan.DropsDisk }

func (c *Change) planSetupOnKeptDisk() *SetupPlan {
	keepsClone := c.observed.HasClone && !c.Plan.DropsClone
	getsNewClone := c.Next.Sandbox.Workspace.Mode == config.Clone && !keepsClone
	if c.Last == nil || c.Last.Sandbox.Setup == nil || getsNewClone {
		return &SetupPlan{Runs: true, Reason: "it has not run on this disk and workspace"}
	}
	last, next := c.Last.Sandbox.Setup, c.Next.Sandbox.Setup
	// These recipes hold nothing but the setup's input files, so that only those files are compared.
	lastInputs := setupcache.Recipe{Inputs: c.Last.SetupInputs}
	nextInputs := setupcache.Recipe{Inputs: c.Blueprint.SetupInputs()}
	changedInputs := nextInputs.ChangesSince(lastInputs)

	var changes []string
	if !slices.Equal(last.Command, next.Command) || !slices.Equal(last.Allow, next.Allow) {
		changes = append(changes, "the setup block")
	}
	hasNewContainerImage := c.Next.Image.IsContainerImage() && c.Last.Built != c.Next.Built
	if c.Last.Image != c.Next.Image || hasNewContainerImage {
		changes = append(changes, "the image")
	}
	if c.Plan.RerunsSetup {
		changes = append(changes, changedInputs...)
	}

	switch {
	case len(changes) > 0:
		return &SetupPlan{Runs: true, Reason: setupcache.DescribeChanges(changes)}
	case len(changedInputs) > 0: // The inputs have changed on the host, but not in the guest's clone.
		return &SetupPlan{Reason: "the guest keeps its own copy of the workspace, although " +
			setupcache.DescribeChanges(changedInputs) + "; `vivarium apply --fresh` takes a new copy"}
	case c.Plan.Boots():
		return &SetupPlan{Reason: "it has run on this disk"}
	default:
		return nil
	}
}

// setupGarbage lists the cached setups that are out of date or abandoned.
func setupGarbage() ([]Garbage, error) {
	cached, err := setupcache.FindGarbage()
	var found []Garbage
	for _, each := range cached {
		found = append(found, Garbage{What: each.What, Remove: func(context.Context) error { return each.Remove() }})
	}
	return found, err
}
