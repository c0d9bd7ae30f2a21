package cli

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var netCommand = command{
	name:    "net",
	summary: "Show the guest's allowed and refused network destinations",
	details: "The output ends with the settings that would allow what was refused. " +
		"The guest chose those names, so read them before you paste them into vivarium.hcl.",
	examples: []string{
		"vivarium net",
		"vivarium net --json | jq '.destinations[] | select(.allowed | not)'",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return func(ctx context.Context, _ []string) error { return c.net(ctx) }
	},
}

func (c *cli) net(ctx context.Context) error {
	_, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	applied, err := dir.Applied()
	if err != nil {
		return err
	}
	if applied == nil {
		return hint.Wrap(fmt.Errorf("sandbox %q has not run", dir.Name),
			"start it with `vivarium apply`; if its setup failed, `vivarium audit` shows what the setup was refused")
	}
	destinations, err := keeperclient.For(dir).LastDestinations(ctx)
	if err != nil {
		return err
	}

	network := applied.Sandbox.Network
	switch {
	case c.json:
		return printJSON(view.NewNet(network.Mode, destinations))
	case len(destinations) > 0: // possible in any mode, because the setup's traffic is listed too
		return printDestinations(network, destinations)
	case network.Filtered():
		progress("The guest has not tried to reach anything.")
	default:
		progressf("In mode %q, no traffic passes through vivarium.", network.Mode)
	}
	return nil
}

func printDestinations(network config.Network, destinations []runner.Destination) error {
	text := formatDestinations(destinations)
	if advice := suggestRules(network, destinations); advice != "" {
		text += "\n" + advice
	}
	_, err := fmt.Print(text)
	return err
}

func formatDestinations(destinations []runner.Destination) string {
	rows := [][]string{{"VERDICT", "DESTINATION", "TIMES", "WHY"}}
	for _, d := range destinations {
		verdict := "refused"
		if d.Allowed {
			verdict = "allowed"
		}
		target := fmt.Sprintf("%s %s", d.Protocol, termtext.Line(d.To))
		rows = append(rows, []string{verdict, target, fmt.Sprint(d.Count), termtext.Line(d.Reason)})
	}
	return formatTable(rows)
}

// suggestRules returns the settings that would allow the refused destinations, or "" if no setting needs to change.
// Each setting is given whole, so that it can replace the old line.
func suggestRules(network config.Network, destinations []runner.Destination) string {
	var lines string
	if network.Mode == config.Allowlist {
		existing := slices.Concat(network.Allow, network.AllowPrivate)
		missing := missingRules(netrule.AllowSetting, existing, destinations)
		lines += formatExtendedList(netrule.AllowSetting, network.Allow, missing)
	}
	missing := missingRules(netrule.PrivateSetting, network.AllowPrivate, destinations)
	lines += formatExtendedList(netrule.PrivateSetting, network.AllowPrivate, missing)

	if lines == "" {
		return ""
	}
	return "To allow it, put this in the sandbox's network block:\n" + lines
}

// missingRules returns the rules that must be added to the named setting to allow the destinations. It leaves a rule
// out if a rule in existing already covers it.
func missingRules(setting string, existing []string, destinations []runner.Destination) []string {
	rules := netrule.ParseAll(existing)
	var missing []string
	for _, d := range destinations {
		wanted, err := netrule.Parse(d.Rule)
		if err != nil || d.Setting != setting || slices.Contains(missing, d.Rule) {
			continue
		}
		// A DNS lookup does not reveal the port, so any rule for the name covers the lookup.
		covered := slices.ContainsFunc(rules, func(rule netrule.Rule) bool {
			return rule.Covers(wanted) || (d.Protocol == "dns" && rule.HasName(wanted.Name))
		})
		if !covered && !slices.Contains(existing, d.Rule) {
			missing = append(missing, d.Rule)
		}
	}
	return missing
}

// formatExtendedList returns a line of HCL that sets a list to its current and added values.
// It returns "" if nothing is added.
func formatExtendedList(setting string, current, added []string) string {
	if len(added) == 0 {
		return ""
	}
	quoted := mapSlice(slices.Concat(current, added), strconv.Quote)
	return fmt.Sprintf("  %s = [%s]\n", setting, strings.Join(quoted, ", "))
}
