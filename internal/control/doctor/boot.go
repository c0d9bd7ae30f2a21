package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/vm/qemu"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Target is the kind of guest that [Boot] starts. Its zero value stands for a sandbox with no settings.
type Target struct {
	// Override names the image, the hypervisor and the isolation.
	config.Override
	Channel config.Channel
	// Lock has the pins of the nixos image, or is nil for the built-in pins.
	Lock *config.Pins
}

// TargetOf returns the Target that resembles a sandbox. image is the image that `apply` would boot for the sandbox.
func TargetOf(sandbox *config.Sandbox, image config.Image) Target {
	// The host image stands in for a container image. Both need the same things from the host, and the host image can be
	// booted without a download.
	if image.IsContainerImage() {
		image = config.HostImage
	}
	override := config.Override{
		Image:      string(image),
		Hypervisor: string(sandbox.Hypervisor),
		Isolation:  string(sandbox.Isolation),
	}
	return Target{Override: override, Channel: sandbox.Channel, Lock: sandbox.Lock}
}

// throwawayConfig declares the guest that [Boot] starts. Its allowlist is empty, so the guest reaches nothing.
// Its agent is never started, and is declared only so that the guest has what a jail needs.
const throwawayConfig = `sandbox "doctor" {
  memory = "1GiB"
  network { allow = [] }
  agent "doctor" {
    kind    = "command"
    command = ["true"]
    tools   = ["gnused"]
  }
}
`

// ReportHint is the hint of a check that failed for no known reason.
const ReportHint = "`vivarium doctor --boot --report` prints what a bug report needs"

// Boot boots a throwaway guest, which exists only for this call, in an empty directory. It checks that the guest works
// and is confined, by running [guestChecks]. It calls report with the result of each check as soon as the check ends.
func Boot(ctx context.Context, target Target, opts runner.Options, report func(Finding)) {
	dir, remove, err := makeWorkDir()
	if err != nil {
		report(bootFinding("boot", "", err))
		return
	}
	defer remove()

	reportResult := func(check, detail string, err error) {
		if ctx.Err() == nil { // an interruption says nothing about the host
			report(bootFinding(check, detail, err))
		}
	}
	g, detail, err := startGuest(ctx, dir, target, opts)
	reportResult("boot", detail, err)
	if err != nil {
		return
	}

	for _, check := range guestChecks {
		detail, err := g.runCheck(ctx, check.run)
		reportResult(check.name, detail, err)
		if ctx.Err() != nil {
			break
		}
	}

	err = g.stop()
	reportResult("teardown", "no process of the guest is left", err)
}

// CheckTarget checks that the host has what it needs to boot a kind of guest. It boots nothing.
func CheckTarget(ctx context.Context, target Target) Finding {
	const check = "backend"
	dir, remove, err := makeWorkDir()
	if err != nil {
		return Judge(check, Failure, "", err)
	}
	defer remove()

	sandbox, blueprint, err := prepare(ctx, dir, target)
	if err != nil {
		return Judge(check, Failure, "", err)
	}
	// The nixos image needs a working Nix, so check Nix's version, store and daemon. No other check would report a broken
	// Nix as a failure: prepare only looks for the nix command, and CheckHost treats Nix as optional.
	if blueprint.Image() == config.NixOSImage {
		if err := nix.Check(ctx); err != nil {
			return Judge(check, Failure, "", fmt.Errorf("the nixos image needs Nix, but %w", err))
		}
	}

	detail := fmt.Sprintf("this host has what the %s image needs on %s", blueprint.Image(), sandbox.Backend())
	return Finding{Check: check, Level: OK, Detail: detail}
}

// bootFinding turns the result of one of Boot's checks into a finding. If the failure has no hint, it gets
// [ReportHint], unless the error's own text says how to fix it.
func bootFinding(check, detail string, err error) Finding {
	finding := Judge(check, Failure, detail, err)
	if err == nil {
		return finding
	}

	// The runner's hint for a failed boot says to run doctor, which the user is already doing.
	finding.Hint = strings.Replace(finding.Hint, backend.FailedBootHint, ReportHint, 1)
	_, hasRemedy := errors.AsType[configError](err)
	if finding.Hint == "" && !hasRemedy {
		finding.Hint = ReportHint
	}
	return finding
}

// A guest is the throwaway machine that the checks run on.
type guest struct {
	machine      *runner.Machine
	sandbox      *config.Sandbox
	capabilities caps.Capabilities
	// heldDir receives the guest's writes to protected paths.
	heldDir string
}

// startGuest boots a guest whose files are in dir, and returns a description of that guest.
func startGuest(ctx context.Context, dir string, target Target, opts runner.Options) (*guest, string, error) {
	// The user is deliberately not asked to approve this sandbox's grants. The caller has had the target approved already.
	// The only other grants are for tools in the user's home directory, and nothing but doctor's own checks runs those.
	sandbox, blueprint, err := prepare(ctx, dir, target)
	if err != nil {
		return nil, "", err
	}
	qemu.ForgetFailedTrials() // Try KVM again, even if it has failed before.
	if err := blueprint.Realize(ctx, opts); err != nil {
		return nil, "", withoutSource(err)
	}

	opts.Held = filepath.Join(dir, "held")
	start := time.Now()
	machine, err := blueprint.Launch(ctx, opts)
	if err != nil {
		return nil, "", err
	}

	runsOn := sandbox.Backend()
	accel := machine.Status().Accel
	if accel != "" {
		runsOn += " with " + accel
	}
	seconds := time.Since(start).Seconds()
	detail := fmt.Sprintf("the %s image started on %s in %.1f s", blueprint.Image(), runsOn, seconds)
	g := &guest{machine: machine, sandbox: sandbox, capabilities: caps.Of(sandbox.Backend()), heldDir: opts.Held}
	return g, detail, nil
}

// prepare declares a throwaway sandbox whose project is in dir, and checks it against the host.
func prepare(ctx context.Context, dir string, target Target) (*config.Sandbox, *runner.Blueprint, error) {
	sandbox, err := throwawaySandbox(filepath.Join(dir, "project"), target)
	if err != nil {
		return nil, nil, withoutSource(err)
	}
	blueprint, err := runner.Prepare(ctx, sandbox)
	return sandbox, blueprint, withoutSource(err)
}

// throwawaySandbox creates projectDir, and returns the sandbox of throwawayConfig with the target's settings.
func throwawaySandbox(projectDir string, target Target) (*config.Sandbox, error) {
	if err := os.Mkdir(projectDir, 0o755); err != nil {
		return nil, err
	}
	path, err := config.Canonical(filepath.Join(projectDir, config.FileName))
	if err != nil {
		return nil, err
	}
	opts := config.Options{Override: func(string) config.Override { return target.Override }}
	file, err := config.Parse(path, []byte(throwawayConfig), opts)
	if err != nil {
		return nil, err
	}

	sandbox := file.Sandboxes[0] // throwawayConfig declares exactly one sandbox.
	sandbox.Lock = target.Lock
	_, cpus := hostinfo.Resources()
	if len(cpus) == 1 {
		sandbox.CPUs = 1
	}
	if target.Channel != "" {
		sandbox.Channel = target.Channel
	}
	return sandbox, nil
}

// A configError says that the throwaway guest's settings are invalid. Its text includes the remedy.
type configError string

func (e configError) Error() string { return string(e) }

// withoutSource drops the quoted source lines from an error in throwawayConfig, because the user has never seen that
// source.
func withoutSource(err error) error {
	mistakes, ok := errors.AsType[*config.Error](err)
	if !ok {
		return err
	}
	var lines []string
	for _, mistake := range mistakes.Diagnostics {
		lines = append(lines, mistake.Summary, mistake.Detail)
	}
	return configError(strings.Join(lines, "\n"))
}

// runCheck runs one check, and gives up after the time that a guest may take to boot.
func (g *guest) runCheck(ctx context.Context, check guestCheck) (string, error) {
	timeout, err := backend.GuestTimeout()
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the guest had not finished after %s", timeout))
	defer cancel()
	return check(g, ctx)
}

// stop tears the guest down, and checks that its process group is gone.
func (g *guest) stop() error {
	group := g.machine.Status().Group
	if err := g.machine.Stop(); err != nil {
		return err
	}
	// Signal 0 only tests whether the group has a process. ESRCH means that it has none.
	if err := unix.Kill(-group, 0); !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("process group %d is still running", group)
	}
	return nil
}
