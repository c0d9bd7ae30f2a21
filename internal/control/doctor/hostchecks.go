package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/initramfs"
	"github.com/vivarium-sandbox/vivarium/internal/image/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/fileserver"
)

// CheckHost runs the checks that need no project. It includes the checks for QEMU if forQEMU is set.
// The other backends are checked with each sandbox that uses them.
func CheckHost(ctx context.Context, forQEMU bool, progress func(string)) []Finding {
	if !hostinfo.RunsGuests {
		return []Finding{{
			Check:  "system",
			Level:  Warning,
			Detail: "sandboxes run on Linux",
			Hint:   "here vivarium can " + hostinfo.ElsewhereHint,
		}}
	}

	nixErr := nix.Check(ctx)
	supervisor, err := initramfs.FindSupervisor()
	findings := []Finding{Judge("supervisor", Failure, supervisor, err), nixFinding(nixErr), checkCertificates()}
	addresses, _ := net.InterfaceAddrs() // without the addresses, there is nothing to warn about
	findings = append(findings, checkFakeIPs(addresses)...)

	if forQEMU {
		// The nixos image brings its own binaries and kernel, so on a machine with Nix, a missing binary or kernel is only a
		// warning.
		ifMissing := Warning
		if nixErr != nil {
			ifMissing = Failure
		}
		findings = append(findings, checkQEMU(ctx, ifMissing, progress)...)
	}
	return append(findings, checkLandlock(), checkDiskSpace())
}

// nixFinding says which image "auto" stands for. Nix is optional, so the level is OK even if nixErr is not nil.
func nixFinding(nixErr error) Finding {
	if nixErr == nil {
		return Finding{Check: "nix", Level: OK, Detail: `image "auto" is nixos`}
	}
	return Finding{
		Check:  "nix",
		Level:  OK,
		Detail: fmt.Sprintf(`image "auto" is host: %v`, nixErr),
		Hint:   "for the nixos image, " + hint.Of(nixErr),
	}
}

// checkQEMU checks everything that the "host" image needs in order to boot on QEMU. ifMissing is the level of the
// finding for anything that is missing.
func checkQEMU(ctx context.Context, ifMissing Level, progress func(string)) []Finding {
	binary, version, err := findQEMU(ctx)
	findings := []Finding{Judge("qemu", ifMissing, version, err)}
	for _, name := range bootCommands {
		path, err := hostcmd.Find(name)
		findings = append(findings, Judge(name, ifMissing, path, err))
	}

	image, kernelFinding := checkKernel(ctx, ifMissing)
	qemu.ForgetFailedTrials() // Try KVM again, even if it has failed before.
	prober := qemu.Prober{Program: binary, Kernel: image, Progress: progress}
	return append(findings, kernelFinding, checkAcceleration(ctx, prober))
}

func findQEMU(ctx context.Context) (binary, version string, err error) {
	binary, err = qemu.Find()
	if err != nil {
		return "", "", err
	}
	out, err := hostcmd.Run(ctx, "/", binary, "--version")
	version, _, _ = strings.Cut(out, "\n")
	return binary, version, err
}

// checkKernel checks the kernel of the host image.
// It also returns the file that QEMU would load, or "" if there is no such file yet.
func checkKernel(ctx context.Context, ifMissing Level) (image string, finding Finding) {
	const check = "kernel"
	found, err := kernel.Find()
	if errors.Is(err, kernel.ErrNotFound) {
		const detail = "will be downloaded at the first boot of the host image"
		return "", Judge(check, ifMissing, detail, kernel.CheckDownload())
	}
	if err != nil {
		return "", Judge(check, ifMissing, "", err)
	}

	image, err = kernel.Loadable(ctx, found.Image)
	if err != nil {
		return "", Judge(check, ifMissing, "", err)
	}
	return image, Judge(check, Warning, found.Release, found.CheckJails())
}

func checkAcceleration(ctx context.Context, prober qemu.Prober) Finding {
	const check = "acceleration"
	choice, err := prober.Choose(ctx)
	switch {
	case errors.Is(err, qemu.ErrNothingToTry): // There is no QEMU or no kernel yet for a trial boot.
		return Finding{Check: check, Level: OK, Detail: "/dev/kvm opens; the first boot will try it"}
	case choice.Why != "": // Why says why KVM cannot be used.
		return Finding{
			Check:  check,
			Level:  Warning,
			Detail: "software emulation, as " + choice.Why,
			Hint:   choice.Hint + `; isolation = "container" or "gvisor" needs no KVM, but isolates less than a VM`,
		}
	}
	return Judge(check, Failure, string(choice.Accel), err)
}

func checkCertificates() Finding {
	return Judge("certificates", Warning, cmp.Or(certs.SystemPath(), "named by the environment"), certs.Check())
}

func checkLandlock() Finding {
	const check = "landlock"
	if fileserver.HasLandlock() {
		return Finding{Check: check, Level: OK, Detail: "confines the file server and a hypervisor"}
	}
	return Finding{
		Check:  check,
		Level:  Warning,
		Detail: "not available, so the file server needs user namespaces and QEMU has only seccomp",
		Hint:   fileserver.LandlockHint,
	}
}

func checkDiskSpace() Finding {
	const (
		check   = "disk space"
		minFree = 2 * config.GiB
	)
	dir, err := existingStateDir()
	if err != nil {
		return Judge(check, Failure, "", err)
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return Judge(check, Failure, "", err)
	}

	free := config.Size(stat.Bavail) * config.Size(stat.Bsize)
	detail := fmt.Sprintf("%.1f GiB free in %s", float64(free)/float64(config.GiB), dir)
	if free >= minFree {
		return Finding{Check: check, Level: OK, Detail: detail}
	}
	return Finding{
		Check:  check,
		Level:  Warning,
		Detail: detail,
		Hint:   "free some space, for example with `vivarium gc`, or point XDG_STATE_HOME at a larger disk",
	}
}

// existingStateDir returns the state directory, or its nearest existing parent if it has not been created yet.
func existingStateDir() (string, error) {
	dir, err := hostfs.StateDir()
	if err != nil {
		return "", err
	}
	for {
		if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) {
			return dir, nil
		}
		dir = filepath.Dir(dir)
	}
}

// CheckSecrets checks that every secret, and every agent's API key, has a source that exists. It reads no secret and
// runs no command, because the user may not have approved vivarium.hcl.
func CheckSecrets(sandbox *config.Sandbox) []Finding {
	var findings []Finding
	for _, s := range sandbox.Secrets {
		detail := secret.Describe(sandbox, s.Source)
		findings = append(findings, Judge("secret "+s.Name, Failure, detail, secret.CheckSource(sandbox, s.Source)))
	}
	for _, agent := range sandbox.Agents {
		for _, provider := range sandbox.ProvidersOf(agent) {
			if provider.NeedsNoKey() {
				continue
			}
			source := secret.KeySource(provider)
			detail := secret.Describe(sandbox, source)
			findings = append(findings, Judge("key of "+agent.Name, Warning, detail, secret.CheckSource(sandbox, source)))
		}
	}
	return findings
}
