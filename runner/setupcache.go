package runner

import (
	"context"
	"errors"
	"maps"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/vm/disk"
	"github.com/vivarium-sandbox/vivarium/internal/vm/programs"
)

// SetupInputs returns a digest of each file that the setup's `inputs` name, by the file's path.
func (b *Blueprint) SetupInputs() map[string]string {
	if b.spec.Setup == nil {
		return nil
	}
	return maps.Clone(b.spec.Setup.Recipe.Inputs)
}

// WhySetupRuns returns the reason why a new disk would have to run the sandbox's setup, as a clause such as "go.sum has
// changed". It returns "" if the setup's result is cached.
func (b *Blueprint) WhySetupRuns(ctx context.Context) string {
	if b.spec.Setup == nil {
		return "the disk is new, and without `inputs` nothing is cached"
	}
	_, reason := b.spec.Setup.Cache.Find(ctx, b.spec.Setup.Recipe)
	return reason
}

// cacheSetup runs the setup and caches the result, if a launch with opts would need that result for a new disk.
func (b *Blueprint) cacheSetup(ctx context.Context, opts Options) error {
	setup := b.spec.Setup
	isCacheable := setup != nil && b.spec.Sandbox.Setup != nil // The build drops a setup that has no command to run.
	reusesDisk := !opts.isThrowaway() && disk.Exists(opts.Dir)
	if !isCacheable || reusesDisk || (setup.Layer != nil && !opts.FreshSetup) {
		return nil
	}

	opts = opts.withDefaults()
	onWait := func() { opts.Progress("Waiting for another command that runs the setup") }
	var err error
	setup.Layer, err = setup.Cache.Ensure(ctx, setup.Recipe, opts.FreshSetup, onWait, func(dir string) ([]string, error) {
		opts.Dir = dir
		return b.runSetupForCache(ctx, opts)
	})
	for _, warning := range setup.OutputWarnings() {
		opts.Progress(warning)
	}
	return err
}

// runSetupForCache runs the setup in a machine of its own, and leaves only that machine's disk in opts.Dir.
func (b *Blueprint) runSetupForCache(ctx context.Context, opts Options) (outputs []string, err error) {
	forSetup := &Blueprint{spec: b.spec.ForCachingSetup(), secrets: b.secrets}
	m, err := forSetup.Launch(ctx, opts)
	if err != nil {
		return nil, err
	}
	if err := m.EndPrograms(ctx); err != nil {
		return nil, errors.Join(err, m.Stop())
	}
	sealErr := programs.SealDisk(ctx, m.executor, m.files)
	if err := errors.Join(sealErr, m.Stop(), b.spec.CheckSetupInputs(ctx)); err != nil {
		return nil, err
	}

	if b.spec.Sandbox.Workspace.Mode == config.ReadWrite { // Only a writable share needs the paths that the setup added.
		outputs, err = m.files.SetupOutputs()
	}
	return outputs, errors.Join(err, disk.KeepOnlyDisk(opts.Dir))
}
