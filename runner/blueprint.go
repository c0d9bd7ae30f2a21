package runner

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/image/guestimage"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
)

// A Blueprint is a sandbox's configuration with its paths, image and backend resolved for this host. [Prepare] makes a
// blueprint, [Blueprint.Realize] builds it, and [Blueprint.Launch] boots it.
//
// Its JSON form carries it to another process of the same binary. Do not store that form: the
// JSON of a realized blueprint contains secrets.
type Blueprint struct {
	spec    spec.Resolved
	secrets Secrets
}

// Prepare checks a sandbox against the host, and changes nothing. If the host lacks what a setting
// asks for, the error is a [*config.Error], and the blueprint still describes the rest of the sandbox.
func Prepare(ctx context.Context, sandbox *config.Sandbox) (*Blueprint, error) {
	return PrepareWith(ctx, sandbox, config.AutoImage)
}

// PrepareWith is like [Prepare], but if the sandbox's image setting is "auto", it uses the preferred image.
// It ignores a preferred image that is a container image.
func PrepareWith(ctx context.Context, sandbox *config.Sandbox, preferred config.Image) (*Blueprint, error) {
	resolved, err := spec.Resolve(ctx, sandbox, preferred)
	if resolved == nil {
		return nil, err
	}
	return &Blueprint{spec: *resolved}, err
}

// Realize reads the sandbox's secrets, and builds or fetches everything that the guest boots from. If the setup has
// `inputs` and opts.Dir has no disk yet, Realize also runs the setup in a guest of its own, and caches the result.
// Whatever was built or cached before is reused.
func (b *Blueprint) Realize(ctx context.Context, opts Options) error {
	secrets, err := ReadSecrets(ctx, b.spec.Sandbox)
	if err != nil {
		return err
	}
	if err := b.Build(ctx, opts); err != nil {
		return err
	}
	b.secrets = secrets
	return b.cacheSetup(ctx, opts)
}

// Build is [Blueprint.Realize] without the secrets, which is enough for a [Spare]. It uses the setup's
// cached result, but never runs the setup.
func (b *Blueprint) Build(ctx context.Context, opts Options) error {
	if err := b.spec.Build(ctx, b.buildRequest(opts)); err != nil {
		return err
	}
	b.secrets = nil
	return nil
}

func (b *Blueprint) buildRequest(opts Options) guestimage.BuildRequest {
	opts = opts.withDefaults()
	return guestimage.BuildRequest{
		Inputs:       opts.Inputs,
		Progress:     opts.Progress,
		Approve:      b.approver(opts),
		StartBuilder: opts.startBuilder,
	}
}

// InstallAgents caches the agents that the guest would lack, and returns their versions by npm package. To use them,
// add the result to [config.Sandbox.AgentPins], and prepare the sandbox again. If an agent cannot be installed, it is
// left out, and opts.Progress gets a warning.
func (b *Blueprint) InstallAgents(ctx context.Context, opts Options) (map[string]string, error) {
	return b.spec.InstallAgents(ctx, b.buildRequest(opts))
}

// InstalledAgents returns the version of each agent that the guest gets from the cache, by npm package.
func (b *Blueprint) InstalledAgents() map[string]string {
	return maps.Clone(b.spec.Image.Tools.Installed)
}

// Built returns the store path of what Nix built, the ID of a container image, or "" for the "host" image. Before a
// build, only the ID of a container image whose references are all pinned is known; any other image gives "".
func (b *Blueprint) Built() string { return cmp.Or(b.spec.Image.Boot.Path, b.spec.Image.ID) }

// ImagePins returns the sandbox's [config.Sandbox.ImagePins], including any pins that a build has added. Store the pins
// in the lock file. Otherwise each build asks the registries again.
func (b *Blueprint) ImagePins() map[string]string { return maps.Clone(b.spec.Sandbox.ImagePins) }

// Secrets returns the secrets that [Blueprint.Realize] has read, or nil before that.
func (b *Blueprint) Secrets() Secrets { return maps.Clone(b.secrets) }

// WithoutSecrets returns a copy of the blueprint as [Blueprint.Build] would have left it.
func (b *Blueprint) WithoutSecrets() *Blueprint { return &Blueprint{spec: b.spec} }

// Grants returns what the user must approve before the blueprint is realized.
func (b *Blueprint) Grants() []Grant { return slices.Clone(b.spec.Grants) }

// Image returns the image that the sandbox boots, which is never "auto".
func (b *Blueprint) Image() config.Image { return b.spec.Image.Kind }

// Files returns the sandbox's generated files, as [gen.Generate] does.
func (b *Blueprint) Files() gen.Files { return maps.Clone(b.spec.Files) }

// Generates reports whether files are the sandbox's generated files.
func (b *Blueprint) Generates(files gen.Files) bool { return maps.Equal(b.spec.Files, files) }

// Shares returns the sandbox's mounts with their paths resolved.
func (b *Blueprint) Shares() []config.Share { return slices.Clone(b.spec.Workspace.Shares) }

// Folders returns the device and inode of each share's source directory. The result changes when a
// directory is replaced under the same path.
func (b *Blueprint) Folders() []string { return b.spec.ShareIDs() }

// Missing returns the packages that are left out of the guest because the host lacks them. Only an agent's packages can
// be left out, and only if nothing else needs them.
func (b *Blueprint) Missing() []string { return slices.Sorted(maps.Keys(b.spec.Image.Tools.Missing)) }

// MissingCommands maps each package of [Blueprint.Missing] to the command that the host lacks.
func (b *Blueprint) MissingCommands() map[string]string {
	return maps.Clone(b.spec.Image.Tools.Missing)
}

// ToolWarnings warns if a tool's package name includes a version, but the guest will get a different version. It runs
// such tools on the host to ask for their versions. It also returns the other warnings that `vivarium plan` prints.
func (b *Blueprint) ToolWarnings(ctx context.Context) []string { return b.spec.PlanWarnings(ctx) }

// ToolsCanBeAdded reports whether [Machine.AddTools] can give a running guest the agents' tools.
// Tools that Nix built cannot be added, because they work only at their own paths in the store.
func (b *Blueprint) ToolsCanBeAdded() bool { return b.spec.Image.Tools.Copyable }

// Key returns a cache key for a built blueprint. If two blueprints have the same key, they can use each other's [Spare]
// machines.
func (b *Blueprint) Key() string { return b.spec.Key() }

// PoolSize returns how many guests the sandbox wants booted ahead of time, each as a [Spare].
func (b *Blueprint) PoolSize() int { return b.spec.Sandbox.Pool }

type blueprintJSON struct {
	Spec    *spec.Resolved
	Secrets *Secrets
}

// MarshalJSON implements [json.Marshaler].
func (b *Blueprint) MarshalJSON() ([]byte, error) {
	return json.Marshal(blueprintJSON{Spec: &b.spec, Secrets: &b.secrets})
}

// UnmarshalJSON implements [json.Unmarshaler].
func (b *Blueprint) UnmarshalJSON(data []byte) error {
	return json.Unmarshal(data, &blueprintJSON{Spec: &b.spec, Secrets: &b.secrets})
}
