package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

// This file has the commands that allow or deny a server that is not on a guest's allowlist.

var netAllowCommand = command{
	name:    "net allow",
	args:    "HOST...",
	summary: "Let the guest reach a server, until the sandbox stops",
	details: "HOST is any entry that the allow list takes: a name, a name and a port, a preset, or a rule with a " +
		"method. Connections that wait for it go on at once.",
	examples: []string{
		"vivarium net allow example.com",
		"vivarium net allow --save @npm",
		"vivarium net allow 'POST https://api.example.com/v1/search'",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		save := flags.Bool("save", false, "also add it to vivarium.hcl")
		local := flags.Bool("local", false, "also add it to vivarium.local.hcl")
		c.selectFlags(flags)
		return func(ctx context.Context, args []string) error {
			entries, err := parseEach("net allow", args, netrule.ParsePublic)
			if err != nil {
				return err
			}
			p, dir, err := c.stateDir(ctx)
			if err != nil {
				return err
			}
			opts := allowOptions{save: *save || *local, local: *local}
			for _, entry := range entries {
				if err := allowEntry(p, dir, entry, opts); err != nil {
					return err
				}
			}
			return nil
		}
	},
}

var netDenyCommand = command{
	name:     "net deny",
	args:     "HOST...",
	summary:  "Refuse a server and stop asking about it, until the sandbox stops",
	details:  "Without a port, the refusal covers every port. It holds even if the allow list has the name.",
	examples: []string{"vivarium net deny tracker.example.com", "vivarium net deny '*.example.com'"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.selectFlags(flags)
		return func(ctx context.Context, args []string) error {
			if _, err := parseEach("net deny", args, netrule.ParseName); err != nil {
				return err
			}
			_, dir, err := c.stateDir(ctx)
			if err != nil {
				return err
			}
			for _, name := range args {
				if err := denyName(dir, name); err != nil {
					return err
				}
			}
			return nil
		}
	},
}

// parseEach parses every argument of a command that needs at least one HOST.
func parseEach[T any](commandName string, args []string, parse func(string) (T, error)) ([]T, error) {
	if len(args) == 0 {
		return nil, hint.Wrap(fmt.Errorf("%s needs a host", commandName), "`vivarium net` lists what was refused")
	}
	var parsed []T
	for _, arg := range args {
		value, err := parse(arg)
		if err != nil {
			return nil, hint.Wrap(fmt.Errorf("%q is not a valid destination", arg), err.Error())
		}
		parsed = append(parsed, value)
	}
	return parsed, nil
}

type allowOptions struct {
	// save also writes the entry to vivarium.hcl.
	save bool
	// local makes save write to vivarium.local.hcl instead.
	local bool
}

// allowEntry adds an entry to the allowlist of a sandbox's running guests, until they stop. With opts.save, it also
// writes the entry to the project's configuration.
func allowEntry(p *project.Project, dir state.Dir, entry string, opts allowOptions) error {
	if opts.save {
		path, err := p.SaveAllowed(entry, opts.local)
		if err != nil {
			return err
		}
		if path != "" { // The path is empty if no file had to change.
			progressf("Added %s to %s. Run `vivarium apply` to keep it after a restart.",
				termtext.Line(entry), displayPath(path))
		}
	}

	approvals := project.Approvals(dir)
	err := approvals.Allow(entry)
	switch {
	case errors.Is(err, approval.ErrNoMachine) && opts.save: // No guest is running, but saving the entry was useful.
		return nil
	case errors.Is(err, approval.ErrNoMachine):
		return hint.Wrap(notRunningWithAllowlist(dir), "to add it to vivarium.hcl, pass --save")
	case err != nil:
		return err
	}
	progressf("Allowed %s until the sandbox stops.", termtext.Line(entry))

	// A bare name opens only the web ports, so point out any request for another port. This is only advice, so an error
	// is ignored.
	requests, _ := approvals.Pending()
	for _, request := range requests {
		if request.Host == entry {
			progressf("The guest still waits for port %d: vivarium net allow %s", request.Port, request.Rule)
		}
	}
	return nil
}

func denyName(dir state.Dir, name string) error {
	err := project.Approvals(dir).Deny(name)
	if errors.Is(err, approval.ErrNoMachine) {
		return hint.Wrap(notRunningWithAllowlist(dir), "a denial lasts only while the sandbox runs")
	}
	if err != nil {
		return err
	}
	progressf("Denied %s until the sandbox stops.", termtext.Line(name))
	return nil
}

func notRunningWithAllowlist(dir state.Dir) error {
	return fmt.Errorf("sandbox %q is not running with an allowlist", dir.Name)
}

func (c *cli) listPending(dir state.Dir) error {
	requests, err := project.Approvals(dir).Pending()
	switch {
	case err != nil:
		return err
	case c.json:
		return printJSON(view.NewPending(requests))
	case len(requests) == 0:
		progress("No connection waits for your decision.")
		return nil
	}
	_, err = fmt.Print(formatPending(requests, time.Now()))
	return err
}

func formatPending(requests []approval.Request, now time.Time) string {
	rows := [][]string{{"HOST", "TIME LEFT", "TASKS", "NOTE"}}
	for _, request := range requests {
		rows = append(rows, []string{
			request.Rule,
			max(0, request.Until.Sub(now)).Round(time.Second).String(),
			cmp.Or(strings.Join(request.Tasks, ","), "-"),
			cmp.Or(view.NoteOn(request), "-"),
		})
	}
	return formatTable(rows) + "\nTo decide, run `vivarium net allow HOST` or `vivarium net deny HOST`.\n"
}

// watchPending asks the user about each request as it comes, until ctx is cancelled or the user's input ends.
func watchPending(ctx context.Context, p *project.Project, dir state.Dir) error {
	// Polling is needed because a sandbox's machines start and stop, so there is no single connection to wait on.
	const pollInterval = 250 * time.Millisecond
	if !canAsk() {
		return hint.Wrap(errors.New("--watch needs a terminal"), "in a script, use `vivarium net --pending --json`")
	}
	progressf("Waiting for sandbox %q to ask for a host. Ctrl-C ends this.", dir.Name)

	var answered []approval.Request // A skipped request stays pending, and must not be asked about again.
	for ctx.Err() == nil {
		requests, _ := project.Approvals(dir).Pending() // A machine that is stopping gives no answer.
		// Forget the answered requests that are no longer pending, and find the first unanswered request.
		answered = slices.DeleteFunc(answered, func(old approval.Request) bool { return !containsRequest(requests, old) })
		i := slices.IndexFunc(requests, func(r approval.Request) bool { return !containsRequest(answered, r) })
		if i < 0 {
			time.Sleep(pollInterval)
			continue
		}

		answer, ok := askLine(ctx, questionAbout(requests[i]))
		if !ok {
			return nil
		}
		answered = append(answered, requests[i])
		if err := actOnAnswer(p, dir, requests[i], answer); err != nil {
			printError(err)
		}
	}
	return nil
}

func containsRequest(requests []approval.Request, wanted approval.Request) bool {
	return slices.ContainsFunc(requests, func(r approval.Request) bool {
		return r.Rule == wanted.Rule && r.Since.Equal(wanted.Since)
	})
}

func questionAbout(request approval.Request) string {
	who := "The guest"
	if len(request.Tasks) > 0 {
		who = "Task " + strings.Join(request.Tasks, ", ")
	}
	question := fmt.Sprintf("\n%s wants to reach %s", who, request.Rule)
	if note := view.NoteOn(request); note != "" {
		question += " (" + note + ")"
	}
	choices := "[y]es, [s]ave in vivarium.hcl too, "
	if preset := netrule.PresetFor(request.Host); preset != "" {
		choices += "[p] allow and save " + preset + " instead, "
	}
	return question + ".\nAllow it? " + choices + "[n]o, or Enter to skip: "
}

func actOnAnswer(p *project.Project, dir state.Dir, request approval.Request, answer string) error {
	if preset := netrule.PresetFor(request.Host); preset != "" && answer == "p" {
		return allowEntry(p, dir, preset, allowOptions{save: true})
	}
	switch answer {
	case "y", "yes":
		return allowEntry(p, dir, request.Rule, allowOptions{})
	case "s", "save":
		return allowEntry(p, dir, request.Rule, allowOptions{save: true})
	case "n", "no":
		return denyName(dir, request.Rule)
	}
	progressf("Skipped. To allow it later: vivarium net allow %s", request.Rule)
	return nil
}
