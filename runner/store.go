package runner

import (
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/share"
	"github.com/vivarium-sandbox/vivarium/internal/wire"
)

// This file gives a guest its Nix store: the host's paths that a dev shell needs, and
// with the tool "nix", a store of its own to write to.

const (
	shellExport      = "devshell"
	registrationPath = "/run/vivarium/devshell-registration"
)

// startNix registers what the image and the dev shell brought, forgets what an earlier
// image brought and is gone, and serves. microvm.nix names its registration on the command line.
const startNix = `read -r words </proc/cmdline
for word in $words; do
	case $word in regInfo=*) nix-store --load-db <"${word#*=}" ;; esac
done
if [ -e ` + registrationPath + ` ]; then nix-store --load-db <` + registrationPath + `; fi
nix-store --verify || true
if [ ! -e /etc/nix/nix.conf ]; then export NIX_CONFIG='build-users-group ='; fi
exec nix-daemon`

func (s *spec) shellExports() []share.Export {
	if s.Boot.Shell == nil {
		return nil
	}
	return []share.Export{{Name: shellExport, Path: s.Boot.Shell.Store, Public: true, Only: s.Boot.Shell.Names}}
}

func (s *spec) addStore(setup *wire.Setup) {
	store, ownNix, onNixOS := wire.Mount{Kind: wire.Overlay, Target: "/nix/store"}, slices.Contains(s.Sandbox.Packages(), "nix"), s.Layout == nil
	if shell := s.Boot.Shell; shell != nil {
		store.Export, store.Target, store.Merge = shellExport, shell.Store, onNixOS
		setup.Files = append(setup.Files, wire.File{Path: registrationPath, Content: []byte(shell.Registration)})
	}
	// It comes first, since a tool may be mounted inside it. On the host image, all else is on the disk already.
	if store.Export != "" || ownNix && onNixOS {
		setup.System = slices.Insert(setup.System, 0, store)
	}
	if ownNix {
		setup.System = append(setup.System, wire.Mount{Kind: wire.OnDisk, Target: "/nix/var"})
		setup.Daemons = append(setup.Daemons, wire.Daemon{Name: "nix-daemon", Args: []string{"sh", "-ec", startNix},
			Ready: []string{"nix", "--extra-experimental-features", "nix-command", "store", "ping", "--store", "daemon"}})
	}
}
