// Package doctor checks that the host can run sandboxes, and says how to mend it.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/backend/qemu"
	"github.com/vivarium-sandbox/vivarium/internal/bundle"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/nix"
	"github.com/vivarium-sandbox/vivarium/internal/secret"
	"github.com/vivarium-sandbox/vivarium/internal/share"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

// A Level says how much a finding matters. The values appear in --json.
type Level string

// The levels.
const (
	OK      Level = "ok"
	Warning Level = "warning"
	Failure Level = "error"
)

// A Finding is the result of one check.
type Finding struct {
	Check  string `json:"check"`
	Level  Level  `json:"level"`
	Detail string `json:"detail"`
	Hint   string `json:"hint,omitempty"`
}

// Judge makes a finding of a check's result.
func Judge(check string, ifFailed Level, detail string, err error) Finding {
	if err != nil {
		return Finding{check, ifFailed, err.Error(), text.HintOf(err)}
	}
	return Finding{Check: check, Level: OK, Detail: detail}
}

// CheckHost runs the checks that need no project. The other backends are checked with each sandbox.
func CheckHost(ctx context.Context, forQEMU bool, progress func(string)) []Finding {
	if !host.RunsGuests {
		return []Finding{{"system", Warning, "sandboxes run on Linux", "here vivarium can " + host.ElsewhereHint}}
	}
	// The nixos image brings its own programs, so with Nix none of them is a must.
	nixErr, needed := nix.Check(ctx), Warning
	nixFinding := Judge("nix", OK, `image "auto" is nixos`, nixErr)
	if nixErr != nil {
		needed, nixFinding = Failure, Finding{Check: "nix", Level: OK, Detail: fmt.Sprintf(`image "auto" is host: %v`, nixErr), Hint: "for the nixos image, " + text.HintOf(nixErr)}
	}
	supervisor, err := bundle.FindSupervisor()
	findings := []Finding{Judge("supervisor", Failure, supervisor, err), nixFinding}
	if !forQEMU {
		return append(findings, checkLandlock(), checkSpace())
	}

	program, version, qemuErr := findQEMU(ctx)
	findings = append(findings, Judge("qemu", needed, version, qemuErr))
	for _, name := range []string{"mkfs.ext4", "nft", "depmod"} {
		path, err := host.Find(name)
		findings = append(findings, Judge(name, needed, path, err))
	}
	k, err := kernel.Find()
	if errors.Is(err, kernel.ErrNone) {
		findings = append(findings, Finding{Check: "kernel", Level: OK, Detail: "will be downloaded at the first boot of the host image"})
	} else {
		findings = append(findings, Judge("kernel", needed, k.Release, err))
	}
	prober := qemu.Prober{Program: program, Kernel: k.Image, Again: true, Progress: progress}
	return append(findings, checkAccel(ctx, prober), checkLandlock(), checkSpace())
}

// CheckSecrets looks for the source of each secret and key. It reads none and runs none, since the file may not be approved.
func CheckSecrets(sandbox *config.Sandbox) (findings []Finding) {
	for _, s := range sandbox.Secrets {
		findings = append(findings, Judge("secret "+s.Name, Failure, secret.Describe(sandbox, s.Source), secret.Find(sandbox, s.Source)))
	}
	for _, a := range sandbox.Agents {
		for _, p := range sandbox.ProvidersOf(a) {
			source := secret.KeySource(p)
			findings = append(findings, Judge("key of "+a.Name, Warning, secret.Describe(sandbox, source), secret.Find(sandbox, source)))
		}
	}
	return findings
}

func findQEMU(ctx context.Context) (program, version string, err error) {
	if program, err = qemu.Find(); err != nil {
		return "", "", err
	}
	out, err := host.Run(ctx, "/", program, "--version")
	version, _, _ = strings.Cut(out, "\n")
	return program, version, err
}

func checkAccel(ctx context.Context, prober qemu.Prober) Finding {
	const check = "acceleration"
	choice, err := prober.Choose(ctx)
	switch {
	case errors.Is(err, qemu.ErrNothingToTry):
		return Finding{Check: check, Level: OK, Detail: "/dev/kvm opens; the first boot will try it"}
	case choice.Why != "":
		return Finding{check, Warning, "software emulation, as " + choice.Why, choice.Hint + `; isolation = "container" or "gvisor" needs no KVM, and is a thinner wall`}
	}
	return Judge(check, Failure, string(choice.Accel), err)
}

func checkLandlock() Finding {
	if share.HasLandlock() {
		return Finding{Check: "landlock", Level: OK, Detail: "confines the file server and a hypervisor"}
	}
	return Finding{"landlock", Warning, "not available, so the file server needs user namespaces and QEMU has only seccomp", share.LandlockHint}
}

func checkSpace() Finding {
	const check = "disk space"
	dir, err := host.StateDir()
	if err != nil {
		return Judge(check, Failure, "", err)
	}
	var stat unix.Statfs_t
	for err = unix.Statfs(dir, &stat); errors.Is(err, os.ErrNotExist); err = unix.Statfs(dir, &stat) {
		dir = filepath.Dir(dir)
	}
	free := config.Size(stat.Bavail) * config.Size(stat.Bsize)
	detail := fmt.Sprintf("%.1f GiB free in %s", float64(free)/float64(config.GiB), dir)
	if err == nil && free < 2*config.GiB {
		return Finding{check, Warning, detail, "free some, for example with `vivarium gc`, or point XDG_STATE_HOME at a larger disk"}
	}
	return Judge(check, Failure, detail, err)
}
