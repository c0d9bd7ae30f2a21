package cli

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
)

// This file finds the project and the sandboxes that the flags select.

// configPath returns the canonical path of the project's vivarium.hcl.
func (c *cli) configPath() (string, error) {
	if c.file == "" {
		path, err := config.Find(".")
		if err != nil {
			return "", err
		}
		return config.Canonical(path)
	}

	info, _ := os.Stat(c.file) // a missing file is reported when it is loaded
	if info != nil && info.IsDir() {
		return config.Canonical(filepath.Join(c.file, config.FileName))
	}
	return config.Canonical(c.file)
}

// project returns the project that the flags select.
func (c *cli) project(ctx context.Context) (*project.Project, error) {
	path, pathErr := c.configPath()
	vars, varsErr := c.variables()
	inputs, inputsErr := c.flakeInputs()
	if err := errors.Join(pathErr, varsErr, inputsErr); err != nil {
		return nil, err
	}

	return &project.Project{
		Path:     path,
		Vars:     vars,
		Environ:  variablesInEnvironment(),
		Inputs:   inputs,
		Selected: c.sandbox,
		Override: c.override,
		Cold:     c.cold,
		Progress: progress,
		Approve: func(sandbox string, pending []trust.Grant) error {
			return c.approve(ctx, sandbox, pending)
		},
		Proceed: func(question string) bool {
			if !canAsk() { // Unlike a grant, such a question needs no answer, so a script goes ahead.
				return true
			}
			return confirm(ctx, question)
		},
	}, nil
}

// dropProjectFromPath removes the project's directories from $PATH, because a guest can write to them. It runs before
// every command, so that no command can find and run a binary that a guest wrote.
func (c *cli) dropProjectFromPath() error {
	path, err := c.configPath()
	if err != nil { // There is no project here. A command that needs a project reports that.
		return nil
	}
	return hostcmd.DropFromPath(filepath.Dir(path))
}

// variablesInEnvironment returns the entries of the environment that set a variable of vivarium.hcl.
func variablesInEnvironment() []string {
	var entries []string
	for _, entry := range os.Environ() {
		if strings.HasPrefix(entry, config.VarPrefix) {
			entries = append(entries, entry)
		}
	}
	return entries
}

// sandboxes returns the selected sandboxes. It fails if vivarium.hcl has a mistake.
func (c *cli) sandboxes(ctx context.Context) (*project.Project, []*config.Sandbox, error) {
	p, err := c.project(ctx)
	if err != nil {
		return nil, nil, err
	}
	sandboxes, err := p.Sandboxes()
	return p, sandboxes, err
}

// stateDirs returns the state directories of the selected sandboxes. It works even while vivarium.hcl is broken. It
// also finishes any undo that was interrupted in those sandboxes.
func (c *cli) stateDirs(ctx context.Context) (*project.Project, []state.Dir, error) {
	p, err := c.project(ctx)
	if err != nil {
		return nil, nil, err
	}
	dirs, err := p.StateDirs()
	for _, dir := range dirs {
		p.ResumeUndo(dir)
	}
	return p, dirs, err
}

// stateDirsOrAll returns the state directories of the selected sandboxes. If all is set, it returns the state
// directories of every project's sandboxes instead.
func (c *cli) stateDirsOrAll(ctx context.Context, all bool) ([]state.Dir, error) {
	if all {
		return state.All()
	}
	_, dirs, err := c.stateDirs(ctx)
	return dirs, err
}

// stateDir is like [cli.stateDirs], for a command that acts on exactly one sandbox.
func (c *cli) stateDir(ctx context.Context) (*project.Project, state.Dir, error) {
	p, err := c.project(ctx)
	if err != nil {
		return nil, state.Dir{}, err
	}
	dir, err := p.StateDir()
	if err != nil {
		return nil, state.Dir{}, err
	}
	p.ResumeUndo(dir)
	return p, dir, nil
}

// ensureRunning is like [cli.stateDir], but also boots the sandbox if it is not running.
func (c *cli) ensureRunning(ctx context.Context) (*project.Project, state.Dir, error) {
	p, dir, err := c.stateDir(ctx)
	if err != nil {
		return nil, state.Dir{}, err
	}
	return p, dir, p.EnsureRunning(ctx, dir)
}
