package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

var auditCommand = command{
	name:    "audit",
	summary: "Show a sandbox's audit log",
	details: "The audit log records commands, network decisions, model calls, held files and copies. " +
		"The host writes it, and no guest can reach it. A command marked \"reported\" is known only " +
		"from an agent's own account.\n" +
		"Destroying the sandbox deletes the log.",
	examples: []string{
		"vivarium audit",
		"vivarium audit --kind network,held --since 1h",
		"vivarium audit --task k3xq --json",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		kindNames := flags.StringSlice("kind", nil,
			"show only these `KINDS` of event: sandbox, command, network, model, held, task, copy")
		taskID := flags.String("task", "", "show only the events known to belong to the task `ID`")
		since := sinceFlag(flags)
		follow := flags.Bool("follow", false, "keep printing new events")
		flags.BoolVar(&c.json, "json", false, "print each event as a line of JSON")
		c.selectFlags(flags)
		return func(ctx context.Context, _ []string) error {
			kinds, err := parseChoices("kind", *kindNames, audit.Kinds())
			if err != nil {
				return err
			}
			filter := eventFilter{kinds: kinds, taskPrefix: task.CleanID(*taskID), start: startTime(*since)}
			return c.printAuditLog(ctx, filter, *follow)
		}
	},
}

// An eventFilter selects events of the audit log. Its zero value selects every event.
type eventFilter struct {
	kinds      []audit.Kind
	taskPrefix string
	start      time.Time
}

func (f eventFilter) matches(event audit.Event) bool {
	if len(f.kinds) > 0 && !slices.Contains(f.kinds, event.Kind) {
		return false
	}
	return !event.Time.Before(f.start) && strings.HasPrefix(event.Task, f.taskPrefix)
}

func (c *cli) printAuditLog(ctx context.Context, filter eventFilter, follow bool) error {
	_, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}

	reader := audit.Reader{Path: dir.Path(state.AuditFile)} // Each Read goes on where the previous Read stopped.
	for {
		err := reader.Read(func(event audit.Event) error {
			if !filter.matches(event) {
				return nil
			}
			return c.printEvent(event)
		})
		if err != nil {
			return err
		}
		if !follow {
			return nil
		}
		if task.SleepOnePoll(ctx) != nil {
			return nil // an interrupt is the normal way to stop following
		}
	}
}

func (c *cli) printEvent(event audit.Event) error {
	if c.json {
		line, _ := json.Marshal(event) // the event was decoded from JSON, so it can be encoded
		return printEncodedJSON(append(line, '\n'))
	}
	_, err := fmt.Println(formatEvent(event))
	return err
}

func formatEvent(event audit.Event) string {
	line := fmt.Sprintf("%s  %-7s  %-9s  ", event.Time.Local().Format(time.DateTime), event.Kind, event.Action)
	if actor := strings.TrimSpace(event.Agent + " " + event.Task); actor != "" {
		line += "[" + actor + "] "
	}
	line += event.Subject
	if event.Detail != "" {
		line += " (" + event.Detail + ")"
	}
	return termtext.Line(strings.TrimSpace(line))
}
