package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var logsCommand = command{
	name:    "logs",
	args:    "[SERVICE]",
	summary: "Show a sandbox's log, or the output of one of its services",
	details: "A sandbox's log has its starts and stops, its refused connections, and the hypervisor's errors.",
	examples: []string{
		"vivarium logs",
		"vivarium logs --follow api",
		"vivarium logs --setup",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		follow := flags.Bool("follow", false, "keep printing until the sandbox stops")
		setup := flags.Bool("setup", false, "show the output of the sandbox's setup")
		c.selectFlags(flags)
		return func(ctx context.Context, args []string) error { return c.logs(ctx, args, *setup, *follow) }
	},
}

func (c *cli) logs(ctx context.Context, services []string, setup, follow bool) error {
	asksForSeveral := len(services) > 1 || (len(services) == 1 && setup)
	switch {
	case asksForSeveral:
		return errors.New("logs shows one log at a time")
	case setup:
		return c.printLog(ctx, state.OutputLog(runner.SetupLog), follow)
	case len(services) == 0:
		return c.printLog(ctx, state.KeeperLog, follow)
	}

	if err := c.checkService(ctx, services[0]); err != nil {
		return err
	}
	return c.printLog(ctx, state.OutputLog(services[0]), follow)
}

// checkService returns an error unless the sandbox had the named service when it was last applied.
func (c *cli) checkService(ctx context.Context, name string) error {
	_, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}

	var names []string
	applied, _ := dir.Applied()
	if applied != nil {
		names = serviceNames(applied.Sandbox.Services)
		if applied.Sandbox.Devcontainer != nil {
			names = append(names, config.DevcontainerService)
		}
	}
	if slices.Contains(names, name) {
		return nil
	}
	return hint.Wrap(fmt.Errorf("sandbox %q has not run a service %q", dir.Name, name),
		hint.Suggest(name, names)+" To pick a sandbox, use -s.")
}

func serviceNames(services []config.Service) []string {
	return mapSlice(services, func(service config.Service) string { return service.Name })
}

// printLog prints a log file from the sandbox's state directory.
func (c *cli) printLog(ctx context.Context, name string, follow bool) error {
	_, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	if !dir.Has(state.KeeperLog) { // Every sandbox that has run has this log, whichever log the user wants.
		return hint.Wrap(fmt.Errorf("sandbox %q has not run", dir.Name), "start it with `vivarium apply`")
	}

	out := termtext.NewPlainWriter(os.Stdout)
	readErr := dir.ReadLog(ctx, name, follow, out)
	return errors.Join(readErr, out.Close())
}
