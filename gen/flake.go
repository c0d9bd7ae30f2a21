package gen

import (
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/nixlib"
)

const (
	flakeFile  = "flake.nix"
	libDir     = "nixlib"
	modulesDir = "modules"
)

// A flakeView is the data for the templates of flake.nix and flake.lock.
type flakeView struct {
	Name, Hostname, Hypervisor, HostOS string
	config.Pins
	// Modules names the files in nixlib, vivarium's own NixOS modules, that the guest always imports.
	Modules []string
	// Backend names the files in nixlib that are also needed when vivarium boots the guest.
	Backend []string
	// UserModules are the paths of the user's own modules.
	UserModules             []string
	Packages, AgentPackages []string
	CPUs                    int
	MemoryMiB               int64
	// Nix and Vsock say whether the guest has Nix, and whether the flake declares a vsock device.
	Nix, Vsock bool
}

// addFlake adds flake.nix, flake.lock, and the modules that the flake imports.
func addFlake(files Files, s *config.Sandbox) error {
	for name, text := range s.ModuleFiles {
		files[path.Join(modulesDir, name)] = text
	}
	if err := addNixlib(files); err != nil {
		return err
	}

	view := newFlakeView(s)
	return errors.Join(render(files, flakeFile, flakeFile, view), render(files, "flake.lock", "flake.lock", view))
}

func newFlakeView(s *config.Sandbox) flakeView {
	view := flakeView{
		Name:          s.Name,
		Hostname:      s.Hostname(),
		Hypervisor:    string(s.Hypervisor),
		HostOS:        "linux",
		Pins:          s.Pins(),
		Modules:       []string{"guest.nix"},
		UserModules:   s.Modules,
		Backend:       backendModules(s),
		Packages:      s.CommonPackages(),
		AgentPackages: s.AgentPackages(),
		CPUs:          s.CPUs,
		MemoryMiB:     int64(s.Memory / config.MiB),
		Nix:           slices.Contains(s.Packages(), "nix"),
	}
	if s.Backend() == string(config.Vfkit) {
		view.HostOS = "darwin"
	}
	if s.Docker != nil {
		view.Modules = append(view.Modules, "docker.nix")
	}

	// vivarium gives QEMU its devices at launch. For any other hypervisor, the flake must declare them.
	if s.Hypervisor != config.QEMU {
		can := caps.Of(string(s.Hypervisor))
		view.Vsock = can.HasControlChannel
		if can.HasShares && len(s.Mounts()) > 0 {
			view.Modules = append(view.Modules, "files.nix")
		}
	}
	return view
}

// backendModules returns the nixlib modules that vivarium needs in order to boot the sandbox on its backend.
func backendModules(s *config.Sandbox) []string {
	switch {
	case s.InContainer():
		return []string{"container.nix"}
	case s.Hypervisor == config.QEMU:
		return []string{"qemu.nix"}
	case caps.Of(s.Backend()).Bootable:
		return []string{"other-hypervisor.nix"}
	}
	return nil
}

// addNixlib adds a copy of each of vivarium's own NixOS modules.
func addNixlib(files Files) error {
	modules, err := fs.Glob(nixlib.Files, "*.nix")
	if err != nil {
		return err
	}

	for _, name := range modules {
		text, err := nixlib.Files.ReadFile(name)
		if err != nil {
			return err
		}
		files[path.Join(libDir, name)] = string(text)
	}
	return nil
}

// Flake returns the subset of the files that Nix builds from: flake.nix, flake.lock and the modules.
// A change to any other file does not need a rebuild.
func (f Files) Flake() Files {
	flake := Files{}
	for name, text := range f {
		if strings.HasPrefix(name, "flake.") || path.Dir(name) == libDir || strings.HasPrefix(name, modulesDir+"/") {
			flake[name] = text
		}
	}
	return flake
}
