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
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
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
		"The guest chose those names, so read them before you paste them into vivarium.hcl.\n" +
		"With ask = true, a connection to an unlisted name waits for your decision.",
	examples: []string{
		"vivarium net",
		"vivarium net --watch",
		"vivarium net --json | jq '.destinations[] | select(.allowed | not)'",
	},
	subcommands: []command{netAllowCommand, netDenyCommand},
	define: func(c *cli, flags *pflag.FlagSet) action {
		pending := flags.Bool("pending", false, "list the connections that wait for your decision")
		watch := flags.Bool("watch", false, "ask you about each such connection as it comes")
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return func(ctx context.Context, _ []string) error {
			p, dir, err := c.stateDir(ctx)
			switch {
			case err != nil:
				return err
			case *watch:
				return watchPending(ctx, p, dir)
			case *pending:
				return c.listPending(dir)
			}
			return c.net(ctx, dir)
		}
	},
}

func (c *cli) net(ctx context.Context, dir state.Dir) error {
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
	case len(destinations) > 0: // Even an unfiltered sandbox can have some, from the traffic of its setup.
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
		rows = append(rows, []string{verdict, termtext.Line(d.Subject()), fmt.Sprint(d.Count), termtext.Line(d.Reason)})
	}
	return formatTable(rows)
}

// suggestRules returns the settings that would allow the refused destinations, or "" if no setting needs to change.
// Each setting is given whole, so that it can replace the old line.
func suggestRules(network config.Network, destinations []runner.Destination) string {
	var lines string
	if network.Mode == config.Allowlist {
		existing := slices.Concat(network.Allow, network.AllowPrivate) // A rule in either list may cover a destination.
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

// missingRules returns the rules that must be added to a list in the network block to allow the destinations. setting
// is the list's name, such as "allow". A rule is left out if a rule in existing already covers it.
func missingRules(setting string, existing []string, destinations []runner.Destination) []string {
	rules := netrule.ParseAll(existing)
	var missing []string
	for _, d := range destinations {
		// A refused destination says which list (d.Setting) needs which rule (d.Rule) to allow it.
		if d.Setting != setting {
			continue
		}
		wanted, err := netrule.Parse(d.Rule)
		if err != nil {
			continue
		}
		covered := slices.ContainsFunc(rules, func(rule netrule.Rule) bool {
			// A DNS lookup does not reveal the port, so any rule for the name covers the lookup.
			return rule.Covers(wanted) || (d.Protocol == "dns" && rule.HasName(wanted.Name))
		})
		entry := d.Rule
		if preset := presetFor(d, wanted); preset != "" && setting == netrule.AllowSetting {
			entry = preset
		}
		isListed := slices.Contains(existing, entry) || slices.Contains(missing, entry)
		if !covered && !isListed {
			missing = append(missing, entry)
		}
	}
	return missing
}

// presetFor returns the preset, such as @npm, to suggest in place of a bare host name, or "". The bare name of a
// package registry would permit publishing too, while its preset permits only downloads.
func presetFor(d runner.Destination, wanted netrule.Rule) string {
	if d.Rule != wanted.Name { // The rule has a port or a method.
		return ""
	}
	return netrule.PresetFor(wanted.Name)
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
