package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// Linked has the functions for fleets and metrics. They need large libraries, which would slow down every start of
// vivarium, so they are linked only into a second binary, vivarium-fleet.
type Linked struct {
	// Connect connects to a fleet, as a client.
	Connect func(context.Context) (fleet.Dispatcher, error)
	// Work runs a fleet's tasks on this host.
	Work func(context.Context, *fleet.Host) error
	// ServeMetrics serves the metrics of the user's sandboxes.
	ServeMetrics func(ctx context.Context, address string, progress func(string)) error
}

// requireLinked makes sure that c.linked is set. If this binary is not vivarium-fleet, it replaces the process with
// vivarium-fleet, which runs the same command line from the start. Call requireLinked before reading any input, because
// the new process would not get the input that this process has already read.
func (c *cli) requireLinked() error {
	if c.linked != nil {
		return nil
	}
	binary, err := hostcmd.FindCompanion("vivarium-fleet")
	if err != nil {
		return err
	}
	err = syscall.Exec(binary, append([]string{binary}, os.Args[1:]...), os.Environ())
	return fmt.Errorf("running %s: %w", binary, err)
}

// connectToFleet connects to the Temporal server that keeps a fleet's queue. Temporal's own settings, such as
// TEMPORAL_ADDRESS, say which server that is. The caller must close the fleet.
func (c *cli) connectToFleet(ctx context.Context) (*fleet.Fleet, error) {
	if err := c.requireLinked(); err != nil {
		return nil, err
	}
	dispatcher, err := c.linked.Connect(ctx)
	if err != nil {
		return nil, err
	}

	f := &fleet.Fleet{Dispatcher: dispatcher, Progress: progress}
	// Each pair of a fleet and a checkout has its own record of the tasks whose results the user has not seen yet.
	f.UnreportedDir, err = hostfs.StateDir("untold", hostfs.Key(f.Name(), c.checkout().WorkTree))
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// checkout returns the git checkout of the project or, outside a project, of the working directory.
func (c *cli) checkout() fleet.Checkout {
	path, err := c.configPath()
	if err != nil {
		return fleet.CheckoutAt(".")
	}
	return fleet.CheckoutAt(filepath.Dir(path))
}

// fleetOnly starts the description of each flag that means nothing without --fleet.
// [checkNoFleetFlags] recognises such flags by this prefix.
const fleetOnly = "with --fleet, "

// placementFlags adds the flags that say where and how a new task runs on a fleet.
func (c *cli) placementFlags(flags *pflag.FlagSet) {
	o := &c.fleetOrder
	flags.StringVar(&o.Remote, "remote", "", fleetOnly+"the git `REMOTE` (a name or a URL) to fetch from and push to")
	flags.StringVar(&o.Commit, "commit", "", fleetOnly+"start from `COMMIT` instead of HEAD")
	flags.StringVar(&o.Arch, "arch", "", fleetOnly+"run only on this `ARCHITECTURE`: x86_64 or aarch64")
	flags.StringSliceVar(&c.fleetLabels, "label", nil, fleetOnly+"run only on a worker that has this `LABEL`")
	flags.IntVar(&o.Tries, "tries", 3,
		fleetOnly+"start the task at most `NUMBER` times if workers die or cannot boot it")
	flags.DurationVar(&o.Patience, "patience", 2*time.Minute,
		fleetOnly+"move the task to another worker if its worker is silent for `DURATION`")
}

// checkNoFleetFlags returns an error if a flag was given that needs --fleet.
func checkNoFleetFlags(flags *pflag.FlagSet) error {
	var err error
	flags.Visit(func(flag *pflag.Flag) {
		if strings.HasPrefix(flag.Usage, fleetOnly) {
			err = fmt.Errorf("--%s needs --fleet", flag.Name)
		}
	})
	return err
}

// newFleetOrder turns the flags into the description of a new task that is sent to a fleet.
func (c *cli) newFleetOrder(ctx context.Context) (fleet.Order, error) {
	checkout := c.checkout()
	o := c.fleetOrder
	o.Sandbox = c.sandbox
	o.Override = c.override
	o.File = c.configPathIn(checkout)

	var err error
	o.Remote, err = checkout.Remote(ctx, o.Remote)
	if err != nil {
		return fleet.Order{}, err
	}
	var warnings []string
	o.Commit, warnings, err = checkout.Commit(ctx, o.Commit)
	if err != nil {
		return fleet.Order{}, err
	}
	o.Arch, err = fleet.CleanArch(o.Arch)
	if err != nil {
		return fleet.Order{}, err
	}
	o.Label, err = parseTaskLabel(c.fleetLabels)
	if err != nil {
		return fleet.Order{}, err
	}
	o.Vars, err = c.variables()
	if err != nil {
		return fleet.Order{}, err
	}
	if _, err := minimalSandbox(o.Override); err != nil { // This only validates the overrides.
		return fleet.Order{}, err
	}

	for _, warning := range warnings {
		progress(warning)
	}
	warnOfUnsentVariables(o.Vars)
	return o, nil
}

// configPathIn returns the path at which a worker finds vivarium.hcl in its own copy of a checkout. That is the file's
// path relative to the checkout. If the file is not in the checkout, it is the value of --file, or the default name.
func (c *cli) configPathIn(checkout fleet.Checkout) string {
	path, err := c.configPath()
	if err != nil || !checkout.Found || !hostfs.Within(path, checkout.WorkTree) {
		return cmp.Or(c.file, config.FileName)
	}
	return strings.TrimPrefix(path, checkout.WorkTree+"/")
}

func parseTaskLabel(labels []string) (string, error) {
	switch len(labels) {
	case 0:
		return "", nil
	case 1:
		return fleet.CleanLabel(labels[0])
	default:
		return "", errors.New("a task can ask for only one label")
	}
}

// warnOfUnsentVariables warns of each variable of vivarium.hcl that is set only in the environment, because the fleet
// gets only the variables that --var sets. sent holds the values of --var.
func warnOfUnsentVariables(sent map[string]string) {
	for _, entry := range variablesInEnvironment() {
		envName, _, _ := strings.Cut(entry, "=")
		name := strings.TrimPrefix(envName, config.VarPrefix)
		if sent[name] == "" {
			progressf("warning: %s is not sent to the fleet; pass --var %s=VALUE, which Temporal stores", envName, name)
		}
	}
}

// minimalSandbox returns a sandbox that has the overrides and almost no other settings. Callers use it to catch a
// misspelt value of --image, --hypervisor or --isolation before any task fails on it. It cannot catch an override that
// conflicts with a real sandbox's settings. That shows only when the task's own vivarium.hcl is loaded.
func minimalSandbox(override config.Override) (*config.Sandbox, error) {
	const source = "sandbox \"any\" {\nmemory = \"256MiB\"\nworkspace { mode = \"none\" }\n}"
	opts := config.Options{Override: func(string) config.Override { return override }}
	file, err := config.Parse(config.FileName, []byte(source), opts)
	if err != nil {
		return nil, err
	}
	return file.Sandboxes[0], nil // source declares exactly one sandbox.
}
