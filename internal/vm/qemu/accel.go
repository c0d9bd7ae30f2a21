package qemu

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// An Accel is a way to run a guest's CPU.
type Accel string

// These are the accelerators that vivarium uses.
const (
	// KVM runs the guest on the host's CPU.
	KVM Accel = "kvm"
	// TCG is QEMU's software emulation.
	TCG Accel = "tcg"
)

// A Choice is the accelerator that a [Prober] chose. If the Prober fell back to emulation, Why gives the reason and
// Hint gives the fix.
type Choice struct {
	Accel     Accel
	Why, Hint string
}

// A Prober decides between KVM and emulation. It tests KVM with a trial boot of a bare kernel, and caches the result.
type Prober struct {
	// Program is the path of the QEMU binary, and Kernel is the path of the kernel for the trial boot.
	Program, Kernel string
	// Progress is called when a trial boot starts.
	Progress func(string)

	// device replaces /dev/kvm in tests.
	device string
}

// ErrNothingToTry is the error that a [Prober] returns if it needs a trial boot but has no Program or no Kernel.
var ErrNothingToTry = errors.New("nothing to try KVM with")

const (
	// failureLifetime is how long a failed trial is remembered. The cause may be temporary, such as a busy host.
	failureLifetime = 24 * time.Hour
	// trialsDir is the cache directory that has a file for each trial. The file holds "kvm", or why the trial failed.
	trialsDir = "accel"
)

// Choose returns the accelerator that VIVARIUM_ACCEL names. Without that setting, it returns KVM only if a kernel
// really boots on KVM, because in a nested VM /dev/kvm may open even though guests hang.
func (p Prober) Choose(ctx context.Context) (Choice, error) {
	forced := Accel(strings.ToLower(os.Getenv("VIVARIUM_ACCEL")))
	switch forced {
	case KVM, TCG:
		return Choice{Accel: forced}, nil
	case "", "auto": // The checks below make the choice.
	default:
		return Choice{}, hint.Wrap(fmt.Errorf("VIVARIUM_ACCEL is %q", forced), `set it to "kvm" or "tcg", or unset it`)
	}

	// Unlike a trial boot, this check is not cached. It is quick, and the user is likely to fix what it finds.
	if err := backend.CheckKVM(cmp.Or(p.device, backend.KVMDevice)); err != nil {
		return Choice{Accel: TCG, Why: err.Error(), Hint: hint.Of(err)}, nil
	}
	if p.Program == "" || p.Kernel == "" {
		return Choice{}, ErrNothingToTry
	}

	result, err := p.rememberedTrial(ctx)
	if err != nil {
		return Choice{}, err
	}
	if Accel(result) == KVM {
		return Choice{Accel: KVM}, nil
	}
	return Choice{
		Accel: TCG,
		Why:   "guests do not boot on this host's KVM (" + result + ")",
		Hint: "close any other hypervisor, and run `vivarium doctor` to try KVM again; " +
			"on a slow host, set VIVARIUM_KVM_TIMEOUT=2m first",
	}, nil
}

// rememberedTrial returns the result of [Prober.trialBoot] from the cache, and runs the trial if no result is cached.
func (p Prober) rememberedTrial(ctx context.Context) (string, error) {
	path, err := p.trialPath()
	if err != nil {
		return "", err
	}
	forgetFailure(path, failureLifetime)
	err = hostfs.MakeOnce(ctx, path, func(scratch string) error {
		p.Progress("Checking that KVM works")
		result, err := p.trialBoot(ctx)
		if err != nil {
			return err
		}
		return hostfs.WriteFile(scratch, []byte(result))
	})
	if err != nil {
		return "", err
	}
	result, err := os.ReadFile(path)
	return string(result), err
}

// trialPath returns the file that remembers the trial of this QEMU and this guest kernel on the host's kernel.
func (p Prober) trialPath() (string, error) {
	qemuKey, err := hostfs.FileKey(p.Program)
	if err != nil {
		return "", err
	}
	kernelKey, err := hostfs.FileKey(p.Kernel)
	if err != nil {
		return "", err
	}
	return hostfs.CacheDir(trialsDir, hostfs.Key(qemuKey, kernelKey, hostinfo.KernelRelease()))
}

// ForgetFailedTrials makes every QEMU try KVM again at its next boot. It forgets the failures of all QEMU binaries,
// because the caller may have no way to find the binary that Nix built for the nixos image.
func ForgetFailedTrials() {
	dir, err := hostfs.CacheDir(trialsDir)
	if err != nil {
		return // Without a cache, nothing is remembered.
	}

	entries, _ := os.ReadDir(dir) // The directory need not exist.
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == "" { // A file with an extension is a lock, or a trial in progress.
			const anyAge = 0
			forgetFailure(filepath.Join(dir, entry.Name()), anyAge)
		}
	}
}

// forgetFailure removes the record of a trial if the trial failed at least minAge ago.
func forgetFailure(path string, minAge time.Duration) {
	result, err := os.ReadFile(path)
	if err != nil || Accel(result) == KVM {
		return
	}

	info, err := os.Stat(path)
	if err != nil || time.Since(info.ModTime()).Abs() < minAge {
		return
	}
	_ = os.Remove(path) // Another process may have removed the file already.
}

// trialBoot starts a kernel on KVM with no root file system. If the kernel gets far enough to complain that the root
// is missing, the result is "kvm". Any other result says what went wrong. A kernel that fails to boot is not an error:
// an error means that the trial could not be carried out, and the result is then meaningless.
func (p Prober) trialBoot(ctx context.Context) (string, error) {
	timeout, err := backend.TrialTimeout()
	if err != nil {
		return "", err
	}
	group, err := procgroup.New(rand.Text())
	if err != nil {
		return "", err
	}

	var console, log termtext.Ring
	vm, err := Backend{}.Start(group, backend.Spec{
		Boot:    backend.Boot{Boot: nix.Boot{QEMU: p.Program, Kernel: p.Kernel}, Accel: string(KVM)},
		CPUs:    2,
		Memory:  256 * config.MiB,
		Console: &console,
		Log:     &log,
	})
	if err != nil {
		return "", errors.Join(err, group.Kill(0))
	}

	// QEMU exits after a successful trial too, because the kernel panics without a root. So outcome is used only if the
	// console lacks the kernel's complaint.
	outcome := "the trial guest stopped early"
	select {
	case <-vm.Done():
	case <-time.After(timeout):
		outcome = fmt.Sprintf("the trial guest had not booted after %s", timeout)
	case <-ctx.Done():
	}
	err = errors.Join(group.Kill(0), context.Cause(ctx))
	vm.Close()

	const searchedLines = 200
	if strings.Contains(console.Tail(searchedLines), "Unable to mount root fs") {
		return string(KVM), err
	}
	cause := firstError(log.Tail(searchedLines))
	if cause != "" {
		outcome += "; QEMU said: " + termtext.Line(cause)
	}
	return outcome, err
}

// firstError returns the first line of QEMU's output that is not a warning. The last line would not do, because a dump
// of the CPU's registers may follow the error.
func firstError(output string) string {
	for line := range strings.Lines(output) {
		if !strings.Contains(line, "warning:") {
			return strings.TrimSpace(line)
		}
	}
	return ""
}
