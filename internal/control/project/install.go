package project

// This file installs the agents that the host lacks, and keeps their versions in the lock file.

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/image/npmagent"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// withAgentsInstalled installs the agents that a change needs and the host lacks. It returns a new change that uses
// those agents, or c itself if there are none. c must be authorized. An agent that cannot be installed only causes a
// warning, because the rest of the sandbox works without it.
func (p *Project) withAgentsInstalled(ctx context.Context, c *Change) (*Change, error) {
	opts := p.withNetworkPrompts(c, runner.Options{Cold: p.Cold, Progress: p.Progress})
	opts.Approve = func(grants []trust.Grant) error { return p.approveDuringPull(c.Dir.Name, grants) }
	pins, err := c.Blueprint.InstallAgents(ctx, opts)
	if err != nil {
		return nil, err
	}
	maps.Copy(pins, c.fallbackAgents(pins))
	if len(pins) == 0 {
		return c, nil
	}

	pinned := *c.Next.Sandbox
	pinned.AgentPins = map[string]string{}
	maps.Copy(pinned.AgentPins, c.Next.Sandbox.AgentPins)
	maps.Copy(pinned.AgentPins, pins)
	revised, err := p.planFrom(ctx, currentState{dir: c.Dir, applied: c.Last, status: c.Status}, &pinned, c.opts)
	if err != nil {
		return nil, err
	}
	return revised, p.authorize(revised)
}

// fallbackAgents returns a version to fall back on for each agent that could not be installed: the version of the last
// apply, if there is one. installed and the result both map npm packages to versions.
func (c *Change) fallbackAgents(installed map[string]string) map[string]string {
	fallbacks := map[string]string{}
	for _, kind := range agentkind.All() {
		isMissing := slices.Contains(c.Next.Missing, kind.NixPackage) && installed[kind.NPMPackage] == ""
		if isMissing && c.Last != nil && c.Last.InstalledAgents[kind.NPMPackage] != "" {
			fallbacks[kind.NPMPackage] = c.Last.InstalledAgents[kind.NPMPackage]
		}
	}
	return fallbacks
}

// recordAgents pins the installed agents that a change uses, and touches their cache directories so that gc keeps them.
//
// If a task is being added, call recordAgents after the task has copied the workspace. Otherwise the changed lock file
// would be in that copy, as if it were the user's uncommitted work.
func (p *Project) recordAgents(c *Change) {
	if len(c.Next.InstalledAgents) == 0 {
		return
	}
	dirs, _ := agentCacheOf(c.Next) // The plan has found these directories already.
	for _, dir := range dirs {
		_ = os.Chtimes(dir, time.Time{}, time.Now()) // The cache may be read-only.
	}
	if err := p.addAgentPins(c.Next.InstalledAgents); err != nil {
		p.Progress(fmt.Sprintf("warning: the versions of the agents could not be pinned: %v", err))
	}
}

// addAgentPins adds versions to the lock file. If the file already pins a package, that pin stays as it is.
func (p *Project) addAgentPins(versions map[string]string) error {
	dir := filepath.Dir(p.Path)
	lock, err := config.LoadLock(dir)
	if err != nil {
		return err
	}
	pins := maps.Clone(versions)
	maps.Copy(pins, lock.Agents)
	if len(pins) == len(lock.Agents) { // there is no new package
		return nil
	}
	lock.Agents = pins
	// An older vivarium reports a lock file as damaged if it pins neither inputs nor images, so add the default inputs.
	if lock.Inputs == nil && len(lock.Images) == 0 {
		lock.Inputs = new(config.BuiltinPins())
	}
	if err := lock.Save(dir); err != nil {
		return err
	}
	p.Progress(fmt.Sprintf("Pinned the agents' versions in %s, which you should check in", config.LockFileName))
	return nil
}

// LatestAgentPins asks the user's npm registry for the latest version of each pinned agent that is still in use.
func LatestAgentPins(
	ctx context.Context, sandboxes []*config.Sandbox, current map[string]string,
) (map[string]string, error) {
	var kinds []agentkind.Kind
	for _, kind := range agentkind.All() {
		isPinned := current[kind.NPMPackage] != ""
		usesKind := func(sandbox *config.Sandbox) bool { return slices.Contains(sandbox.Packages(), kind.NixPackage) }
		if isPinned && slices.ContainsFunc(sandboxes, usesKind) {
			kinds = append(kinds, kind)
		}
	}
	if len(kinds) == 0 {
		return nil, nil
	}

	registry, err := npmagent.UsersRegistry(ctx)
	if err != nil {
		return nil, fmt.Errorf("looking up the latest agents: %w", err)
	}
	pins := map[string]string{}
	for _, kind := range kinds {
		pins[kind.NPMPackage], err = registry.Resolve(ctx, kind, "latest")
		if err != nil {
			return nil, fmt.Errorf("looking up the latest %s: %w", kind.NPMPackage, err)
		}
	}
	return pins, nil
}

// agentCacheOf returns the cache paths of the agents that an applied sandbox uses.
func agentCacheOf(applied *state.Applied) ([]string, error) {
	var paths []string
	for _, kind := range agentkind.All() {
		version := applied.InstalledAgents[kind.NPMPackage]
		if version == "" {
			continue
		}
		dir, err := npmagent.Agent{Kind: kind, Version: version}.Dir()
		if err != nil {
			return nil, err
		}
		paths = append(paths, dir)
	}
	return paths, nil
}
