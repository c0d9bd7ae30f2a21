package cli

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/doctor"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var doctorCommand = command{
	name:    "doctor",
	summary: "Check this host, and say how to fix what is wrong",
	details: "In a project, doctor also checks the directories, tools, ports, secrets and keys that vivarium.hcl " +
		"names. It exits with 1 if a sandbox could not boot.\n" +
		"With --boot, doctor instead boots a throwaway guest of the image that `vivarium apply` would pick. It " +
		"checks that the guest can run a command, share files and run a jail, that its .envrc is held for review, " +
		"that it cannot reach the host, and that it leaves no process behind. --boot needs no vivarium.hcl, and " +
		"exits with 1 if a check fails.",
	examples: []string{
		"vivarium doctor",
		"vivarium doctor --boot",
		"vivarium doctor --boot --report",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		boot := flags.Bool("boot", false, "boot a throwaway guest, and check that it works and is confined")
		report := flags.Bool("report", false,
			"print what a bug report needs, without secrets, user names or project paths")
		c.bootFlags(flags)
		c.jsonFlag(flags)
		return func(ctx context.Context, _ []string) error { return c.doctor(ctx, *boot, *report) }
	},
}

func (c *cli) doctor(ctx context.Context, boot, report bool) error {
	out := &doctorOutput{json: c.json}
	if report {
		out.redactor = c.newRedactor()
	}

	planned := c.planProject(ctx) // nil outside a project
	switch {
	case report: // A report describes the host, even with --boot.
		reportHost(ctx, out, planned)
	case boot: // The boot below replaces the usual checks.
	default:
		c.checkHostAndProject(ctx, out, planned)
	}
	if boot {
		c.checkBoot(ctx, out, planned)
	}

	if c.json {
		if err := printJSON(out.result); err != nil {
			return err
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if countFailures(out.result.Findings) > 0 {
		return exitError
	}
	return nil
}

func (c *cli) newRedactor() *doctor.Redactor {
	projectDir := "" // There may be no project.
	if path, err := c.configPath(); err == nil {
		projectDir = filepath.Dir(path)
	}
	return new(doctor.NewRedactor(projectDir))
}

// A plannedProject is a project with a plan for each of its sandboxes. All of doctor's checks share it.
type plannedProject struct {
	project *project.Project
	// loadErr says why vivarium.hcl could not be loaded. If it is set, there are no plans.
	loadErr error
	plans   []planAttempt
}

// A planAttempt has either the change that was planned for a sandbox, or the reason why planning failed.
type planAttempt struct {
	sandbox *config.Sandbox
	change  *project.Change
	err     error
}

// planProject returns nil if there is no vivarium.hcl, or if this platform cannot run guests.
func (c *cli) planProject(ctx context.Context) *plannedProject {
	if _, err := c.configPath(); err != nil || !hostinfo.RunsGuests {
		return nil
	}
	p, sandboxes, err := c.sandboxes(ctx)
	if err != nil {
		return &plannedProject{loadErr: err}
	}

	planned := &plannedProject{project: p}
	for _, sandbox := range sandboxes {
		change, err := p.Plan(ctx, sandbox, plan.Options{})
		planned.plans = append(planned.plans, planAttempt{sandbox: sandbox, change: change, err: err})
	}
	return planned
}

// mayNeedQEMU reports whether to check QEMU. It returns false only if the project has loaded, and none of its sandboxes
// uses QEMU.
func mayNeedQEMU(planned *plannedProject) bool {
	if planned == nil || planned.loadErr != nil {
		return true
	}
	return slices.ContainsFunc(planned.plans, func(attempt planAttempt) bool {
		return attempt.sandbox.Backend() == string(config.QEMU)
	})
}

func (c *cli) checkHostAndProject(ctx context.Context, out *doctorOutput, planned *plannedProject) {
	var findings []doctor.Finding
	switch {
	case planned != nil:
		findings = planned.check(ctx)
	case c.override != (config.Override{}) && hostinfo.RunsGuests:
		// There is no project, but flags such as --hypervisor name a kind of guest to check.
		findings = append(findings, doctor.CheckTarget(ctx, doctor.Target{Override: c.override}))
	}

	hostFindings := doctor.CheckHost(ctx, mayNeedQEMU(planned), out.progress)
	for _, finding := range slices.Concat(hostFindings, findings) {
		out.addFinding(finding)
	}
}

func (p *plannedProject) check(ctx context.Context) []doctor.Finding {
	if p.loadErr != nil {
		return []doctor.Finding{failedCheck("file", p.loadErr)}
	}
	var findings []doctor.Finding
	for _, attempt := range p.plans {
		findings = append(findings, checkSandbox(ctx, attempt)...)
		findings = append(findings, doctor.CheckSecrets(attempt.sandbox)...)
	}
	return findings
}

func checkSandbox(ctx context.Context, attempt planAttempt) []doctor.Finding {
	const passed = "its backend, directories, tools and ports are available"
	name := attempt.sandbox.Name
	if attempt.err != nil {
		return []doctor.Finding{failedCheck("sandbox "+name, attempt.err)}
	}

	findings := []doctor.Finding{doctor.Judge("sandbox "+name, doctor.Failure, passed, attempt.change.CheckHost(ctx))}
	for _, missing := range attempt.change.MissingCommands() {
		findings = append(findings, doctor.Finding{
			Check:  "agents of " + name,
			Level:  doctor.Warning,
			Detail: "they would go without " + missing + ", because the host image has only the host's own commands",
			Hint:   hostimage.InstallHint(missing),
		})
	}
	return findings
}

// reportHost describes the host for a bug report. It gives only the number of the project's failed checks, because
// their messages quote the user's files.
func reportHost(ctx context.Context, out *doctorOutput, planned *plannedProject) {
	var projectFailures int
	var sandboxFacts []doctor.Fact
	if planned != nil {
		projectFailures = countFailures(planned.check(ctx))
		sandboxFacts = planned.facts()
	}

	out.addFact(doctor.Fact{Name: "vivarium", Value: formatVersion(currentVersion())})
	for _, fact := range slices.Concat(doctor.HostFacts(ctx), sandboxFacts) {
		out.addFact(fact)
	}
	for _, finding := range doctor.CheckHost(ctx, mayNeedQEMU(planned), out.progress) {
		out.addFinding(finding)
	}
	if projectFailures > 0 {
		out.addFinding(doctor.Finding{
			Check:  "project",
			Level:  doctor.Failure,
			Detail: fmt.Sprintf("%d of its checks failed", projectFailures),
			Hint:   "`vivarium doctor` shows them; a report leaves them out, since they quote your files",
		})
	}
}

// facts describes each sandbox for a bug report. It skips a sandbox whose planning failed, since [plannedProject.check]
// reports that failure.
func (p *plannedProject) facts() []doctor.Fact {
	var facts []doctor.Fact
	for i, attempt := range p.plans {
		if attempt.err != nil {
			continue
		}
		change := attempt.change
		facts = append(facts, doctor.SandboxFact(i+1, attempt.sandbox, change.Next.Image, string(change.Status.State)))
	}
	return facts
}

func (c *cli) checkBoot(ctx context.Context, out *doctorOutput, planned *plannedProject) {
	inputs, inputsErr := c.flakeInputs()
	adoptErr := procgroup.AdoptOrphans()
	if err := errors.Join(inputsErr, adoptErr); err != nil {
		out.addFinding(failedCheck("boot", err))
		return
	}

	targets, err := c.bootTargets(planned, out.isReport())
	if err != nil {
		if out.isReport() { // the error may quote the user's file
			err = hint.Wrap(errors.New("the project has an error, or needs approval"), "`vivarium doctor --boot` shows it")
		}
		out.addFinding(failedCheck("file", err))
		return
	}

	opts := runner.Options{Inputs: inputs, Cold: c.cold, Progress: out.progress}
	for _, target := range targets {
		doctor.Boot(ctx, target, opts, out.addFinding)
	}
}

// bootTargets returns the kinds of guest that --boot tests: one for each combination of image, backend and control
// channel that the project uses. Outside a project, the flags choose the target.
//
// With forReport, bootTargets fails instead of asking for approval, because the question would show text from the
// user's file.
func (c *cli) bootTargets(planned *plannedProject, forReport bool) ([]doctor.Target, error) {
	if planned == nil {
		return []doctor.Target{{Override: c.override}}, nil
	}
	if planned.loadErr != nil {
		return nil, planned.loadErr
	}
	p := *planned.project // a copy, so that Approve can be replaced
	if forReport {
		p.Approve = func(string, []trust.Grant) error { return errNotApproved }
	}

	var targets []doctor.Target
	for _, attempt := range planned.plans {
		if attempt.err != nil {
			return nil, attempt.err
		}
		image := attempt.change.Next.Image
		if err := p.ConsentToBootLike(attempt.sandbox, image); err != nil {
			return nil, err
		}
		target := doctor.TargetOf(attempt.sandbox, image)
		if !slices.Contains(targets, target) {
			targets = append(targets, target)
		}
	}
	return targets, nil
}

func failedCheck(name string, err error) doctor.Finding {
	return doctor.Judge(name, doctor.Failure, "", err)
}

func countFailures(findings []doctor.Finding) int {
	count := 0
	for _, finding := range findings {
		if finding.Level == doctor.Failure {
			count++
		}
	}
	return count
}
