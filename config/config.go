// Package config reads vivarium.hcl into validated Go values.
//
// [Load] reads a file from disk, and [Parse] reads one from memory. Both return a [File], which holds one [Sandbox] for
// each sandbox block, with every default filled in. If the configuration has mistakes, both return an [*Error] that
// lists all of them, each with the line that caused it.
//
// Loading reads vivarium.hcl, its local override vivarium.local.hcl, the lock file, and the files that the
// configuration names: NixOS modules, seccomp profiles, a Dockerfile and a devcontainer.json. It reads nothing else: no
// HCL expression can read the host's files or environment.
package config

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	// FileName is the usual name of a project's configuration file.
	FileName = "vivarium.hcl"
	// LocalFileName is the name of the optional file, in the same directory, whose settings override the main file's.
	LocalFileName = "vivarium.local.hcl"
)

// A File is a loaded configuration.
type File struct {
	// Path is the absolute path of the file, with the symbolic links in its directory resolved.
	Path string
	// Sandboxes are sorted by name.
	Sandboxes []*Sandbox
}

// A Sandbox describes one virtual machine or container. Every default is filled in, and every list whose order has
// no meaning is sorted. Get a Sandbox from [Load] or [Parse].
type Sandbox struct {
	// Name is the label of the sandbox block.
	Name string `json:"name"`
	// Dir is the directory of the file that declares the sandbox.
	Dir string `json:"dir"`
	// CommandDir is the working directory of a [Source.Command], which prints a secret. If it is empty, the command runs
	// in Dir. No configuration file can set CommandDir. Callers set it if they do not trust the files in Dir.
	CommandDir string `json:"-"`
	// File is the name, within Dir, of the file that declares the sandbox.
	File string `json:"file,omitempty"`
	// Hypervisor runs the guest if Isolation is [VM].
	Hypervisor Hypervisor `json:"hypervisor"`
	// Isolation says whether the guest is a virtual machine or a container.
	Isolation Isolation `json:"isolation"`
	// Image is the system that the guest boots.
	Image Image `json:"image"`
	// Build is nil unless the sandbox has a build block, or a devcontainer with a Dockerfile.
	Build *Build `json:"build,omitempty"`
	// Devcontainer is nil unless the sandbox is based on a devcontainer.json.
	Devcontainer *Devcontainer `json:"devcontainer,omitempty"`
	// ImageRefs lists what the sandbox's container image needs from registries: the image itself, the bases of its
	// Dockerfile, and its features.
	ImageRefs []string `json:"image_refs,omitempty"`
	// BuiltImage is the ID of a container image that was built for the sandbox earlier. If the cache still has that image,
	// the sandbox boots it, even if the Dockerfile or the other inputs have changed since. No configuration file can set
	// BuiltImage.
	BuiltImage string `json:"-"`
	// ImagePins holds the [Lock.Images] of the project, if the sandbox has a container image. See [Sandbox.ImageDigest].
	ImagePins map[string]string `json:"image_pins,omitempty"`
	// AgentPins holds the [Lock.Agents] of the project, if the sandbox has agents.
	AgentPins map[string]string `json:"agent_pins,omitempty"`
	// Channel is the device through which the host controls a virtual machine.
	Channel Channel `json:"channel"`
	// CPUs is the number of CPUs that the guest has.
	CPUs int `json:"cpus"`
	// Memory is the size of the guest's memory.
	Memory Size `json:"memory"`
	// Disk is the size of the guest's writable disk.
	Disk Size `json:"disk"`
	// UndoLimit is the most space that the undo history of all shares takes on the host. Zero means [DefaultUndoLimit].
	UndoLimit Size `json:"undo_limit,omitempty"`
	// Swap is the size of a swap file on the guest's disk, or zero for no swap.
	Swap Size `json:"swap,omitempty"`
	// Persistent keeps the disk when the sandbox is stopped.
	Persistent bool `json:"persistent,omitempty"`
	// PinCPUs lists the host CPUs that the guest may run on. If it is empty, the guest may run on any CPU.
	PinCPUs []int `json:"pin_cpus,omitempty"`
	// Pool is the number of guests that are booted ahead of time, so that `vivarium run` starts at once. They are booted
	// after `vivarium apply`.
	Pool int `json:"pool,omitempty"`
	// Tools are the nixpkgs attribute names of the packages that the guest has.
	Tools []string `json:"tools,omitempty"`
	// Env holds the environment variables that are set in the guest.
	Env map[string]string `json:"env,omitempty"`
	// Devshell is the flake reference of a Nix dev shell, relative to Dir. It is empty if there is no dev shell.
	Devshell string `json:"devshell,omitempty"`
	// Modules are the paths of the user's NixOS modules, relative to Dir. Each is a file or a directory.
	Modules []string `json:"modules,omitempty"`
	// ModuleFiles holds the text of every file in Modules, keyed by the file's path relative to Dir.
	ModuleFiles map[string]string `json:"module_files,omitempty"`
	// Lock holds the [Lock.Inputs] of the project, or is nil if no lock file pins them. See [Sandbox.Pins].
	Lock *Pins `json:"lock,omitempty"`
	// Workspace is the share of the project's directory. Its mode is [NoShare] if the guest gets no workspace.
	Workspace Share `json:"workspace"`
	// Shares are the other host directories that the guest sees.
	Shares []Share `json:"shares,omitempty"`
	// Network says what the guest may reach, and which of its ports the host may reach.
	Network Network `json:"network"`
	// Docker is nil unless the guest runs a Docker daemon.
	Docker *Docker `json:"docker,omitempty"`
	// Git holds the guest's Git settings.
	Git Git `json:"git"`
	// ForwardAgent lets `ssh -A` give the guest the use of the user's SSH agent.
	ForwardAgent bool `json:"forward_agent,omitempty"`
	// Setup is nil unless the sandbox has a setup command.
	Setup *Setup `json:"setup,omitempty"`
	// Services are the commands that run in the background in the guest.
	Services []Service `json:"services,omitempty"`
	// Secrets are the credentials that the guest may use.
	Secrets []Secret `json:"secrets,omitempty"`
	// Dotenvs are the .env files that the guest sees without their secrets.
	Dotenvs []Dotenv `json:"dotenvs,omitempty"`
	// Agents are the coding agents that are installed in the guest.
	Agents []Agent `json:"agents,omitempty"`
	// Verify is nil unless the work of each task is checked.
	Verify *Verify `json:"verify,omitempty"`
	// Notify holds the arguments of a host command that tells the user when a task has ended or has a question.
	Notify []string `json:"notify,omitempty"`
	// MCPServers are given to every agent.
	MCPServers []MCPServer `json:"mcp_servers,omitempty"`
	// Providers are the model providers that the configuration declares. See [Sandbox.ProvidersOf].
	Providers []Provider `json:"providers,omitempty"`
	// Profiles holds the text of the agents' seccomp profiles, keyed by their paths relative to Dir.
	Profiles map[string]string `json:"profiles,omitempty"`

	// origins records where each setting was written, for error messages.
	origins origins
}

// An Image is the system that a guest boots. It is one of the constants below, a reference to a container image such as
// "node:22", or [OCIArchivePrefix] or [DockerArchivePrefix] followed by the path of an archive.
type Image string

// These are the fixed values of [Sandbox.Image].
const (
	// AutoImage leaves the choice between NixOSImage and HostImage to vivarium. It is the default.
	AutoImage Image = "auto"
	// NixOSImage is a NixOS system that Nix builds from the generated flake.
	NixOSImage Image = "nixos"
	// HostImage is made from the host's own /usr, and needs no Nix.
	HostImage Image = "host"
	// DockerfileImage is the container image that [Sandbox.Build] describes.
	DockerfileImage Image = "dockerfile"
)

// A Channel is the device that carries the host's requests to the guest.
type Channel string

// These are the values of [Sandbox.Channel]. The default is Serial on QEMU, and Vsock on other hypervisors.
const (
	Serial Channel = "serial"
	Vsock  Channel = "vsock"
)

// A ShareMode says what the guest may do with a shared directory.
type ShareMode string

// These are the values of [Share.Mode]. Only the workspace can have the modes Clone and NoShare.
const (
	// ReadWrite lets the guest change the host's files.
	ReadWrite ShareMode = "read-write"
	// ReadOnly lets the guest read the host's files, but not change them.
	ReadOnly ShareMode = "read-only"
	// Clone gives the guest a copy of the workspace on its own disk.
	Clone ShareMode = "clone"
	// NoShare gives the guest no workspace.
	NoShare ShareMode = "none"
)

// SameTarget is the [Share.Target] that mounts the share in the guest at the path that it has on the host.
const SameTarget = "same"

// A Share is a host directory that the guest sees.
type Share struct {
	// Name is the label of the share block. It is empty for the workspace.
	Name string `json:"name,omitempty"`
	// Source is the path on the host, cleaned but not resolved. [Sandbox.HostPath] makes it absolute.
	Source string `json:"source"`
	// Target is an absolute path in the guest, or [SameTarget].
	Target string `json:"target"`
	// Mode says what the guest may do with the directory.
	Mode ShareMode `json:"mode"`
	// Hide holds gitignore patterns, in the order written, for the files that the guest does not see.
	Hide []string `json:"hide,omitempty"`
	// Protect holds gitignore patterns, in the order written, for the files whose changes are held for review.
	Protect []string `json:"protect,omitempty"`
	// NoUndo means that the guest's changes to the directory are not saved for `vivarium undo`.
	NoUndo bool `json:"no_undo,omitempty"`
}

// Setting returns the dotted name of the share's block, for use as [Problem.Setting].
func (s Share) Setting() string {
	if s.Name == "" {
		return "workspace"
	}
	return "share." + s.Name
}

// A NetworkMode says what the guest may reach.
type NetworkMode string

// These are the values of [Network.Mode].
const (
	// Internet lets the guest reach any public address.
	Internet NetworkMode = "internet"
	// Allowlist lets the guest reach a public destination only if [Network.Allow] lists it.
	Allowlist NetworkMode = "allowlist"
	// NoNetwork gives the guest no network.
	NoNetwork NetworkMode = "none"
	// Bridged connects the guest to a bridge on the host. vivarium does not filter its traffic.
	Bridged NetworkMode = "bridge"
)

// Network says what a guest may reach, and which of its ports the host may reach.
type Network struct {
	// Mode says how the guest is connected.
	Mode NetworkMode `json:"mode"`
	// Allow lists the public destinations that are open, in canonical form. It is empty unless Mode is [Allowlist]. An
	// entry that starts with "@" is a preset; see [Sandbox.Presets].
	Allow []string `json:"allow,omitempty"`
	// AllowPrivate lists the destinations on the host and on private networks that are open, in canonical form.
	// It is empty unless the network is [Network.Filtered].
	AllowPrivate []string `json:"allow_private,omitempty"`
	// Block lists ranges of addresses that are closed, whatever the other settings allow. No configuration file can set
	// Block. Callers set it to narrow a network that is [Network.Filtered].
	Block []netip.Prefix `json:"block,omitempty"`
	// Frozen keeps `vivarium net allow` from adding to Allow. Like Block, only callers set it.
	Frozen bool `json:"frozen,omitempty"`
	// AskTimeout is how long a connection to an unlisted name waits for the user's decision. It is zero if the user is
	// not asked.
	AskTimeout time.Duration `json:"ask_timeout_ns,omitempty"`
	// Bridge is the name of a bridge on the host. It is empty unless Mode is [Bridged].
	Bridge string `json:"bridge,omitempty"`
	// Forwards are the ports of the guest that are reachable on the host.
	Forwards []Forward `json:"forwards,omitempty"`
}

// Filtered reports whether the guest's traffic passes through vivarium's network stack.
func (n Network) Filtered() bool { return n.Mode == Internet || n.Mode == Allowlist }

// Asks reports whether a connection to an unlisted name waits for the user's decision.
func (n Network) Asks() bool { return n.AskTimeout > 0 }

// A Forward makes a TCP port of the guest reachable on the host.
type Forward struct {
	// Name is the label of the forward block.
	Name string `json:"name"`
	// Address is the host address to listen on. The zero value means the IPv4 and IPv6 loopback addresses.
	Address netip.Addr `json:"address,omitzero"`
	// Host is the port to listen on. Zero means any free port.
	Host uint16 `json:"host,omitempty"`
	// Guest is the port in the guest that connections are forwarded to.
	Guest uint16 `json:"guest"`
}

// Docker holds the settings of the guest's Docker daemon.
type Docker struct {
	// Subnet is the private IPv4 range that contains all of Docker's networks.
	Subnet netip.Prefix `json:"subnet"`
}

// Git holds the identity of commits made in the guest. If Name or Email is empty, the host's value is used.
type Git struct {
	Name  string `json:"name,omitempty"`
	Email string `json:"email,omitempty"`
	// DeployKey gives the guest an SSH key of its own.
	DeployKey bool `json:"deploy_key,omitempty"`
}

// A Setup is a command that runs in the guest the first time that it boots with a new disk, and again whenever the
// Setup changes.
type Setup struct {
	// Command holds the arguments of the command. A shell line is stored as "sh", "-c" and the line.
	// It is empty if the setup runs the lifecycle commands of the sandbox's devcontainer.
	Command []string `json:"command"`
	// Allow lists public destinations that are open only while the command runs.
	Allow []string `json:"allow,omitempty"`
	// Inputs lists the files, directories and globs of the workspace that the command's result depends on. If Inputs is
	// not empty, that result is cached.
	Inputs []string `json:"inputs,omitempty"`
}

// A Service is a command that is started in the guest at boot, and restarted whenever it fails.
type Service struct {
	Name    string   `json:"name"`
	Command []string `json:"command"`
}

// A Secret says where the host finds a secret value, and how the guest may use it. It never holds the value itself.
type Secret struct {
	// Name is the name of the secret's environment variable in the guest.
	Name string `json:"name"`
	Source
	// Hosts are the servers that receive the real value in place of the placeholder that the guest sends.
	Hosts []string `json:"hosts,omitempty"`
	// Expose gives the guest the real value rather than a placeholder. Hosts is then empty.
	Expose bool `json:"expose,omitempty"`
	// GitPush holds "REPOSITORY:BRANCH" patterns. If it is not empty, the secret may be used only to read, to push to
	// those branches, and for the requests in AllowWrites.
	GitPush []string `json:"git_push,omitempty"`
	// AllowWrites holds rules for further HTTP requests that may use the secret. It applies only if GitPush is set.
	AllowWrites []string `json:"allow_writes,omitempty"`
}

// A Source says where the host finds a secret or a provider's key. At most one of its fields is set.
type Source struct {
	// Env is the name of an environment variable on the host.
	Env string `json:"from_env,omitempty"`
	// File is the path of a file on the host, cleaned but not resolved. [Sandbox.HostPath] makes it absolute.
	File string `json:"from_file,omitempty"`
	// Command holds the arguments of a host command that prints the value.
	Command []string `json:"from_command,omitempty"`
}

// Mounts returns the workspace, if there is one, and then the shares.
func (s *Sandbox) Mounts() []Share {
	if s.Workspace.Mode == NoShare {
		return slices.Clone(s.Shares)
	}
	return append([]Share{s.Workspace}, s.Shares...)
}

// Files returns the paths of the host files that define the sandbox. Optional files, such as the lock file, are
// listed whether or not they exist.
func (s *Sandbox) Files() []string {
	files := append([]string{cmp.Or(s.File, FileName), LocalFileName, LockFileName}, s.Modules...)
	files = append(files, slices.Sorted(maps.Keys(s.Profiles))...)
	if s.Image == DockerfileImage {
		// Dockerfile.dockerignore is part of the definition, because it overrides the context's .dockerignore. It thus
		// decides which files the build can copy, even from a context outside the project.
		files = append(files, s.Build.Dockerfile, s.Build.Dockerfile+".dockerignore")
	}
	if s.Devcontainer != nil {
		files = append(files, s.Devcontainer.Path)
		files = append(files, s.Devcontainer.FeatureDirs...)
	}
	for i := range files {
		files[i] = filepath.Join(s.Dir, files[i])
	}
	return append(files, s.DevshellFiles()...)
}

// DevshellFiles returns the paths of the dev shell's flake.nix and flake.lock.
// It returns nil if the sandbox has no dev shell, or if the flake is not on this machine.
func (s *Sandbox) DevshellFiles() []string {
	dir, _, _ := strings.Cut(strings.TrimPrefix(s.Devshell, "path:"), "#")
	isRemote := strings.Contains(dir, ":") // A remote flake has a scheme, such as "github:".
	if s.Devshell == "" || isRemote {
		return nil
	}
	if !filepath.IsAbs(dir) {
		dir = filepath.Join(s.Dir, dir)
	}
	return []string{filepath.Join(dir, "flake.nix"), filepath.Join(dir, "flake.lock")}
}

// Sources returns the [Source] of each of the sandbox's secrets, .env files and provider keys.
func (s *Sandbox) Sources() []Source {
	var sources []Source
	for _, secret := range s.Secrets {
		sources = append(sources, secret.Source)
	}
	for _, dotenv := range s.Dotenvs {
		sources = append(sources, Source{File: dotenv.Path})
	}
	for _, provider := range s.Providers {
		sources = append(sources, provider.Source)
	}
	return sources
}

// Packages returns the sorted nixpkgs names of every package that the sandbox or one of its agents needs.
func (s *Sandbox) Packages() []string {
	return slices.Sorted(slices.Values(append(s.CommonPackages(), s.AgentPackages()...)))
}

// CommonPackages returns the sorted nixpkgs names of the packages that the sandbox and all of its tasks have:
// the sandbox's tools, and the packages that vivarium needs to clone a workspace and to run agents.
func (s *Sandbox) CommonPackages() []string {
	names := slices.Clone(s.Tools)
	if s.Workspace.Mode == Clone {
		names = append(names, "git")
	}
	if len(s.Agents) > 0 {
		names = append(names, "bubblewrap", "git")
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// AgentPackages returns the sorted nixpkgs names of the packages that some agent needs,
// leaving out the [Sandbox.CommonPackages].
func (s *Sandbox) AgentPackages() []string {
	var names []string
	for _, agent := range s.Agents {
		names = append(names, agent.Packages()...)
	}
	slices.Sort(names)
	common := s.CommonPackages()
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return slices.Contains(common, name) })
}

// Hostname returns the guest's host name. That is the sandbox's name if it is a valid host name. Any other name is
// made valid and given a hash as a suffix, so that different sandboxes keep different host names.
func (s *Sandbox) Hostname() string {
	const maxLength = 63
	name := strings.Trim(strings.ReplaceAll(strings.ToLower(s.Name), "_", "-"), "-")
	if name == s.Name && len(name) <= maxLength {
		return name
	}

	sum := sha256.Sum256([]byte(s.Name))
	suffix := "-" + hex.EncodeToString(sum[:3])
	return name[:min(len(name), maxLength-len(suffix))] + suffix
}

// HostPath turns a path from the configuration, such as [Share.Source], into an absolute path. It expands a leading
// "~" to the home directory, and resolves a relative path against [Sandbox.Dir]. It follows no symbolic links.
func (s *Sandbox) HostPath(source string) (string, error) {
	switch {
	case source == "~" || strings.HasPrefix(source, "~/"):
		home, err := os.UserHomeDir()
		if err != nil {
			return "", fmt.Errorf("expanding %q: %w", source, err)
		}
		return filepath.Join(home, source[1:]), nil
	case filepath.IsAbs(source):
		return source, nil
	}
	return filepath.Join(s.Dir, source), nil
}
