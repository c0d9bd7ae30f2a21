// Package project joins a configuration file to the sandboxes that are made from it. It carries out what
// the commands ask for: plan, apply, stop, destroy, pull and the review of held files.
//
// A command that changes a sandbox reads the state once, has package plan work out a [Change], and then executes that
// change. apply.go shows the whole sequence.
package project

import (
	"fmt"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// A Project is a configuration file, together with the flags that the user gave.
type Project struct {
	// Path is the canonical path of the configuration file.
	Path string
	// Selected is the name of one sandbox, or "" for all sandboxes.
	Selected string
	// Vars are the values of --var, and Environ holds the VIVARIUM_VAR_ entries of the environment.
	Vars    map[string]string
	Environ []string
	// Override holds --image, --hypervisor and --isolation.
	Override config.Override
	// Inputs replace inputs of the flake.
	Inputs map[string]string
	// Cold makes guests boot from scratch, without a snapshot or a pool.
	Cold bool
	// FreshSetup makes a [Throwaway] run the sandbox's setup again, even if the setup's result is cached.
	FreshSetup bool

	// Approve asks the user about grants that are not approved yet. It returns an error unless the user agrees.
	Approve func(sandbox string, pending []trust.Grant) error
	// Proceed asks the user a yes-or-no question. It returns true if nobody is there to ask, and may be nil.
	Proceed func(question string) bool
	// Progress is called with a message for each slow step and each warning.
	Progress func(string)
}

// Sandboxes loads the file, and returns the selected sandboxes as apply would make them. That includes the user's
// vivarium.local.hcl (the local file), and any [Project.Override] that an earlier apply has stored.
func (p *Project) Sandboxes() ([]*config.Sandbox, error) {
	file, err := p.load()
	if err != nil {
		return nil, err
	}
	return selectByName(file.Sandboxes, p.Selected, sandboxName)
}

// Sandbox is [Project.Sandboxes] for a command that acts on exactly one sandbox.
func (p *Project) Sandbox() (*config.Sandbox, error) {
	sandboxes, err := p.Sandboxes()
	if err != nil {
		return nil, err
	}
	return requireOne(sandboxes, sandboxName)
}

// CheckedInSandboxes returns the selected sandboxes without the local file and without earlier overrides.
// The result is the same for everyone who gives the same flags.
func (p *Project) CheckedInSandboxes() ([]*config.Sandbox, error) {
	file, err := config.Load(p.Path, config.Options{
		Vars:     p.Vars,
		Environ:  p.Environ,
		NoLocal:  true,
		Override: func(string) config.Override { return p.Override },
	})
	if err != nil {
		return nil, err
	}
	return selectByName(file.Sandboxes, p.Selected, sandboxName)
}

// SandboxesToPin returns the sandboxes whose images and agents need pins in the lock file. The result has every sandbox
// twice: once with this user's local file and overrides, and once as it is checked in, which is how other users get it.
// The current lock file is not read.
func (p *Project) SandboxesToPin() ([]*config.Sandbox, error) {
	opts := p.loadOptions()
	opts.NoLock = true
	file, err := config.Load(p.Path, opts)
	if err != nil {
		return nil, err
	}
	checkedIn, err := config.Load(p.Path, config.Options{Vars: p.Vars, Environ: p.Environ, NoLocal: true, NoLock: true})
	if err != nil { // Without its local file, the configuration may be incomplete. That is no error.
		return file.Sandboxes, nil
	}
	return append(file.Sandboxes, checkedIn.Sandboxes...), nil
}

func (p *Project) load() (*config.File, error) { return config.Load(p.Path, p.loadOptions()) }

func (p *Project) loadOptions() config.Options {
	overrideOf := func(name string) config.Override {
		var last *state.Applied
		if dir, err := state.For(p.Path, name); err == nil {
			last, _ = dir.Applied() // planning reports a damaged record
		}
		return p.effectiveOverride(name, last)
	}
	return config.Options{Vars: p.Vars, Environ: p.Environ, Override: overrideOf}
}

// effectiveOverride returns the overrides of a sandbox's last apply, with the user's current flags taking precedence.
// last is nil if the sandbox was never applied.
func (p *Project) effectiveOverride(name string, last *state.Applied) config.Override {
	var override config.Override
	if last != nil {
		override = last.Override
	}
	if p.Selected == "" || p.Selected == name {
		override = p.Override.Over(override)
	}
	return override
}

// StateDirs returns the state directories of the selected sandboxes. It includes sandboxes that were applied once but
// are not declared now, so that a sandbox can be stopped even while its file is broken.
func (p *Project) StateDirs() ([]state.Dir, error) {
	declared, loadErr := p.declaredDirs()
	undeclared, err := p.undeclaredDirs(declared, loadErr)
	if err != nil {
		return nil, err
	}
	return selectByName(slices.Concat(declared, undeclared), p.Selected, dirName)
}

// StateDir is [Project.StateDirs] for a command that acts on exactly one sandbox. It considers an undeclared sandbox
// only if the user names it, or if the file declares no sandbox.
func (p *Project) StateDir() (state.Dir, error) {
	declared, loadErr := p.declaredDirs()
	candidates, err := selectByName(declared, p.Selected, dirName)
	if err == nil && len(candidates) > 0 {
		return requireOne(candidates, dirName)
	}

	// No declared sandbox fits. The user may have named a destroyed sandbox, whose undo history outlives both the sandbox
	// and its block in vivarium.hcl.
	if named, err := state.For(p.Path, p.Selected); err == nil && named.History().Exists() {
		return named, nil
	}
	undeclared, err := p.undeclaredDirs(declared, loadErr)
	if err != nil {
		return state.Dir{}, err
	}
	candidates, err = selectByName(slices.Concat(declared, undeclared), p.Selected, dirName)
	if err != nil {
		return state.Dir{}, err
	}
	return requireOne(candidates, dirName)
}

// Undeclared returns the state directories of the sandboxes that the file no longer declares.
func (p *Project) Undeclared() ([]state.Dir, error) { return p.undeclaredDirs(p.declaredDirs()) }

func (p *Project) declaredDirs() ([]state.Dir, error) {
	file, err := p.load()
	if err != nil {
		return nil, err
	}
	var dirs []state.Dir
	for _, sandbox := range file.Sandboxes {
		dir, err := state.For(p.Path, sandbox.Name)
		if err != nil {
			return nil, err
		}
		dirs = append(dirs, dir)
	}
	return dirs, nil
}

// undeclaredDirs returns the state directories of the project's sandboxes that the file does not declare. declared and
// loadErr are the results of declaredDirs.
//
// If the file is broken, all of the project's state directories count as undeclared. loadErr is then returned only if
// the project has no state directory.
func (p *Project) undeclaredDirs(declared []state.Dir, loadErr error) ([]state.Dir, error) {
	dirs, err := state.All()
	if err != nil {
		return nil, err
	}
	dirs = slices.DeleteFunc(dirs, func(dir state.Dir) bool { return dir.Config != p.Path })
	if loadErr != nil {
		if len(dirs) == 0 {
			return nil, loadErr
		}
		return dirs, nil
	}

	return slices.DeleteFunc(dirs, func(dir state.Dir) bool {
		if slices.Contains(declared, dir) {
			return true
		}
		// A failed first apply can leave a directory with nothing of value. Only `vivarium gc` needs to know of it.
		isLeftover := !dir.WasApplied() && !dir.KeeperAlive() && !hasHeldFiles(dir)
		return isLeftover
	}), nil
}

func sandboxName(sandbox *config.Sandbox) string { return sandbox.Name }
func dirName(dir state.Dir) string               { return dir.Name }

// selectByName returns the item with the given name, or all items if name is empty.
func selectByName[T any](items []T, name string, nameOf func(T) string) ([]T, error) {
	if name == "" {
		return items, nil
	}
	var names []string
	for _, item := range items {
		if nameOf(item) == name {
			return []T{item}, nil
		}
		names = append(names, nameOf(item))
	}
	return nil, hint.Wrap(fmt.Errorf("no sandbox %q", name), hint.Suggest(name, names))
}

// requireOne returns the only item, or an error that tells the user to pick a sandbox.
func requireOne[T any](items []T, nameOf func(T) string) (T, error) {
	if len(items) == 1 {
		return items[0], nil
	}
	var names []string
	for _, item := range items {
		names = append(names, nameOf(item))
	}
	var none T
	return none, hint.Wrap(fmt.Errorf("there are %d sandboxes", len(items)),
		"pick one with -s: "+strings.Join(names, ", "))
}
