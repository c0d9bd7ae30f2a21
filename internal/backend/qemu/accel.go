package qemu

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/backend"
	"github.com/vivarium-sandbox/vivarium/internal/group"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/nix"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

// An Accel is a way to run a guest's CPU.
type Accel string

// The accelerators.
const (
	KVM Accel = "kvm"
	TCG Accel = "tcg" // software emulation
)

// A Choice is an accelerator, with why it is not KVM and how to mend that. Both
// are empty if the user chose.
type Choice struct {
	Accel     Accel
	Why, Hint string
}

// A Prober decides between KVM and emulation.
type Prober struct {
	Program, Kernel string
	// Again ignores a remembered failure.
	Again bool
	// Progress is told when a trial boot starts.
	Progress func(string)

	device   string
	patience time.Duration
}

// ErrNothingToTry is the error of a [Prober] that lacks a program or a kernel.
var ErrNothingToTry = errors.New("nothing to try KVM with")

// Choose obeys VIVARIUM_ACCEL, and otherwise takes KVM if a kernel really boots
// on it. In a nested VM, /dev/kvm may open and guests still hang.
func (p Prober) Choose(ctx context.Context) (Choice, error) {
	switch forced := Accel(strings.ToLower(os.Getenv("VIVARIUM_ACCEL"))); forced {
	case KVM, TCG:
		return Choice{Accel: forced}, nil
	case "", "auto":
	default:
		return Choice{}, text.Hint(fmt.Errorf("VIVARIUM_ACCEL is %q", forced), `set it to "kvm" or "tcg", or unset it`)
	}
	// These are not remembered: they are quick to see, and likely to be mended.
	if err := unix.Access(cmp.Or(p.device, "/dev/kvm"), unix.R_OK|unix.W_OK); errors.Is(err, fs.ErrPermission) {
		return Choice{TCG, "you may not use /dev/kvm", "run `sudo usermod -aG kvm $USER`, and log in again"}, nil
	} else if err != nil {
		return Choice{TCG, "this host has no /dev/kvm", "turn on virtualization in the firmware, or nested virtualization for this VM"}, nil
	}

	if p.Program == "" || p.Kernel == "" {
		return Choice{}, ErrNothingToTry
	}
	programKey, err := host.FileKey(p.Program)
	if err != nil {
		return Choice{}, err
	}
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	memo, err := host.CacheDir("accel", host.Key(programKey, string(release)))
	if err != nil {
		return Choice{}, err
	}
	if answer, _ := os.ReadFile(memo); p.Again && Accel(answer) != KVM {
		_ = os.Remove(memo)
	}
	err = host.MakeOnce(ctx, memo, func(scratch string) error {
		p.Progress("Checking that KVM works (once)")
		answer, err := p.trialBoot(ctx)
		if err != nil {
			return err
		}
		return host.WriteFile(scratch, []byte(answer))
	})
	if answer, _ := os.ReadFile(memo); err != nil || Accel(answer) == KVM {
		return Choice{Accel: KVM}, err
	}
	return Choice{TCG, "guests do not boot on this host's KVM", "`vivarium doctor` checks again"}, nil
}

// trialBoot starts a kernel with nothing to run. If it gets as far as to
// complain of that, KVM works.
func (p Prober) trialBoot(ctx context.Context) (Accel, error) {
	g, err := group.New(rand.Text())
	if err != nil {
		return "", err
	}
	var console text.Ring
	vm, err := Backend{}.Start(g, backend.Spec{Boot: backend.Boot{Boot: nix.Boot{QEMU: p.Program, Kernel: p.Kernel}, Accel: string(KVM)},
		CPUs: 2, Memory: 256 * config.MiB, Console: &console, Log: io.Discard})
	if err != nil {
		return "", errors.Join(err, g.Kill(0))
	}
	select {
	case <-vm.Done():
	case <-time.After(cmp.Or(p.patience, 10*time.Second)):
	case <-ctx.Done():
	}
	err = errors.Join(g.Kill(0), context.Cause(ctx))
	vm.Close()
	const lines = 200
	if strings.Contains(console.Tail(lines), "Unable to mount root fs") {
		return KVM, err
	}
	return TCG, err
}
