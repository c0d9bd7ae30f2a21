package doctor

import (
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/vm/microvm"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
)

// bootCommands are the commands that the host needs, besides the hypervisor, to boot a VM. They are not needed if Nix
// builds the VM.
var bootCommands = []string{"mkfs.ext4", "nft", "depmod"}

// MissingBootCommands checks that the host has the commands needed to boot a sandbox. It returns a warning for each
// missing command. It checks nothing for a container, or for the nixos image, which brings its own commands.
func MissingBootCommands(sandbox *config.Sandbox, image config.Image) []string {
	capabilities := caps.Of(sandbox.Backend())
	bootsVM := hostinfo.RunsGuests && capabilities.Bootable && capabilities.HasKernel
	if !bootsVM || image == config.NixOSImage {
		return nil
	}

	findHypervisor := qemu.Find
	if sandbox.Hypervisor != config.QEMU {
		findHypervisor = microvm.Backend(sandbox.Hypervisor).Find
	}
	_, err := findHypervisor()
	lookupErrs := []error{err}
	for _, name := range bootCommands {
		_, err := hostcmd.Find(name)
		lookupErrs = append(lookupErrs, err)
	}

	var warnings []string
	for _, err := range lookupErrs {
		if err != nil {
			warning := fmt.Sprintf("warning: sandbox %q cannot boot: %v\nhint: %s", sandbox.Name, err, hint.Of(err))
			warnings = append(warnings, warning)
		}
	}
	return warnings
}
