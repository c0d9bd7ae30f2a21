// Package config reads vivarium.hcl into validated values. It reports every
// mistake at once, each at the line that made it.
//
// Loading reads the file, its local override, its lock and its modules, and nothing
// else: no expression can see the host.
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
)

// The names of a project's files.
const (
	FileName      = "vivarium.hcl"
	LocalFileName = "vivarium.local.hcl"
)

// A File is a loaded configuration.
type File struct {
	// Path is absolute, with the symbolic links of its folder resolved.
	Path string
	// Sandboxes are sorted by name.
	Sandboxes []*Sandbox
}

// A Sandbox is one virtual machine or container, with every default filled in and every
// list sorted but for patterns. Get one from [Load] or [Parse].
type Sandbox struct {
	Name string `json:"name"`
	// Dir is the folder of the file that declares the sandbox.
	Dir string `json:"dir"`
	// CommandDir, which no file can set, is where the command of a [Source] runs if not in Dir.
	CommandDir string `json:"-"`
	// File is the name of the file in Dir.
	File       string     `json:"file,omitempty"`
	Hypervisor Hypervisor `json:"hypervisor"`
	Isolation  Isolation  `json:"isolation"`
	Image      Image      `json:"image"`
	Channel    Channel    `json:"channel"`
	CPUs       int        `json:"cpus"`
	Memory     Size       `json:"memory"`
	Disk       Size       `json:"disk"`
	// Swap is a file on the disk.
	Swap Size `json:"swap,omitempty"`
	// Persistent keeps the disk when the sandbox is stopped.
	Persistent bool `json:"persistent,omitempty"`
	// PinCPUs, if there are any, are the only CPUs of the host that the guest runs on.
	PinCPUs []int `json:"pin_cpus,omitempty"`
	// Pool is how many fresh machines an applied sandbox keeps ready.
	Pool int `json:"pool,omitempty"`
	// Tools are nixpkgs attribute names.
	Tools []string          `json:"tools,omitempty"`
	Env   map[string]string `json:"env,omitempty"`
	// Devshell is a flake reference, relative to Dir.
	Devshell string `json:"devshell,omitempty"`
	// Modules are paths below Dir. ModuleFiles has the text of every file in them, by such a path.
	Modules     []string          `json:"modules,omitempty"`
	ModuleFiles map[string]string `json:"module_files,omitempty"`
	// Lock is nil if the project has none; see [Sandbox.Pins].
	Lock *Pins `json:"lock,omitempty"`
	// Workspace has the mode [NoShare] if the guest gets none.
	Workspace Share   `json:"workspace"`
	Shares    []Share `json:"shares,omitempty"`
	Network   Network `json:"network"`
	// Docker is nil unless Docker is on.
	Docker *Docker `json:"docker,omitempty"`
	Git    Git     `json:"git"`
	// ForwardAgent lets `ssh -A` give the guest the use of the user's SSH agent.
	ForwardAgent bool `json:"forward_agent,omitempty"`
	// Setup is nil if there is none.
	Setup     *Setup     `json:"setup,omitempty"`
	Services  []Service  `json:"services,omitempty"`
	Secrets   []Secret   `json:"secrets,omitempty"`
	Agents    []Agent    `json:"agents,omitempty"`
	Providers []Provider `json:"providers,omitempty"`
	// Profiles has the text of the agents' seccomp profiles, by their paths from Dir.
	Profiles map[string]string `json:"profiles,omitempty"`

	origins origins
}

// An Image is the kind of system that a guest boots.
type Image string

// The images.
const (
	AutoImage  Image = "auto"
	NixOSImage Image = "nixos"
	HostImage  Image = "host"
)

// A Channel is the device that carries the host's orders to the guest.
type Channel string

// The channels.
const (
	Serial Channel = "serial"
	Vsock  Channel = "vsock"
)

// A ShareMode says what the guest may do with a folder.
type ShareMode string

// The share modes.
const (
	ReadWrite ShareMode = "read-write"
	ReadOnly  ShareMode = "read-only"
	// Clone gives the guest a copy on its own disk.
	Clone   ShareMode = "clone"
	NoShare ShareMode = "none"
)

// SameTarget is the target that stands for a share's own path on the host.
const SameTarget = "same"

// A Share is a folder of the host that the guest sees.
type Share struct {
	// Name is empty for the workspace.
	Name string `json:"name,omitempty"`
	// Source is cleaned but not resolved; see [Sandbox.HostPath].
	Source string    `json:"source"`
	Target string    `json:"target"`
	Mode   ShareMode `json:"mode"`
	// Hide and Protect are gitignore patterns, in the order in which they were written.
	Hide    []string `json:"hide,omitempty"`
	Protect []string `json:"protect,omitempty"`
}

// Setting names the share's block, for [Problem].
func (s Share) Setting() string {
	if s.Name == "" {
		return "workspace"
	}
	return "share." + s.Name
}

// A NetworkMode says what the guest may reach.
type NetworkMode string

// The network modes.
const (
	Internet  NetworkMode = "internet"
	Allowlist NetworkMode = "allowlist"
	NoNetwork NetworkMode = "none"
	// Bridged puts the guest on a bridge of the host, with no policy.
	Bridged NetworkMode = "bridge"
)

// Network holds a sandbox's ways in and out.
type Network struct {
	Mode NetworkMode `json:"mode"`
	// Allow and AllowPrivate hold destinations, each in its one spelling. Those that
	// the mode has no use for are empty.
	Allow        []string  `json:"allow,omitempty"`
	AllowPrivate []string  `json:"allow_private,omitempty"`
	Bridge       string    `json:"bridge,omitempty"`
	Forwards     []Forward `json:"forwards,omitempty"`
}

// Filtered reports whether the guest's traffic passes through vivarium's network stack.
func (n Network) Filtered() bool { return n.Mode == Internet || n.Mode == Allowlist }

// A Forward makes a TCP port of the guest reachable on the host.
type Forward struct {
	Name string `json:"name"`
	// Address is the zero value for the host's loopback, in both families.
	Address netip.Addr `json:"address,omitzero"`
	// Host is zero for any free port.
	Host  uint16 `json:"host,omitempty"`
	Guest uint16 `json:"guest"`
}

// Docker holds the settings of the guest's Docker daemon.
type Docker struct {
	Subnet netip.Prefix `json:"subnet"`
}

// Git is the identity of commits made in the guest. An empty field stands for
// the host's.
type Git struct {
	Name  string `json:"name,omitempty"`
	Email string `json:"email,omitempty"`
	// DeployKey gives the guest an SSH key of its own.
	DeployKey bool `json:"deploy_key,omitempty"`
}

// A Setup runs once on each disk, and again when it changes.
type Setup struct {
	Command []string `json:"command"`
	// Allow is open only while it runs.
	Allow []string `json:"allow,omitempty"`
}

// A Service is started at boot, and again whenever it fails.
type Service struct {
	Name    string   `json:"name"`
	Command []string `json:"command"`
}

// A Secret says where the host finds a value, and what the guest gets of it. It never holds the value.
type Secret struct {
	// Name is that of its variable in the guest.
	Name string `json:"name"`
	Source
	// Hosts get the value in place of the guest's placeholder. With Expose there are
	// none, and the guest gets the value itself.
	Hosts  []string `json:"hosts,omitempty"`
	Expose bool     `json:"expose,omitempty"`
}

// A Source has one of its fields set.
type Source struct {
	Env string `json:"from_env,omitempty"`
	// File is cleaned but not resolved; see [Sandbox.HostPath].
	File    string   `json:"from_file,omitempty"`
	Command []string `json:"from_command,omitempty"`
}

// Mounts returns the workspace, if there is one, and then the shares.
func (s *Sandbox) Mounts() []Share {
	if s.Workspace.Mode == NoShare {
		return slices.Clone(s.Shares)
	}
	return append([]Share{s.Workspace}, s.Shares...)
}

// Files returns the paths of the host's files that define the sandbox.
func (s *Sandbox) Files() []string {
	files := append([]string{cmp.Or(s.File, FileName), LocalFileName, LockFileName}, s.Modules...)
	files = append(files, slices.Sorted(maps.Keys(s.Profiles))...)
	for i := range files {
		files[i] = filepath.Join(s.Dir, files[i])
	}
	return append(files, s.DevshellFiles()...)
}

// DevshellFiles returns the paths of the dev shell's flake and lock, if it is a local one.
func (s *Sandbox) DevshellFiles() []string {
	folder, _, _ := strings.Cut(strings.TrimPrefix(s.Devshell, "path:"), "#")
	if s.Devshell == "" || strings.Contains(folder, ":") {
		return nil
	} else if !filepath.IsAbs(folder) {
		folder = filepath.Join(s.Dir, folder)
	}
	return []string{filepath.Join(folder, "flake.nix"), filepath.Join(folder, "flake.lock")}
}

// Sources returns where the sandbox's secrets and the keys of its providers come from.
func (s *Sandbox) Sources() (sources []Source) {
	for _, secret := range s.Secrets {
		sources = append(sources, secret.Source)
	}
	for _, provider := range s.Providers {
		sources = append(sources, provider.Source)
	}
	return sources
}

// Packages returns, sorted, the nixpkgs names of everything that the sandbox
// and its agents ask for.
func (s *Sandbox) Packages() []string {
	return slices.Sorted(slices.Values(append(s.CommonPackages(), s.AgentPackages()...)))
}

// CommonPackages returns, sorted, those that every task has too.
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

// AgentPackages returns, sorted, those that only some agent asks for.
func (s *Sandbox) AgentPackages() (names []string) {
	for _, agent := range s.Agents {
		names = append(names, agent.Packages()...)
	}
	slices.Sort(names)
	common := s.CommonPackages()
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return slices.Contains(common, name) })
}

// Hostname returns the guest's host name: the sandbox's name where that is a
// valid one, and else a shortened form that stays distinct.
func (s *Sandbox) Hostname() string {
	const longest = 63
	name := strings.Trim(strings.ReplaceAll(strings.ToLower(s.Name), "_", "-"), "-")
	if name == s.Name && len(name) <= longest {
		return name
	}
	sum := sha256.Sum256([]byte(s.Name))
	suffix := "-" + hex.EncodeToString(sum[:3])
	return name[:min(len(name), longest-len(suffix))] + suffix
}

// HostPath makes a path from the file absolute. It follows no symbolic links.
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
