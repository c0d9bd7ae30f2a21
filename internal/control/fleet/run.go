package fleet

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/notify"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/control/usage"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file runs a job that has been opened.

// A Reporter connects a running job to its dispatcher.
type Reporter interface {
	// Report tells the dispatcher the job's status. It may be called several times with the same status.
	Report(Status) error
	// Answer returns the last answer that the user gave.
	Answer() (Answer, error)
}

// ErrSuperseded means that another worker has taken the task. If a job's context is cancelled with this cause, the job
// drops its work, unless the task has already succeeded. With any other cause, the job pushes its work so far, and the
// run counts as cancelled.
var ErrSuperseded = errors.New("the task has gone to another worker")

// startTimeout keeps a setup that never ends from holding the worker's capacity.
const startTimeout = time.Hour

var errStartTimeout = errors.New("the build, the boot and the setup took over an hour")

// Run runs the job's task in a machine of its own, as `vivarium task run` does, and pushes its result. attempt counts
// from 1. After an error the task gets another attempt, unless the error is a [PermanentError].
func (j *Job) Run(ctx context.Context, attempt int, reporter Reporter) (Status, error) {
	status := &j.record.Status
	status.State = task.Running
	status.Worker = j.host.Name
	status.Tries = attempt
	status.Started = time.Now()
	reportErr := reporter.Report(*status) // If this fails, the watcher below reports the status again.

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	startTimer := time.AfterFunc(startTimeout, func() { cancel(errStartTimeout) })
	defer startTimer.Stop()
	uncancelled := context.WithoutCancel(ctx)

	local := tasks.NewLocal(j.project)
	defer local.Close()
	local.SubscriptionDir = j.subscriptionDir
	// follow is called once the sandbox is ready and the task is about to run.
	follow := func(t tasks.Task, done <-chan struct{}) {
		startTimer.Stop()
		w := watcher{job: j, local: local, reporter: reporter, reported: reportErr == nil}
		w.watch(uncancelled, t, done)
	}
	t, err := local.RunStandalone(ctx, j.sandbox, j.taskSpec(), follow)

	started := t.Task != nil
	succeeded := started && t.State == task.Succeeded
	hasResult := started && t.Finished && t.State != task.Interrupted
	switch {
	case errors.Is(context.Cause(ctx), ErrSuperseded) && !succeeded:
		return *status, ErrSuperseded
	case hasResult:
		j.recordResult(uncancelled, local, t)
	case errors.Is(context.Cause(ctx), errStartTimeout):
		j.recordFailure(errStartTimeout)
	case ctx.Err() != nil:
		status.State = task.Cancelled
	case errors.Is(err, runner.ErrSetup):
		j.recordFailure(err)
	default:
		return *status, j.sandboxFailure(err)
	}

	// The run is over, so it has no open question.
	status.Asked = 0
	status.Ended = time.Now()
	j.record.Question = ""
	used, _ := usage.Of(uncancelled, j.StateDir, time.Time{}) // the work is delivered even without its usage
	status.Used = sumByModel(used)

	delivered, err := j.deliver(uncancelled)
	if err == nil && delivered.State != task.Cancelled {
		j.notify(delivered, "" /* question */)
	}
	return delivered, err
}

// notify runs the sandbox's notify command, if it has one that the worker's policy allows.
func (j *Job) notify(status Status, question string) {
	if j.sandbox.Notify == nil {
		return
	}
	t := Run{Order: j.Order, Status: status}.Task()
	t.Question = question
	if err := notify.ByCommand(j.sandbox, j.Order.projectName(), t); err != nil {
		j.log.Warn("the notify command has failed", "error", err)
	}
}

// taskSpec returns the job's order in the form of a local task.
func (j *Job) taskSpec() task.Spec {
	last := len(j.Order.Prompts) - 1 // A valid order has at least one prompt.
	return task.Spec{
		ID:             j.Order.ID,
		Agent:          j.Order.Agent,
		EarlierPrompts: j.Order.Prompts[:last],
		Prompt:         j.Order.Prompts[last],
		Branch:         j.Order.Branch,
		From:           j.record.Status.From,
		Verify:         j.Order.Verify,
		Transient:      true,

		EarlierWork: j.Order.EarlierWork,
	}
}

// sandboxFailure returns the error for a sandbox that did not start, or that ended while its task was running. err may
// be nil.
func (j *Job) sandboxFailure(err error) RetryableError {
	// A config.Error here means that this host lacks something that the settings ask for. Another worker may have it.
	if _, ok := errors.AsType[*config.Error](err); ok {
		return RetryableError{err, j.describeError(err)}
	}
	if err == nil {
		err = errors.New("the sandbox ended while the task ran")
	}
	return RetryableError{err, cmp.Or(j.describeMissingSecret(), "its sandbox did not start, or ended")}
}

// describeMissingSecret checks that this host has the job's API key and secrets. It describes the first one that is
// missing, or returns "" if none is missing.
func (j *Job) describeMissingSecret() string {
	sandbox := j.sandbox
	agent, _ := manager.FindAgent(sandbox, j.Order.Agent) // the agent was found when the job was opened
	providers := sandbox.ProvidersOf(agent)
	hasKey := func(p config.Provider) bool {
		return p.NeedsNoKey() || secret.CheckSource(sandbox, secret.KeySource(p)) == nil
	}
	if len(providers) > 0 && !slices.ContainsFunc(providers, hasKey) { // one key is enough to start
		source := secret.Describe(sandbox, secret.KeySource(providers[0]))
		return fmt.Sprintf("it has no key for %s in %s", providers[0].Name, source)
	}

	for _, s := range sandbox.Secrets {
		if err := secret.CheckSource(sandbox, s.Source); err != nil {
			return "it lacks " + secret.Describe(sandbox, s.Source)
		}
	}
	return ""
}

// recordFailure marks the job's run as failed.
func (j *Job) recordFailure(err error) {
	j.record.Status.State = task.Failed
	j.record.Outcome.Error = err.Error()
}

// recordResult copies the result of a finished task into the job's record.
func (j *Job) recordResult(ctx context.Context, local *tasks.Local, t tasks.Task) {
	record := &j.record
	record.Status.State = t.State
	record.Status.Commit = t.Commit
	record.Outcome = t.Outcome
	record.Outcome.Notes = slices.Concat(j.notes, t.Notes)
	record.transcript = readTranscript(t)
	if t.Commit == "" {
		return
	}

	record.Changes, _ = local.Changes(ctx, t) // if this fails, the user can still list the changes with git
	for i := range record.Changes {
		record.Changes[i].Path = strings.TrimPrefix(record.Changes[i].Path, j.repo.WorkTree+"/")
	}
}

// readTranscript returns the complete lines of a task's transcript, cut to a size that git servers accept for one file.
func readTranscript(t tasks.Task) string {
	const maxSize = 32 << 20
	content, _ := os.ReadFile(t.Transcript) // a task that never ran has no transcript
	completeLines := content[:bytes.LastIndexByte(content, '\n')+1]
	return task.ClipTranscript(string(completeLines), maxSize)
}

// namePattern matches the names that a [Status] may carry: those of models, workers, sandboxes and agents.
var namePattern = lazy.Regexp(`^[\w./:@-]{0,100}$`)

// sumByModel adds up usage for each model. The guest chooses the models' names, and could use them to send text to the
// dispatcher. So sumByModel limits the number of names and their form. If a model is over that limit or has a malformed
// name, it is counted as "other".
func sumByModel(rows []usage.Row) []usage.Row {
	const maxModels = 20
	rows = usage.Sum(rows, []string{"model"}).Rows
	for i, row := range rows {
		if row.Model != "" && (i >= maxModels || !namePattern().MatchString(row.Model)) {
			rows[i].Model = "other"
		}
	}
	return usage.Sum(rows, []string{"model"}).Rows // Sum again, to merge the rows that are now named "other".
}
