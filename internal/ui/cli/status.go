package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

var statusCommand = command{
	name:    "status",
	summary: "Show each sandbox's state, ports, and memory and disk use",
	examples: []string{
		"vivarium status",
		"vivarium status --all",
		"vivarium status --json | jq '.sandboxes[0].ports'",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		all := flags.Bool("all", false, "show the sandboxes of every project")
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return func(ctx context.Context, _ []string) error { return c.status(ctx, *all) }
	},
}

func (c *cli) status(ctx context.Context, all bool) error {
	dirs, err := c.stateDirsOrAll(ctx, all)
	if err != nil {
		return err
	}
	result := view.Status{Sandboxes: []view.SandboxStatus{}}
	for _, dir := range dirs {
		client := keeperclient.For(dir)
		status := readSandboxStatus(dir, client.Status(ctx))
		if status.Running() && status.Responding {
			status.Listening = client.ListeningPorts(ctx)
		}
		result.Sandboxes = append(result.Sandboxes, status)
	}

	if c.json {
		return printJSON(result)
	}
	_, err = fmt.Print(formatStatus(result, all))
	return err
}

// readSandboxStatus adds the record of a sandbox's last apply to its keeper's status.
func readSandboxStatus(dir state.Dir, status keeperapi.Status) view.SandboxStatus {
	applied, _ := dir.Applied() // a sandbox with an unreadable record still has a status
	return view.NewSandboxStatus(dir, applied, status)
}

// formatStatus returns a table of the sandboxes, followed by notes on each. withFile adds a column for the path of
// each sandbox's vivarium.hcl.
func formatStatus(result view.Status, withFile bool) string {
	header := []string{"SANDBOX", "STATE", "IMAGE", "UP", "MEMORY", "DISK", "PORTS"}
	if withFile {
		header = append(header, "FILE")
	}

	rows := [][]string{header}
	var notes strings.Builder
	for _, s := range result.Sandboxes {
		row := statusRow(s)
		if withFile {
			row = append(row, termtext.Line(s.Config))
		}
		rows = append(rows, row)
		notes.WriteString(statusNotes(s))
	}
	return formatTable(rows) + notes.String()
}

func statusRow(s view.SandboxStatus) []string {
	if !s.Running() {
		return []string{s.Name, string(s.State), cmp.Or(string(s.Image), "-"), "-", "-", "-", "-"}
	}

	condition := string(s.State)
	if !s.Responding {
		condition += ", not answering"
	}
	runsOn := s.Backend
	if s.Backend == string(config.QEMU) {
		runsOn = s.Accel // QEMU's accelerator, such as KVM
	}
	return []string{
		s.Name,
		condition,
		fmt.Sprintf("%s on %s", s.Image, runsOn),
		time.Since(s.Since).Round(time.Second).String(),
		formatUsedOf(s.MemoryUsed, s.Memory),
		formatUsedOf(s.DiskUsed, s.Disk),
		cmp.Or(strings.Join(mapSlice(s.Ports, formatForward), ", "), "-"),
	}
}

// statusNotes returns lines about a sandbox's services, its listening ports, its activity, and the reason why it ended.
func statusNotes(s view.SandboxStatus) string {
	var out strings.Builder
	if s.Running() {
		for _, service := range s.Services {
			fmt.Fprintf(&out, "%s: service %s is %s, after %d restarts\n",
				s.Name, service.Name, service.State, service.Restarts)
		}
	}
	if len(s.Listening) > 0 {
		ports := mapSlice(s.Listening, func(port uint16) string { return fmt.Sprint(port) })
		fmt.Fprintf(&out, "%s: the guest listens on %s; `vivarium forward PORT` opens a port here\n",
			s.Name, strings.Join(ports, ", "))
	}
	if activity := s.Activity(); activity != "" {
		fmt.Fprintf(&out, "%s: %s\n", s.Name, activity)
	}
	if s.Reason != "" {
		fmt.Fprintf(&out, "\n%s: %s\n", s.Name, indent(termtext.Block(s.Reason)))
	}
	return out.String()
}

func formatUsedOf(usedBytes uint64, total config.Size) string {
	return fmt.Sprintf("%dMiB of %s", usedBytes/uint64(config.MiB), total)
}
