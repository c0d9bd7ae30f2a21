package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

var updateCommand = command{
	name:    "update",
	summary: "Update the pins of images, agents, nixpkgs and microvm.nix",
	details: "update writes the new pins to vivarium.lock, which you check in. `vivarium plan` then shows the " +
		"change.\n" +
		"It asks each registry for the present digest of the images and features that the sandboxes use.\n" +
		"It asks npm's registry for the latest version of each agent that vivarium has installed.\n" +
		"Nix first evaluates each sandbox with the new pins. If they break a sandbox, update keeps the old pins.",
	examples: []string{
		"vivarium update",
		"vivarium update --override-input nixpkgs github:NixOS/nixpkgs/nixos-26.11",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.fileFlag(flags)
		c.inputFlag(flags)
		c.trustFlag(flags)
		force := flags.Bool("force", false, "write the new pins without evaluating the sandboxes")
		return func(ctx context.Context, _ []string) error { return c.update(ctx, *force) }
	},
}

func (c *cli) update(ctx context.Context, force bool) error {
	p, err := c.project(ctx)
	if err != nil {
		return err
	}
	projectDir := filepath.Dir(p.Path)
	// Only a lock file from a later version of vivarium is an error. A damaged one reads as empty, and is replaced.
	current, err := config.LoadLock(projectDir)
	if errors.Is(err, config.ErrLaterLock) {
		return err
	}
	// If the project has an error, its images and agents are unknown, so their pins cannot be updated. The update goes on
	// only if the lock has no such pins, and then covers only Nix's.
	sandboxes, loadErr := p.SandboxesToPin()
	if loadErr != nil && len(current.Images)+len(current.Agents) > 0 {
		printError(loadErr)
		return errors.New("the project has an error, so the pins of its images and agents cannot be updated")
	}

	next := current
	if loadErr == nil {
		next.Images, err = p.LatestImagePins(ctx, sandboxes, current.Images)
		if err != nil {
			return err
		}
		next.Agents, err = project.LatestAgentPins(ctx, sandboxes, current.Agents)
		if err != nil {
			return err
		}
	}

	mayUseNix := func(s *config.Sandbox) bool { return !s.Image.IsContainerImage() }
	updatesNix := loadErr != nil || slices.ContainsFunc(sandboxes, mayUseNix)
	hasOtherPins := len(next.Images)+len(next.Agents) > 0
	// If there are other pins to update, a host without a working Nix gets only a warning. Otherwise it fails below.
	if updatesNix && hasOtherPins {
		if err := nix.Check(ctx); err != nil {
			progressf("warning: the pins of nixpkgs and microvm.nix stay as they are, as %v", err)
			updatesNix = false
		}
	}
	oldNixPins := config.BuiltinPins()
	if current.Inputs != nil {
		oldNixPins = *current.Inputs
	}
	if updatesNix {
		latest, err := updateNixPins(ctx, p, oldNixPins, force)
		if err != nil {
			return err
		}
		next.Inputs = &latest
	}

	if next.Inputs == nil && !hasOtherPins { // A lock must pin something.
		next.Inputs = &oldNixPins
	}
	if err := next.Save(projectDir); err != nil {
		return err
	}
	for _, ref := range slices.Sorted(maps.Keys(next.Images)) {
		usesImage := func(s *config.Sandbox) bool { return slices.Contains(s.ImageRefs, ref) }
		if slices.ContainsFunc(sandboxes, usesImage) {
			fmt.Println(termtext.Line(formatChange(ref, current.Images[ref], next.Images[ref])))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(next.Agents)) {
		fmt.Println(formatChange(name, current.Agents[name], next.Agents[name]))
	}
	if updatesNix {
		fmt.Println(formatPinChange("microvm", oldNixPins.Microvm, next.Inputs.Microvm))
		fmt.Println(formatPinChange("nixpkgs", oldNixPins.Nixpkgs, next.Inputs.Nixpkgs))
	}
	return nil
}

// updateNixPins returns the latest pins of the flake's inputs, after checking them unless force is set.
func updateNixPins(ctx context.Context, p *project.Project, current config.Pins, force bool) (config.Pins, error) {
	latest, err := latestPins(ctx, current, p.Inputs)
	if err != nil {
		return config.Pins{}, err
	}
	if !force && latest != current {
		if err := checkPins(ctx, p, latest); err != nil {
			printError(err)
			return config.Pins{}, hint.Wrap(
				fmt.Errorf("the new pins do not work for this project, so %s is unchanged", config.LockFileName),
				"fix the error above, try again when nixpkgs has moved on, or pass --force to take the new pins anyway")
		}
	}
	// The user has just chosen these pins, so they are recorded as approved without asking.
	return latest, trust.Approve(p.Path, trust.ForPins(latest))
}

func formatChange(ref, before, after string) string {
	switch before {
	case after:
		return ref + ": up to date"
	case "":
		return fmt.Sprintf("%s: pinned to %s", ref, after)
	default:
		return fmt.Sprintf("%s: %.19s -> %s", ref, before, after) // 19 characters are "sha256:" and 12 digits of a digest
	}
}

// latestPins returns a copy of pins in which each flake input is at its latest revision. If overrides has a flake
// reference for an input, the input is looked up there. Otherwise it is looked up upstream.
func latestPins(ctx context.Context, pins config.Pins, overrides nix.Inputs) (config.Pins, error) {
	latest := func(input string) (config.Pin, error) {
		return nix.Latest(ctx, cmp.Or(overrides[input], nix.Upstream[input]), progress)
	}

	var err error
	pins.Microvm, err = latest("microvm")
	if err != nil {
		return config.Pins{}, err
	}
	pins.Nixpkgs, err = latest("nixpkgs")
	if err != nil {
		return config.Pins{}, err
	}
	return pins, nil
}

func formatPinChange(input string, before, after config.Pin) string {
	if after == before {
		return input + ": up to date"
	}
	return fmt.Sprintf("%s: %s -> %s", input, shortCommit(before.Rev), after.URL())
}

// checkPins returns an error if a sandbox evaluates with its present pins but not with the new pins. If a sandbox
// cannot be evaluated for another reason, checkPins only warns.
func checkPins(ctx context.Context, p *project.Project, pins config.Pins) error {
	sandboxes, err := p.Sandboxes()
	if err != nil {
		warnPinsUnchecked("the sandboxes", "the project has an error")
		return nil
	}
	for _, sandbox := range sandboxes {
		if err := checkSandboxPins(ctx, p, sandbox, pins); err != nil {
			return err
		}
	}
	return nil
}

// checkSandboxPins is [checkPins] for one sandbox.
func checkSandboxPins(ctx context.Context, p *project.Project, sandbox *config.Sandbox, pins config.Pins) error {
	subject := fmt.Sprintf("sandbox %q", sandbox.Name)
	if sandbox.Image == config.HostImage || sandbox.Image.IsContainerImage() { // Nix does not build these images.
		return nil
	}
	if sandbox.Image == config.AutoImage {
		if err := nix.Check(ctx); err != nil {
			warnPinsUnchecked(subject, err.Error())
			return nil
		}
	}

	pending, err := trust.Pending(p.Path, trust.ForFlake(sandbox))
	if err != nil {
		return err
	}
	if len(pending) > 0 {
		warnPinsUnchecked(subject, "its modules or its present pins are not approved")
		return nil
	}

	updated := *sandbox
	updated.Lock = &pins
	newPinsErr := generateAndEvaluate(ctx, &updated)
	if newPinsErr == nil {
		return nil
	}
	if ctx.Err() != nil {
		return newPinsErr
	}
	// The new pins are to blame only if the sandbox evaluates with its present pins.
	oldPinsErr := generateAndEvaluate(ctx, sandbox)
	if oldPinsErr != nil && ctx.Err() == nil {
		warnPinsUnchecked(subject, "it does not evaluate with its present pins either")
		return nil
	}
	return newPinsErr
}

func generateAndEvaluate(ctx context.Context, sandbox *config.Sandbox) error {
	files, err := gen.Generate(sandbox)
	if err != nil {
		return err
	}
	var noOverrides nix.Inputs // The pins themselves are being checked.
	return evaluateFlake(ctx, sandbox, files, noOverrides)
}

func warnPinsUnchecked(subject, reason string) {
	progressf("warning: the new pins were not checked against %s, as %s\nhint: run `vivarium validate --eval`",
		subject, reason)
}
