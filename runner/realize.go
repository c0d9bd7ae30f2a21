package runner

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/backend/qemu"
	"github.com/vivarium-sandbox/vivarium/internal/bundle"
	"github.com/vivarium-sandbox/vivarium/internal/git"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/nix"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

// A boot is what realizing found and built. Both images fill in the same record.
type boot struct {
	nix.Boot
	Supervisor string
	// Modules go into the initramfs that is made when the image has none.
	Modules [][]string
	Accel   qemu.Accel
	Git     config.Git
	Shell   *nix.Shell
	Secrets Secrets
}

// Realize builds or fetches all that the guest boots from, and reads its secrets. What was made before
// is used again.
func (b *Blueprint) Realize(ctx context.Context, opts Options) error {
	secrets, err := ReadSecrets(ctx, b.spec.Sandbox)
	if err == nil {
		err = b.Build(ctx, opts)
	}
	if err == nil {
		b.spec.Boot.Secrets = secrets
	}
	return err
}

// Secrets returns those that [Blueprint.Realize] has read.
func (b *Blueprint) Secrets() Secrets { return maps.Clone(b.spec.Boot.Secrets) }

// Build is [Blueprint.Realize] without the secrets, which is enough for a [Spare].
func (b *Blueprint) Build(ctx context.Context, opts Options) (err error) {
	opts = opts.withDefaults()
	s, made := &b.spec, &boot{}
	identity := make(chan config.Git, 1)
	go func() { identity <- git.Identity(ctx, s.Sandbox) }()
	if made.Supervisor, err = bundle.FindSupervisor(); err != nil {
		return err
	}
	if s.Image == config.NixOSImage {
		err = s.realizeNixOS(ctx, made, opts)
	} else {
		err = s.realizeHost(ctx, made, opts)
	}
	if err == nil && s.Sandbox.Devshell != "" {
		made.Shell, err = nix.BuildShell(ctx, s.Sandbox.Dir, s.Sandbox.Devshell, opts.Progress)
	}
	if err != nil {
		return err
	}
	choice, err := qemu.Prober{Program: made.QEMU, Kernel: made.Kernel, Progress: opts.Progress}.Choose(ctx)
	if err != nil {
		return err
	}
	if made.Accel = choice.Accel; choice.Why != "" {
		opts.Progress(fmt.Sprintf("warning: using slow software emulation, as %s\nhint: %s; VIVARIUM_ACCEL=tcg silences this", choice.Why, choice.Hint))
	}
	// Unpacked, a kernel is not placed at random. That is worth it only in emulation.
	if made.Accel == qemu.TCG {
		if made.Kernel, err = kernel.Fast(ctx, made.Kernel); err != nil {
			return err
		}
	}
	for _, warning := range slices.Concat(s.Workspace.Warnings(), cpuWarnings(s.Sandbox), networkWarnings(s.Sandbox), agentWarnings(s.Sandbox)) {
		opts.Progress(warning)
	}
	made.Git = <-identity
	s.Boot = made
	return nil
}

// Built returns the store path of what Nix built, or "" for the host image.
func (b *Blueprint) Built() string {
	if b.spec.Boot == nil {
		return ""
	}
	return b.spec.Boot.Path
}

func (s *spec) realizeNixOS(ctx context.Context, made *boot, opts Options) (err error) {
	// What Nix builds includes programs that run on the host.
	for name, ref := range opts.Inputs {
		path, _, _ := strings.Cut(ref[strings.IndexByte(ref, ':')+1:], "?")
		for _, share := range s.Workspace.Shares {
			if share.Mode == config.ReadWrite && overlapping(host.Resolve(filepath.Clean(path)), []string{share.Source}) != "" {
				return text.Hint(fmt.Errorf("input %s overlaps %s, which the guest can change", name, share.Source), "keep it outside every writable share")
			}
		}
	}
	flake := s.Files.Flake()
	if made.Boot, err = nix.Build(ctx, flake, opts.Inputs, opts.Progress); err != nil {
		return nix.Blame(ctx, err, s.Sandbox, flake, opts.Inputs)
	}
	if os.Getenv("VIVARIUM_QEMU") != "" {
		made.QEMU, err = qemu.Find()
	}
	return err
}

// firewallModules are loaded from the initramfs. The guest could load them on
// demand, but each would cost it a run of modprobe.
var firewallModules = []string{"crc32c_generic", "nf_tables", "nft_ct", "nft_reject_inet"}

func (s *spec) realizeHost(ctx context.Context, made *boot, opts Options) (err error) {
	if made.QEMU, err = qemu.Find(); err != nil {
		return err
	}
	if made.Mkfs, err = host.Find("mkfs.ext4"); err != nil {
		return err
	}
	if !hostimage.Has("nft") {
		return text.Hint(errors.New("the guest needs the host's nft to load its firewall rules"), host.InstallHint("nft"))
	}
	k, err := kernel.Get(ctx, opts.Progress)
	if err != nil {
		return err
	}
	drivers := []string{"virtio_pci", "virtio_console", "virtio_blk", "crc32c_generic", "ext4", "virtiofs", "overlay"}
	if s.Sandbox.Channel == config.Vsock {
		drivers = append(drivers, "vmw_vsock_virtio_transport")
	}
	lanes := [][]string{drivers, firewallModules}
	if s.Sandbox.Network.Mode != config.NoNetwork || s.Sandbox.Setup != nil {
		lanes = append(lanes, []string{"virtio_net"})
	}
	if !s.Sandbox.Persistent {
		lanes = append(lanes, []string{"virtio_balloon"})
	}
	if made.Modules, err = k.Unpacked(ctx, lanes...); err != nil {
		return err
	}
	s.Layout.AddModules(k)
	made.Kernel, made.Cmdline, made.Env = k.Image, bundle.Cmdline, map[string]string{"PATH": hostimage.Path}
	return nil
}
