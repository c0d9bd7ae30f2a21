package backend

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/initramfs"
	"github.com/vivarium-sandbox/vivarium/internal/image/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
)

// firewallModules are loaded from the initramfs. The guest could load them on
// demand, but would then have to run modprobe for each module.
var firewallModules = []string{"crc32c_generic", "nf_tables", "nft_ct", "nft_reject_inet"}

// UseHostKernel completes the Boot of a VM that Nix has not built. It fills in the path of mkfs.ext4, a distribution's
// kernel, and that kernel's modules.
func (b *Boot) UseHostKernel(ctx context.Context, sandbox *config.Sandbox, progress func(string)) error {
	var err error
	b.Mkfs, err = hostcmd.Find("mkfs.ext4")
	if err != nil {
		return err
	}
	if !hostimage.Has("nft") {
		err := errors.New("the guest needs the host's nft to report what its firewall refuses")
		return hint.Wrap(err, hostcmd.InstallHint("nft"))
	}

	k, err := kernel.Get(ctx, progress)
	if err != nil {
		return err
	}
	needsJails := len(sandbox.Agents) > 0
	if err := k.CheckJails(); err != nil && needsJails {
		progress(fmt.Sprintf("warning: %v\nhint: %s", err, hint.Of(err)))
	}
	if b.ImageDisk != "" {
		if err := k.Require("erofs", "the disk of a container image"); err != nil {
			return err
		}
	}

	b.HostKernel = &k
	b.Cmdline = initramfs.Cmdline
	b.Kernel, err = kernel.Loadable(ctx, k.Image)
	if err != nil {
		return err
	}
	b.Modules, err = k.Unpacked(ctx, b.bootModules(sandbox)...)
	return err
}

// OpenInitrd opens the initrd that Nix has built, or builds an initrd for the host's kernel.
func (b *Boot) OpenInitrd() (*os.File, error) {
	if b.HostKernel == nil {
		return os.Open(b.Initrd)
	}
	return initramfs.Build(b.Supervisor, b.Modules)
}

// bootModules returns the names of the kernel modules that a guest loads from its initramfs. They are divided into
// lists that the guest loads concurrently. The first list has what the guest needs to mount its root.
func (b *Boot) bootModules(sandbox *config.Sandbox) [][]string {
	drivers := []string{"virtio_pci", "virtio_console", "virtio_blk", "crc32c_generic", "ext4", "virtiofs", "overlay"}
	if sandbox.Channel == config.Vsock {
		drivers = append(drivers, "vmw_vsock_virtio_transport")
	}
	if b.ImageDisk != "" {
		drivers = append(drivers, "erofs")
	}

	lists := [][]string{drivers, firewallModules}
	// A sandbox without a network still gets one while its setup command runs, if the setup has an `allow` list.
	mayUseNetwork := sandbox.Network.Mode != config.NoNetwork || sandbox.Setup != nil
	if mayUseNetwork {
		networkDriver := "virtio_net"
		if !caps.Of(sandbox.Backend()).HasNIC {
			networkDriver = "tun"
		}
		lists = append(lists, []string{networkDriver})
	}
	if hasBalloon := !sandbox.Persistent; hasBalloon {
		lists = append(lists, []string{"virtio_balloon"})
	}
	return lists
}
