package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
	"github.com/vivarium-sandbox/vivarium/internal/sys/cgroup"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var workerCommand = command{
	name:    "worker",
	summary: "Run a fleet's tasks on this host",
	details: "The worker joins the Temporal namespace that TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE name. " +
		"Agents use the API keys in the worker's environment.\n" +
		"On SIGTERM or Ctrl-C, the worker takes no new tasks, and exits once it has delivered its current tasks.",
	examples: []string{
		"vivarium worker --policy /etc/vivarium/policy",
		"vivarium worker --policy policy --label large --cpus 32 --memory 120GiB",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts workerOptions
		flags.StringVar(&opts.policyPath, "policy", "", "accept only the remotes and grants that `FILE` lists")
		flags.StringVar(&opts.name, "name", "", "call the worker `NAME` instead of using the host name")
		flags.StringSliceVar(&opts.labels, "label", nil, "also take the tasks that ask for one of these `LABELS`")
		flags.IntVar(&opts.cpus, "cpus", 0, "give all tasks together `NUMBER` CPUs (default all)")
		flags.StringVar(&opts.memory, "memory", "", "give all tasks together `SIZE` of memory (default 90%)")
		flags.StringVar(&opts.metricsAddress, "metrics", defaultMetricsPort,
			"serve metrics on `ADDRESS`; a port alone means loopback, and \"\" turns metrics off")
		c.overrideFlags(flags)
		return func(ctx context.Context, _ []string) error {
			opts.cpusGiven = flags.Changed("cpus")
			return c.work(ctx, opts)
		}
	},
}

type workerOptions struct {
	policyPath     string
	name           string
	labels         []string
	cpus           int
	cpusGiven      bool
	memory         string
	metricsAddress string
}

func (c *cli) work(ctx context.Context, opts workerOptions) error {
	if !hostinfo.RunsGuests {
		return errors.New("a worker runs on Linux")
	}
	if opts.policyPath == "" {
		return hint.Wrap(errors.New("a worker needs --policy"),
			"name a file with a line such as `remote git@github.com:acme/*`")
	}
	if err := c.requireLinked(); err != nil {
		return err
	}
	policy, err := fleet.ReadPolicy(opts.policyPath)
	if err != nil {
		return err
	}

	host := &fleet.Host{
		Log:      slog.New(slog.NewTextHandler(os.Stderr, nil)),
		Policy:   policy,
		Override: c.override,
		Metrics:  opts.metricsAddress,
	}
	// Every step runs even if an earlier step fails, so that the user sees all the problems at once.
	identityErr := opts.setIdentity(host)
	capacityErr := opts.setCapacity(host)
	cgroupErr := cgroup.Adopt()
	backendErr := checkWorkerBackend(ctx, host)
	if err := errors.Join(identityErr, capacityErr, cgroupErr, backendErr); err != nil {
		return err
	}
	return c.linked.Work(ctx, host)
}

// setIdentity sets the worker's name, labels and state directory.
func (o workerOptions) setIdentity(host *fleet.Host) error {
	hostname, _ := os.Hostname()
	shortHostname, _, _ := strings.Cut(hostname, ".")
	name, err := fleet.CleanLabel(cmp.Or(o.name, shortHostname))
	if err != nil {
		return fmt.Errorf("the worker's name: %w", err)
	}

	var labels []string
	for _, typed := range o.labels {
		label, err := fleet.CleanLabel(typed)
		if err != nil {
			return err
		}
		labels = append(labels, label)
	}
	slices.Sort(labels)

	host.Name = name
	host.Labels = slices.Compact(labels)
	host.Dir, err = hostfs.WorkersDir(name)
	return err
}

// setCapacity sets how many CPUs and how much memory the worker's tasks may use together.
func (o workerOptions) setCapacity(host *fleet.Host) error {
	hostMemory, hostCPUs := hostinfo.Resources()

	host.Size.CPUs = len(hostCPUs)
	if o.cpusGiven {
		if o.cpus < 1 {
			return errors.New("--cpus must be at least 1")
		}
		host.Size.CPUs = o.cpus
	}

	if o.memory == "" {
		nineTenths := config.Size(hostMemory / 10 * 9)
		host.Size.Memory = nineTenths / config.MiB * config.MiB // rounded down to whole MiB
		return nil
	}
	var err error
	host.Size.Memory, err = config.ParseSize(o.memory)
	return err
}

// checkWorkerBackend checks that this host can run guests. If --hypervisor or --isolation forces a backend that does
// not work, it returns an error, because every task would fail. Without those flags each task chooses its own backend,
// so a broken default backend is only a warning.
func checkWorkerBackend(ctx context.Context, host *fleet.Host) error {
	sandbox, err := minimalSandbox(host.Override)
	if err != nil {
		return err
	}
	_, err = runner.Prepare(ctx, sandbox)
	if err == nil {
		return nil
	}

	// Keep only the diagnostic's text. Its position would point into the source in minimalSandbox, which the user has
	// never seen.
	if mistakes, ok := errors.AsType[*config.Error](err); ok {
		first := mistakes.Diagnostics[0] // A config.Error has at least one diagnostic.
		err = errors.New(first.Summary + "\n" + first.Detail)
	}
	backendIsForced := host.Override.Hypervisor != "" || host.Override.Isolation != ""
	if !backendIsForced {
		host.Log.Warn("it cannot run a task on the default backend", "error", err)
		return nil
	}
	return err
}
