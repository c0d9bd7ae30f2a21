// Package keeper is the detached process that holds one applied sandbox. It runs the sandbox's machine, its
// pool, its agents and its task scheduler, and serves the API of package keeperapi to vivarium's commands.
//
// Each sandbox has its own keeper, and there is no daemon above the keepers. [Start] and [Stop] are what
// a command calls. The rest of the package runs inside the keeper's process.
package keeper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/pool"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/desktop"
	"github.com/vivarium-sandbox/vivarium/internal/sys/failpoint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/idlemem"
	"github.com/vivarium-sandbox/vivarium/internal/sys/meter"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/sys/reexec"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// processName is the keeper's name in a list of processes.
const processName = "vivarium-keeper"

// RunIfKeeper runs the keeper and exits, if [Start] started this process. Otherwise it returns at once.
// Every binary that calls Start must call RunIfKeeper first thing in main.
func RunIfKeeper() { reexec.Register(processName, keeperMain) }

// A keeper is the state of a keeper's process.
type keeper struct {
	dir     state.Dir
	log     *slog.Logger
	started time.Time
	// ctx is cancelled when the keeper is told to stop.
	ctx context.Context

	// machine is nil until the guest is ready. pool and forwards are set before machine, so they are safe to read once
	// machine is not nil.
	machine  atomic.Pointer[runner.Machine]
	pool     *pool.Pool
	forwards *extraForwards
	// agents is nil until the sandbox has an agent.
	agents atomic.Pointer[agents]
	// stopping is set once the machine is being torn down.
	stopping atomic.Bool

	commands commandList
	// leases maps the ID of each [pool.Lease] to the context.CancelFunc that ends the lease.
	leases sync.Map
	// closing is closed when the server shuts down, which ends the requests that stay open.
	closing chan struct{}
}

// keeperMain is the keeper's main function. Its only argument is the sandbox's state directory, which also
// tells keepers apart in a list of processes. It reads a [Config] on standard input, and writes a
// startResult on standard output.
func keeperMain(args []string) error {
	ctx, cancel := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	defer cancel()
	// The command that started the keeper may be gone by the time that the result is written. SIGPIPE is caught so that
	// writing to the closed pipe does not kill the keeper.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	var config Config
	if err := json.NewDecoder(os.Stdin).Decode(&config); err != nil {
		return err
	}
	// If standard input ends before the guest is ready, the command that started the keeper is gone or was interrupted,
	// and the keeper abandons the boot.
	bootCtx, abandonBoot := context.WithCancelCause(ctx)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		abandonBoot(errors.New("its start was interrupted"))
	}()

	idlemem.Start()
	dir := state.At(args[0])
	k := &keeper{
		dir:     dir,
		log:     slog.New(slog.NewTextHandler(dir.Log(state.KeeperLog), nil)),
		started: time.Now(),
		ctx:     ctx,
		closing: make(chan struct{}),
	}
	if err := k.run(bootCtx, config); err != nil {
		_ = json.NewEncoder(os.Stdout).Encode(startResult{Error: keeperapi.EncodeError(err)})
	}
	return nil
}

// run boots and serves the sandbox. It holds the keeper's lock from before anything is created until everything is
// gone. It also maintains [state.EndingFile], which says why the sandbox ended.
func (k *keeper) run(bootCtx context.Context, config Config) error {
	lock, err := hostfs.Lock(bootCtx, k.dir.Path(state.KeeperLock), nil /* waiting */)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := errors.Join(procgroup.AdoptOrphans(), cleanUpAfterCrash(k.dir), failpoint.Step()); err != nil {
		return err
	}

	// A keeper that is killed cannot record why it ended, so that reason is written in advance. If the keeper ends in any
	// other way, it replaces or removes the file.
	endingFile := k.dir.Path(state.EndingFile)
	if err := hostfs.WriteFile(endingFile, []byte("its keeper was killed, or the host restarted")); err != nil {
		return err
	}
	if err := k.serve(bootCtx, config); err != nil {
		k.log.Error("ended", "error", err)
		_ = os.WriteFile(endingFile, []byte(err.Error()), 0o600) // written in place, because the disk may be full
		return err
	}
	k.log.Info("stopped")
	return os.Remove(endingFile)
}

// serve boots the sandbox, and answers requests until the machine has ended.
func (k *keeper) serve(bootCtx context.Context, config Config) error {
	shutDownServer, err := k.startServer()
	if err != nil {
		return err
	}
	defer shutDownServer()

	poolOpts := ThrowawayOptions(k.dir)
	poolOpts.Cold = config.Cold
	poolOpts.Log = k.log.With("vm", "pool")
	k.pool = pool.New(poolOpts)
	defer k.pool.Close()

	machine, err := k.boot(bootCtx, config)
	if err != nil {
		return err
	}
	if config.Blueprint.PoolSize() > 0 {
		k.pool.SetTemplate(config.Blueprint)
	}
	k.forwards = newExtraForwards(machine)
	defer func() { _ = k.forwards.set.Update(nil) }() // An empty list closes all the ports, which cannot fail.
	k.machine.Store(machine)

	status := k.status()
	k.log.Info("ready",
		"after", time.Since(k.started).Round(time.Millisecond), "backend", config.Applied.Sandbox.Backend(),
		"accel", machine.Status().Accel)
	_ = json.NewEncoder(os.Stdout).Encode(startResult{Status: status}) // Start is waiting for this.

	stopWatching := context.AfterFunc(k.ctx, func() {
		k.stopping.Store(true)
		k.thawMachine()
		_ = machine.Stop() // Wait returns the same error
	})
	defer stopWatching()
	err = machine.Wait()
	_ = k.dir.SaveDestinations(machine.Destinations(k.ctx)) // best effort, as for a log
	return err
}

// boot launches the sandbox's own machine, records the sandbox as applied, and starts its agents.
func (k *keeper) boot(ctx context.Context, config Config) (*runner.Machine, error) {
	sandbox := config.Applied.Sandbox
	queue, err := k.openQueue(sandbox)
	if err := errors.Join(err, failpoint.Step()); err != nil {
		return nil, err
	}

	k.log.Info("starting", "image", config.Applied.Image)
	opts := ThrowawayOptions(k.dir) // The sandbox's own machine shares these options, and adds a few.
	opts.Dir = k.dir.Root
	opts.Cold = config.Cold
	opts.Log = k.log
	opts.Console = k.dir.Log(state.ConsoleLog)
	opts.Output = func(name string) io.Writer { return k.dir.Log(state.OutputLog(name)) }
	machine, err := config.Blueprint.Launch(ctx, opts)
	if err != nil {
		return nil, err
	}

	if err := errors.Join(k.dir.SaveApplied(config.Applied), failpoint.Step()); err != nil {
		return nil, errors.Join(err, machine.Stop())
	}
	if queue == nil { // the sandbox has no agents and no tasks
		return machine, nil
	}
	if err := k.startAgents(queue, machine, sandbox, config.Keys); err != nil {
		return nil, errors.Join(err, machine.Stop())
	}
	return machine, nil
}

func (k *keeper) status() keeperapi.Status {
	status := keeperapi.Status{State: keeperapi.Starting, Keeper: os.Getpid(), Since: k.started}
	if k.stopping.Load() {
		status.State = keeperapi.Stopping
		return status
	}
	machine := k.machine.Load()
	if machine == nil {
		return status
	}

	status.State = keeperapi.Running
	status.Status = new(machine.Status())
	status.Ports = append(status.Ports, k.forwards.set.Ports()...)
	status.Pool = k.pool.Status()
	status.Commands = k.commands.list()
	if agents := k.agents.Load(); agents != nil {
		status.Agents = agents.manager.OpenAgents()
		status.Tasks = agents.scheduler.Running()
	}
	return status
}

// thawMachine sends SIGCONT to the machine's process group, in case SIGSTOP has suspended it. The guest can then finish
// its writes.
func (k *keeper) thawMachine() {
	if machine := k.machine.Load(); machine != nil {
		_ = syscall.Kill(-machine.Status().Group, syscall.SIGCONT)
	}
}

// ThrowawayOptions returns the options for a throwaway machine. A throwaway is a temporary machine that runs next to a
// sandbox's own machine, for example for `vivarium run`. The two machines share their held files, their undo history,
// their deploy key, their audit log and their record of usage.
func ThrowawayOptions(dir state.Dir) runner.Options {
	return runner.Options{
		Held:      dir.Path(state.HeldDir),
		History:   dir.Path(state.HistoryDir),
		DeployKey: dir.Path(state.DeployKey),
		Audit:     dir.Path(state.AuditFile),
		Meter:     Meter(dir, "" /* agent */, "" /* task */),
		Approvals: dir.Path(state.ApprovalsDir),
		Asked:     func(request runner.HostRequest) { notifyOfRequest(dir, request) },
	}
}

// notifyOfRequest shows a desktop notification that a guest waits to reach a server. The title has only the registered
// domain. A desktop cuts long titles short, so the full name "github.com.evil.example" could appear as "github.com...".
func notifyOfRequest(dir state.Dir, request runner.HostRequest) {
	title := "A sandbox wants to reach " + request.Site
	body := fmt.Sprintf("Sandbox %s of %s waits for %s. To decide, run there: vivarium net --watch",
		dir.Name, filepath.Dir(dir.Config), request.Rule)
	_ = desktop.Notify(context.Background(), title, body) // `vivarium net --pending` lists the request anyway.
}

// Meter returns a function that records what a machine of a sandbox uses.
// agent and task are empty unless the machine exists to run that one task.
func Meter(dir state.Dir, agent, task string) func(runner.Span) {
	return func(span runner.Span) {
		span.Agent = agent
		span.Task = task
		meter.Add(dir.Path(state.MeterFile), span)
	}
}
