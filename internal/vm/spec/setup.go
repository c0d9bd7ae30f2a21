package spec

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/setupcache"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/layout"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// This file describes a cached setup. A sandbox's setup is cached only if it declares its inputs. The cached result is
// a layer: the disk of a guest that has run the setup. A recipe lists everything that the layer depends on.

// A CachedSetup is a setup whose result is cached.
type CachedSetup struct {
	Cache  setupcache.Cache
	Recipe setupcache.Recipe
	// Unmatched lists the patterns in the setup's `inputs` setting that match no file.
	Unmatched []string
	// Layer is nil until [Resolved.Build] has found the layer in the cache, or the runner has made it.
	Layer *setupcache.Layer
}

// These are the names of the groups in [setupcache.Recipe.Settings]. They complete the sentence "… has changed".
const (
	commandSettings     = "the command"
	imageSettings       = "the image"
	environmentSettings = "the environment"
	machineSettings     = "the machine"
	workspaceSettings   = "the workspace block"
	checkoutSettings    = "the checkout"
	flakeInputSettings  = "--override-input"
)

// resolveSetup reads the inputs of the sandbox's setup. It returns nil if the setup is not cached.
func (r *Resolved) resolveSetup(ctx context.Context) (*CachedSetup, []config.Problem) {
	sandbox := r.Sandbox
	if sandbox.Setup == nil || len(sandbox.Setup.Inputs) == 0 {
		return nil, nil
	}
	workspace, _ := r.Workspace.Workspace()
	cache := setupcache.Cache{
		ProjectDir: sandbox.Dir,
		Sandbox:    sandbox.Name,
		Workspace:  cmp.Or(workspace.Source, sandbox.Dir),
	}
	inputs, unmatched, err := setupcache.ReadInputs(ctx, cache.Workspace, sandbox.Setup.Inputs)
	if err != nil {
		problem := newProblem("Cannot read the setup's inputs",
			"The reason is that %v. List only the files that name the dependencies, such as lock files.", err)
		problem.Setting = "setup.inputs"
		return nil, []config.Problem{*problem}
	}

	// The recipe includes the workspace's inode, so that another repository that is later put at the same path does not
	// get this repository's layers.
	checkout, _ := scan.InodeAt(cache.Workspace)
	settings := map[string]string{
		checkoutSettings:    setupcache.Digest(checkout.Number, checkout.Born),
		commandSettings:     setupcache.Digest(sandbox.Setup.Command, sandbox.Setup.Allow, sandbox.Devcontainer),
		imageSettings:       r.imageDigest(),
		environmentSettings: setupcache.Digest(sandbox.Env, sandbox.Secrets, sandbox.Devshell, trust.DevshellHash(sandbox)),
		machineSettings:     setupcache.Digest(sandbox.InContainer(), sandbox.Disk, sandbox.Docker),
		workspaceSettings:   setupcache.Digest(workspace.Target, workspace.Mode, workspace.Hide),
	}
	recipe := setupcache.Recipe{Settings: settings, Inputs: inputs}
	return &CachedSetup{Cache: cache, Recipe: recipe, Unmatched: unmatched}, nil
}

// imageDigest identifies the sandbox's image, even before the image is built. The exception is a container image that
// is not pinned yet: its ID is known only after the build, so the result changes then.
func (r *Resolved) imageDigest() string {
	parts := []any{r.Image.Kind, r.Image.ID, r.Sandbox.CommonPackages()}
	switch r.Image.Kind {
	case config.NixOSImage:
		parts = append(parts, r.Files.Flake())
	case config.HostImage:
		parts = append(parts, hostSystemKeys())
	}
	return setupcache.Digest(parts...)
}

// hostSystemKeys returns keys of which at least one changes when the host's packages are upgraded.
func hostSystemKeys() []string {
	var keys []string
	for _, path := range []string{"/etc/ld.so.cache", "/usr/bin"} {
		key, _ := hostfs.FileKey(path)
		keys = append(keys, key)
	}
	return keys
}

// findSetupLayer completes the recipe of a cached setup once the image is built, and looks for the layer.
func (r *Resolved) findSetupLayer(ctx context.Context, flakeInputs map[string]string) {
	if r.Setup == nil {
		return
	}
	setup := *r.Setup // Change a copy, because copies of r share r.Setup.
	setup.Recipe.Settings = maps.Clone(setup.Recipe.Settings)
	setup.Recipe.Settings[imageSettings] = r.imageDigest()
	if len(flakeInputs) > 0 {
		setup.Recipe.Settings[flakeInputSettings] = setupcache.Digest(flakeInputs)
	}
	setup.Layer, _ = setup.Cache.Find(ctx, setup.Recipe)
	r.Setup = &setup
}

// SetupLayer returns the layer that a new disk starts from, or nil.
func (r *Resolved) SetupLayer() *setupcache.Layer {
	if r.Setup == nil {
		return nil
	}
	return r.Setup.Layer
}

// CheckSetupInputs returns an error if the setup's input files have changed since [Resolve] read them. r.Setup must not
// be nil.
func (r *Resolved) CheckSetupInputs(ctx context.Context) error {
	current := r.Setup.Recipe
	var err error
	current.Inputs, _, err = setupcache.ReadInputs(ctx, r.Setup.Cache.Workspace, r.Sandbox.Setup.Inputs)
	if err != nil {
		return err
	}
	if changes := current.ChangesSince(r.Setup.Recipe); len(changes) > 0 {
		return hint.Wrap(errors.New(setupcache.DescribeChanges(changes)+" while the setup ran"), "try again")
	}
	return nil
}

// ForCachingSetup returns the sandbox in which a cached setup runs. That sandbox has a copy of the workspace, so that
// what the setup adds lands on the disk. It lacks everything that could leave a secret on the disk, and everything
// that the setup does not need.
func (r *Resolved) ForCachingSetup() Resolved {
	sandbox := *r.Sandbox
	sandbox.Secrets = slices.DeleteFunc(slices.Clone(sandbox.Secrets), func(s config.Secret) bool { return s.Expose })
	sandbox.Dotenvs = nil
	sandbox.Git.DeployKey = false
	sandbox.Swap = 0
	sandbox.Services = nil
	sandbox.Network.Forwards = nil

	shares := slices.Clone(r.Workspace.Shares)
	for i, share := range shares {
		if isWorkspace := share.Name == ""; isWorkspace {
			shares[i].Mode = config.Clone
			sandbox.Workspace.Mode = config.Clone
		}
	}

	resolved := *r
	resolved.Sandbox = &sandbox
	resolved.Workspace = layout.New(&sandbox, shares)
	resolved.Workspace.SetupInputs = slices.Sorted(maps.Keys(r.Setup.Recipe.Inputs))
	resolved.Setup = nil // This sandbox must really run the setup, and not look for it in the cache.
	return resolved
}

// setupWarnings warns of each input of the setup that matches no file, which is most likely a typing mistake. It also
// warns of files that the setup has created and git does not ignore. Those may be source files, but the guest's changes
// to them never reach the host.
func (r *Resolved) setupWarnings() []string {
	if r.Setup == nil {
		return nil
	}
	var warnings []string
	for _, pattern := range r.Setup.Unmatched {
		warnings = append(warnings, fmt.Sprintf("warning: the setup's input %q matches no file\n"+
			"hint: give a path from the top of the workspace", pattern))
	}
	return append(warnings, r.Setup.OutputWarnings()...)
}

// OutputWarnings returns a warning if the layer has outputs that git does not ignore.
func (s *CachedSetup) OutputWarnings() []string {
	const maxShown = 5
	if s.Layer == nil || len(s.Layer.NotIgnored) == 0 {
		return nil
	}
	shown := s.Layer.NotIgnored[:min(len(s.Layer.NotIgnored), maxShown)]
	return []string{fmt.Sprintf("warning: the cached setup has made %q, so the guest's changes there do not reach you\n"+
		"hint: if that is source, commit your own copy; if not, add it to .gitignore and pass --fresh", shown)}
}
