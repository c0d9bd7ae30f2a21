package guestconfig

import (
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/vm/spec"
)

// This file gives a guest its Nix store. The guest gets the host's store paths that a dev shell needs. If the sandbox
// has the tool "nix", the guest also gets a writable store of its own.

const (
	nixStoreDir      = "/nix/store"
	storeExportName  = "store"
	registrationPath = "/run/vivarium/devshell-registration"
)

// startNixScript prepares the guest's Nix database, and then starts the Nix daemon. $1 is the dev shell's store path.
// The steps are:
//
//  1. Register the image's store paths. microvm.nix lists them in the file that the kernel parameter regInfo names.
//  2. Register the dev shell's store paths.
//  3. Add garbage collector roots for the system and for the dev shell.
//  4. Unregister any path that is left from an earlier image and no longer exists, with `nix-store --verify`.
const startNixScript = `if [ ! -e /etc/nix/nix.conf ]; then export NIX_CONFIG='build-users-group ='; fi
read -r words </proc/cmdline
for word in $words; do
	case $word in regInfo=*) if [ -e "${word#*=}" ]; then nix-store --load-db <"${word#*=}"; fi ;; esac
done
if [ -e ` + registrationPath + ` ]; then nix-store --load-db <` + registrationPath + `; fi
mkdir -p /nix/var/nix/gcroots
ln -sfn /run/current-system /nix/var/nix/gcroots/current-system
ln -sfn "$1" /nix/var/nix/gcroots/devshell
nix-store --verify || true
exec nix-daemon`

func hasOwnNix(s *spec.Resolved) bool { return slices.Contains(s.Sandbox.Packages(), "nix") }

// storeExports returns the export of the host's store, if the guest needs any path in that store.
func storeExports(s *spec.Resolved) []proto.Export {
	export := proto.Export{Name: storeExportName, Public: true, Only: slices.Clone(s.Image.StoreNames)}
	switch {
	case s.Built.Shell != nil:
		export.Path = s.Built.Shell.Store
		export.Only = append(export.Only, s.Built.Shell.Names...)
	case s.Image.Boot.Root != "": // Nix has built a container's root directory, which lies directly in the store.
		export.Path = filepath.Dir(s.Image.Boot.Root)
	default:
		return nil
	}

	// A container cannot combine several mounts in one directory, so this one export must also serve each tool that lies
	// in the store.
	if !s.Capabilities().HasKernel {
		for _, tool := range s.Image.Exports {
			if filepath.Dir(tool.Path) == export.Path {
				export.Only = append(export.Only, filepath.Base(tool.Path))
			}
		}
	}
	return []proto.Export{export}
}

func storeMounts(s *spec.Resolved) []proto.Mount {
	var mounts []proto.Mount
	// A guest with its own Nix needs a writable /nix/store. If a dev shell lies in /nix/store, the loop below mounts an
	// overlay there anyway.
	if hasOwnNix(s) && !hasShellInStandardStore(s) {
		mounts = append(mounts, proto.Mount{Kind: proto.Overlay, Target: nixStoreDir})
	}
	for _, export := range storeExports(s) {
		mounts = append(mounts, proto.Mount{
			Kind:   proto.Overlay,
			Export: export.Name,
			Target: export.Path,
			Merge:  s.Image.HasNixStore,
		})
	}
	return mounts
}

// registrationFiles returns the file that tells the guest's Nix that the dev shell's paths are valid.
func registrationFiles(s *spec.Resolved) []proto.File {
	if !hasShellInStandardStore(s) {
		return nil
	}
	return []proto.File{TextFile(registrationPath, s.Built.Shell.Registration)}
}

func hasShellInStandardStore(s *spec.Resolved) bool {
	return s.Built.Shell != nil && s.Built.Shell.Store == nixStoreDir
}

func nixDaemon(s *spec.Resolved) proto.Daemon {
	shellPath := "/nonexistent" // The script always makes a root for the dev shell, and a dangling root keeps nothing.
	if s.Built.Shell != nil {
		shellPath = s.Built.Shell.Path
	}
	return proto.Daemon{
		Name:  "nix-daemon",
		Args:  []string{"sh", "-ec", startNixScript, "sh", shellPath},
		Ready: []string{"nix", "--extra-experimental-features", "nix-command", "store", "ping", "--store", "daemon"},
	}
}
