package temporal

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"

	"go.temporal.io/sdk/activity"
	sdkworker "go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/metrics"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
)

// A worker takes a fleet's tasks from Temporal, and runs them on one host.
type worker struct {
	*dispatcher
	host     *fleet.Host
	capacity *capacity
	metrics  *metrics.Set

	mu sync.Mutex
	// jobs has the jobs that are running.
	jobs map[*fleet.Job]metrics.Source
	// ended has the workflows of the runs that this worker finished most recently.
	ended []workflow.Execution
}

// Work runs a fleet's tasks on a host until ctx is cancelled.
// It then takes no more tasks, and returns once the running tasks have been delivered.
func Work(ctx context.Context, host *fleet.Host) error {
	lock, err := host.Claim(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()

	d, err := dial(ctx, slog.New(warningsOnly{host.Log.Handler()}), host.Name)
	if err != nil {
		return err
	}
	defer d.Close()
	w := &worker{
		dispatcher: d,
		host:       host,
		capacity:   &capacity{free: host.Size},
		metrics:    metrics.New(),
		jobs:       map[*fleet.Job]metrics.Source{},
	}

	// The metrics outlive ctx, so that they are still served while the worker finishes its running tasks.
	metricsCtx, stopMetrics := context.WithCancel(context.WithoutCancel(ctx))
	defer stopMetrics()
	if err := w.serveMetrics(metricsCtx); err != nil {
		return err
	}
	return w.run(ctx)
}

// run polls Temporal until ctx is cancelled or the SDK reports a fatal error. It then drains the worker, which means
// that it takes no more tasks and waits for the running ones.
func (w *worker) run(ctx context.Context) error {
	fatal := make(chan error, 1)
	options := sdkworker.Options{OnFatalError: func(err error) {
		select {
		case fatal <- err:
		default:
		}
	}}

	workflowPoller := sdkworker.New(w.client, workflowQueue, options)
	workflowPoller.RegisterWorkflowWithOptions(runWorkflow, workflow.RegisterOptions{Name: workflowType})
	if err := workflowPoller.Start(); err != nil {
		return fmt.Errorf("joining namespace %s: %w", w.namespace, err)
	}
	// On return, the deferred calls drain the activity pollers, wait for the workflows of the last runs, and only then
	// stop the workflow poller. So a task can still be answered or cancelled while the worker drains.
	defer workflowPoller.Stop()
	defer w.awaitEndedWorkflows()

	activityPollers, err := w.startActivityPollers(options)
	defer drain(activityPollers)
	if err != nil {
		return err
	}
	w.host.Log.Info("ready",
		"name", w.host.Name,
		"namespace", w.namespace,
		"arch", hostinfo.Arch(),
		"labels", w.host.Labels,
		"cpus", w.host.Size.CPUs,
		"memory", w.host.Size.Memory)

	select {
	case <-ctx.Done():
	case err = <-fatal:
	}
	w.host.Log.Info("draining")
	return err
}

// startActivityPollers starts a poller for each task queue whose architecture and label this worker can serve. It
// returns the pollers that have started, even if it fails.
func (w *worker) startActivityPollers(options sdkworker.Options) ([]sdkworker.Worker, error) {
	tuner, err := newTuner(w.capacity)
	if err != nil {
		return nil, err
	}
	options.Tuner = tuner
	options.DisableWorkflowWorker = true
	options.MaxConcurrentActivityTaskPollers = 1
	options.WorkerStopTimeout = math.MaxInt64 // draining waits for every running task

	var pollers []sdkworker.Worker
	// The empty architecture and the empty label name the queues of the tasks that ask for none.
	for _, arch := range []string{"", hostinfo.Arch()} {
		for _, label := range append([]string{""}, w.host.Labels...) {
			poller := sdkworker.New(w.client, activityQueue(arch, label), options)
			poller.RegisterActivityWithOptions(w.runActivity, activity.RegisterOptions{Name: activityType})
			if err := poller.Start(); err != nil {
				return pollers, err
			}
			pollers = append(pollers, poller)
		}
	}
	return pollers, nil
}

// newTuner returns a tuner, which is how the SDK decides when a worker may ask for more work. The tuner leaves that
// decision to activitySlots. The SDK also requires suppliers for other kinds of work, which the activity pollers never
// do.
func newTuner(activitySlots sdkworker.SlotSupplier) (sdkworker.WorkerTuner, error) {
	unused, err := sdkworker.NewFixedSizeSlotSupplier(1)
	if err != nil {
		return nil, err
	}
	return sdkworker.NewCompositeTuner(sdkworker.CompositeTunerOptions{
		ActivitySlotSupplier:        activitySlots,
		WorkflowSlotSupplier:        unused,
		LocalActivitySlotSupplier:   unused,
		NexusSlotSupplier:           unused,
		SessionActivitySlotSupplier: unused,
	})
}

// drain stops all the pollers at once, and waits for their running activities.
func drain(pollers []sdkworker.Worker) {
	var stopping sync.WaitGroup
	for _, poller := range pollers {
		stopping.Go(poller.Stop)
	}
	stopping.Wait()
}

// rememberEnded adds a workflow to the list that [worker.awaitEndedWorkflows] waits for. The list keeps only the most
// recent workflows.
func (w *worker) rememberEnded(execution workflow.Execution) {
	const maxEarlier = 64
	w.mu.Lock()
	defer w.mu.Unlock()
	if excess := len(w.ended) - maxEarlier; excess > 0 {
		w.ended = w.ended[excess:]
	}
	w.ended = append(w.ended, execution)
}

// awaitEndedWorkflows gives the workflows of the last runs time to store their results before the worker exits. A
// workflow makes progress only while some worker runs it, and this may be the only worker.
func (w *worker) awaitEndedWorkflows() {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, execution := range w.ended {
		// If this fails, the next worker to start completes the workflow.
		_ = w.client.GetWorkflow(ctx, execution.ID, execution.RunID).Get(ctx, nil /* result */)
	}
}

// trackJob logs that a job is about to run, and includes the job in the worker's metrics.
func (w *worker) trackJob(job *fleet.Job) {
	w.host.Log.Info("running", "task", job.Order.ID, "remote", job.Order.Remote, "commit", job.Order.Commit)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.jobs[job] = metrics.Source{
		Dir:        job.StateDir,
		Repository: job.Order.Remote,
		State:      keeperapi.Running,
		Memory:     job.Size.Memory,
	}
}

// closeJob cleans up after a job. It must be called for every job that was opened, whether or not the job ran.
func (w *worker) closeJob(job *fleet.Job) {
	w.mu.Lock()
	source, ran := w.jobs[job]
	delete(w.jobs, job)
	w.mu.Unlock()

	var metricsErr error
	if ran {
		w.host.Log.Info("done", "task", job.Order.ID)
		metricsErr = w.metrics.Retire(context.Background(), source)
	}
	closeErr := job.Close(context.Background())
	if err := errors.Join(metricsErr, closeErr); err != nil {
		w.host.Log.Warn("cleaning up", "task", job.Order.ID, "error", err)
	}
}

// warningsOnly is a log handler that drops everything but warnings and errors. It is given to the SDK.
type warningsOnly struct{ slog.Handler }

func (warningsOnly) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelWarn }

func (h warningsOnly) WithAttrs(attrs []slog.Attr) slog.Handler {
	return warningsOnly{h.Handler.WithAttrs(attrs)}
}
