package qemu

import (
	"context"
	"fmt"
	"os"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// Complete finds QEMU, finds a kernel unless Nix has built one, and chooses between KVM and emulation.
func (Backend) Complete(ctx context.Context, b *backend.Boot, sandbox *config.Sandbox, progress func(string)) error {
	var err error
	// The NixOS image brings its own QEMU, which only VIVARIUM_QEMU overrides.
	if b.QEMU == "" || os.Getenv("VIVARIUM_QEMU") != "" {
		b.QEMU, err = Find()
		if err != nil {
			return err
		}
	}
	if b.Path == "" { // Nix did not build this guest.
		if err := b.UseHostKernel(ctx, sandbox, progress); err != nil {
			return err
		}
	}

	choice, err := Prober{Program: b.QEMU, Kernel: b.Kernel, Progress: progress}.Choose(ctx)
	if err != nil {
		return err
	}
	b.Accel = string(choice.Accel)
	if choice.Why != "" {
		progress(fmt.Sprintf("warning: using slow software emulation, as %s\nhint: %s; VIVARIUM_ACCEL=tcg silences this",
			choice.Why, choice.Hint))
	}

	// An uncompressed kernel boots faster, but loses address randomisation (KASLR). That trade is worth making only in
	// emulation.
	if choice.Accel != TCG {
		return nil
	}
	b.Kernel, err = kernel.Uncompressed(ctx, b.Kernel)
	return err
}
