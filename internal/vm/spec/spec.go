// Package spec turns a sandbox's configuration into everything that a launch needs on this host.
//
// [Resolve] reads the host and changes nothing. [Resolved.Build] then builds or fetches what the guest
// boots from. The public API wraps a Resolved in a runner.Blueprint.
package spec

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/image/guestimage"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/layout"
)

// Resolved is a sandbox whose paths, image and backend have been resolved against this host.
// It travels as JSON to the sandbox's keeper, and is never stored.
type Resolved struct {
	Sandbox *config.Sandbox
	// Files are the sandbox's generated files.
	Files     gen.Files
	Image     guestimage.Image
	Workspace layout.Layout
	// Grants are what the user must approve before the sandbox is built.
	Grants []trust.Grant
	// Setup is nil unless the sandbox's setup is cached.
	Setup *CachedSetup
	// Built is nil until [Resolved.Build] has succeeded.
	Built *Built
}

// Resolve checks a sandbox against the host. If the sandbox's image setting is "auto", Resolve uses the preferred
// image. If preferred is itself [config.AutoImage], or is a container image, Resolve makes its own choice.
//
// If the host lacks what a setting asks for, the error is a [*config.Error], and the result still
// describes the rest of the sandbox. After any other error the result is nil.
func Resolve(ctx context.Context, sandbox *config.Sandbox, preferred config.Image) (*Resolved, error) {
	files, err := gen.Generate(sandbox)
	if err != nil {
		return nil, err
	}
	private, err := privateDirs()
	if err != nil {
		return nil, err
	}

	kind, backendProblems := chooseImage(ctx, sandbox, preferred)
	shares, shareProblems := resolveShares(sandbox, private)
	workspace := layout.New(sandbox, shares)
	gitDirs := workspace.UnverifiedGitDirs(ctx) // those that are shared only because a file in the workspace names them
	image := guestimage.For(kind).Plan(ctx, guestimage.PlanRequest{Sandbox: sandbox, PrivateDirs: private})

	problems := slices.Concat(backendProblems, shareProblems, workspace.Problems(ctx), gitDirProblems(gitDirs, private))
	if hostinfo.RunsGuests {
		problems = slices.Concat(problems, hostProblems(sandbox, private), image.Problems)
	}

	// The grants depend on which image "auto" has turned out to be.
	withImage := *sandbox
	withImage.Image = kind
	grants := slices.Concat(image.Grants, trust.ForSandbox(&withImage, slices.Concat(shares, gitDirs)))

	resolved := &Resolved{
		Sandbox:   sandbox,
		Files:     files,
		Image:     image.Image,
		Workspace: workspace,
		Grants:    trust.Sort(grants),
	}
	setup, setupProblems := resolved.resolveSetup(ctx)
	resolved.Setup = setup
	return resolved, sandbox.Report(append(problems, setupProblems...)...)
}

// Capabilities returns what the sandbox's backend can do.
func (r *Resolved) Capabilities() caps.Capabilities { return caps.Of(r.Sandbox.Backend()) }

// Backend returns the backend that starts the sandbox's guests.
func (r *Resolved) Backend() backend.Backend { return backendFor(r.Sandbox) }

// ShareIDs returns the device and inode of each share's source directory. Unlike a path, such an ID changes when the
// directory is replaced.
func (r *Resolved) ShareIDs() []string {
	var ids []string
	for _, share := range r.Workspace.Shares {
		ids = append(ids, hostfs.InodeID(share.Source))
	}
	return ids
}

// Key returns a cache key for a Resolved that has been built. If two Resolved values have the same key, their booted
// guests are interchangeable.
func (r *Resolved) Key() string {
	encoded, _ := json.Marshal(r) // a Resolved holds nothing that JSON cannot encode
	parts := append(r.ShareIDs(), string(encoded))

	// Any image but NixOS uses the host's system files. A booted guest caches those files, so the key must change when the
	// host is upgraded.
	if r.Built != nil && r.Image.Kind != config.NixOSImage {
		supervisorKey, _ := hostfs.FileKey(r.Built.Boot.Supervisor)
		parts = slices.Concat(parts, []string{supervisorKey}, hostSystemKeys())
	}
	return hostfs.Key(parts...)
}

// privateDirs returns the directories that no guest may see. With access to them, a guest could approve its own grants,
// or choose what the next sandbox boots.
func privateDirs() ([]string, error) {
	stateDir, err := hostfs.StateDir()
	if err != nil {
		return nil, err
	}
	cacheDir, err := hostfs.CacheDir()
	if err != nil {
		return nil, err
	}
	return []string{stateDir, cacheDir}, nil
}
