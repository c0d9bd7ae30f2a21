package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/doctor"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

var doctorCommand = command{
	name: "doctor", summary: "Check this host, and say how to mend what is wrong",
	details:  "In a project it also checks the file's folders, tools, ports, secrets and keys. It exits with 1 if a sandbox could not boot.",
	examples: []string{"vivarium doctor"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.configFlags(flags)
		c.jsonFlag(flags)
		return func(ctx context.Context, _ []string) (err error) {
			var findings []doctor.Finding
			forQEMU := true
			if _, absent := c.configPath(); absent == nil && host.RunsGuests {
				findings, forQEMU = c.checkProject(ctx) // first, as it takes the project off PATH
			}
			findings = append(doctor.CheckHost(ctx, forQEMU, progress), findings...)
			if c.json {
				err = printJSON(doctorResult{findings})
			} else {
				printFindings(findings)
			}
			if err == nil && slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Failure }) {
				return exitError
			}
			return err
		}
	},
}

type doctorResult struct {
	Findings []doctor.Finding `json:"findings"`
}

func (doctorResult) result() {}

func (c *cli) checkProject(ctx context.Context) (findings []doctor.Finding, usesQEMU bool) {
	p, sandboxes, err := c.sandboxes(ctx)
	if err != nil {
		return []doctor.Finding{doctor.Judge("file", doctor.Failure, "", err)}, true
	}
	for _, sandbox := range sandboxes {
		usesQEMU = usesQEMU || sandbox.Backend() == string(config.QEMU)
		missing, err := p.Check(ctx, sandbox)
		findings = append(findings, doctor.Judge("sandbox "+sandbox.Name, doctor.Failure, "its backend, folders, tools and ports are there", err))
		if len(missing) > 0 {
			findings = append(findings, doctor.Finding{Check: "agents of " + sandbox.Name, Level: doctor.Warning,
				Detail: "they would go without " + strings.Join(missing, ", "), Hint: "install those on the host, whose programs the host image uses"})
		}
		findings = append(findings, doctor.CheckSecrets(sandbox)...)
	}
	return findings, usesQEMU
}

func printFindings(findings []doctor.Finding) {
	for _, f := range findings {
		fmt.Printf("%-8s %-13s %s\n", f.Level, f.Check, indent(text.Block(f.Detail)))
		if f.Hint != "" {
			fmt.Printf("%22s hint: %s\n", "", text.Line(f.Hint))
		}
	}
}
