// Package guestimage puts the kinds of guest image behind one interface. A [Builder] produces an [Image],
// which is plain data, so nothing above this package needs to know which kind a guest boots.
//
// To add a kind of image, implement Builder and add a case to [For].
package guestimage

import (
	"context"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/imagebuild"
	"github.com/vivarium-sandbox/vivarium/internal/image/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
)

// An Image is the root file system of a guest: everything that the guest sees apart from the user's shares.
type Image struct {
	// Kind is never "auto".
	Kind config.Image

	// ID identifies the content of a container image. Before the build, it is "" if a registry reference, such as
	// "debian:12", has not been pinned to a digest yet.
	ID string
	// Source is the resolved path of the image's archive or build context, as Plan found it. The user's approval covers
	// only that path. A guest could replace it with a symbolic link, so Build fails if it now resolves differently.
	Source string
	// Disk is the path of a container image's read-only disk, and Root makes that disk the guest's root directory. The
	// build sets both fields for a container image. They are empty for any other kind of image.
	Disk string
	Root *proto.Root
	// Pins maps the sandbox's registry references to their digests. It includes the pins that the build has added.
	Pins map[string]string
	// CreateCommand and StartCommand run a devcontainer's lifecycle commands. CreateCommand runs as the sandbox's setup,
	// and StartCommand as a service. Each is nil if it would have nothing to run.
	CreateCommand, StartCommand []string
	// WorkDir is a devcontainer's workspaceFolder, in which commands start instead of the top of the workspace.
	WorkDir string
	// Certificates are the CA certificates that a container image trusts and the host does not, as PEM.
	Certificates []byte
	// HostCertificates is the path at which a container image's guest can read the host's CA certificates, or "".
	HostCertificates string
	// Volumes are the directories at which a devcontainer's image or features ask for a volume. Each is mounted directly
	// from the guest's disk, outside the image's overlay.
	Volumes []string
	// RunsAsRoot means that the user's commands run as root even if the user does not ask for root.
	RunsAsRoot bool

	// Boot has the guest's environment and, if Nix built the image, its kernel and disks.
	Boot nix.Boot
	// Exports are the host directories that the file server offers to the guest. Mounts say where the guest mounts them.
	Exports []proto.Export
	Mounts  []proto.Mount
	// Files are written into the guest at each boot.
	Files []proto.File
	// StoreNames are the entries of the host's Nix store that a container needs for its root.
	StoreNames []string

	// UsesHostSystem means that the guest runs the host's own /usr. The guest then has the host's
	// locales and CA certificates, and goes out of date when the host is upgraded.
	UsesHostSystem bool
	// RootOnDisk means that a VM keeps its root directory on its disk. Otherwise the root is in memory.
	RootOnDisk bool
	// RunsSystemd means that a VM boots systemd, which generates a machine ID and a random seed.
	RunsSystemd bool
	// HasNixStore means that the image has a /nix/store of its own.
	HasNixStore bool

	Tools Tools
}

// Tools describes where a guest finds the packages that its sandbox asks for.
type Tools struct {
	// AgentBinDirs has the bin directory of each package that only agents ask for. These directories are
	// not on the image's PATH, so that one agent's task does not get the tools of another agent.
	AgentBinDirs map[string]string
	// SharedPaths are the paths outside the system's directories that every jail must see, whichever tools it runs.
	SharedPaths []string
	// Paths has the host paths that each package needs outside the system's directories.
	Paths map[string][]string
	// Links put the commands into the bin directories.
	Links []proto.File
	// Missing lists the optional packages that the host lacks. Each maps to the command that was not found.
	Missing map[string]string
	// Installed maps the npm package of each agent that comes from the cache to the agent's version.
	Installed map[string]string `json:",omitempty"`
	// Copyable means that the agents' tools still work after being copied into a running guest.
	Copyable bool
}

// A Builder makes one kind of image.
type Builder interface {
	// Plan describes as much of the image as it can without building it. Plan is quick and changes nothing. If it finds
	// problems, it still returns as much of the image as it could work out.
	Plan(ctx context.Context, request PlanRequest) Plan
	// Build completes a planned image. It reuses whatever was built before.
	Build(ctx context.Context, image *Image, request BuildRequest) error
	// Warnings names the ways in which the guest's tools differ from what the sandbox asks for.
	Warnings(ctx context.Context, sandbox *config.Sandbox, shares []config.Share) []string
}

// A PlanRequest is the input of [Builder.Plan].
type PlanRequest struct {
	Sandbox *config.Sandbox
	// PrivateDirs are the host's directories that no guest may see.
	PrivateDirs []string
}

// A Plan is the result of [Builder.Plan].
type Plan struct {
	Image Image
	// Grants must be approved by the user before the image is used.
	Grants   []trust.Grant
	Problems []config.Problem
}

// A BuildRequest is the input of [Builder.Build].
type BuildRequest struct {
	Sandbox *config.Sandbox
	// Files are the sandbox's generated files.
	Files gen.Files
	// Shares have their paths resolved.
	Shares []config.Share
	// Inputs maps the name of an input of the generated Nix flake to a flake reference that overrides it.
	Inputs   map[string]string
	Progress func(string)
	// Approve is called with each grant that a pull needs. It returns an error unless the user approves the grant.
	Approve func(trust.Grant) error
	// StartBuilder boots a temporary guest, with the given settings, in which to build an image or install an agent.
	// If dir is not "", the guest's disk is kept there for the next build.
	StartBuilder func(ctx context.Context, sandbox *config.Sandbox, dir string) (imagebuild.Guest, error)
}

// For returns the builder of a kind of image.
func For(kind config.Image) Builder {
	switch {
	case kind == config.HostImage:
		return hostBuilder{}
	case kind.IsContainerImage():
		return containerBuilder{}
	default:
		return nixOSBuilder{}
	}
}

// AddKernelModules lets the guest load the modules of k on demand. It is for guests that boot a distribution's kernel.
func (i *Image) AddKernelModules(k kernel.Kernel) {
	layout := hostimage.Layout{Exports: slices.Clone(i.Exports), Mounts: slices.Clone(i.Mounts)}
	isContainerImage := i.Root != nil
	layout.AddModules(k, isContainerImage)
	i.Exports = layout.Exports
	i.Mounts = layout.Mounts
}

// agentBinDirs returns the value of [Tools.AgentBinDirs], where binDirOf gives the bin directory of one package.
func agentBinDirs(sandbox *config.Sandbox, binDirOf func(name string) string) map[string]string {
	dirs := map[string]string{}
	for _, name := range sandbox.AgentPackages() {
		dirs[name] = binDirOf(name)
	}
	return dirs
}
