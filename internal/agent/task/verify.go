package task

// This file checks the work of an agent that says it has succeeded. The check trusts nothing of the agent's: it runs in
// a new jail, on a checkout of the branch that the host has received.

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Verification is the result of the last check of a task's work. Its fields are stored, and appear in --json output.
type Verification struct {
	Command []string `json:"command"`
	// Commit is the commit that was checked. It is empty if the workspace is not a repository.
	Commit     string `json:"commit,omitempty"`
	Passed     bool   `json:"passed"`
	ExitStatus int    `json:"exit_status"`
	// Output is the end of what the command has printed.
	Output string `json:"output,omitempty"`
	// Tries counts the checks of this run, including this check.
	Tries int `json:"tries"`
}

// CommandLine returns the command as the user wrote it.
func (v *Verification) CommandLine() string {
	isShellLine := len(v.Command) == 3 && v.Command[0] == "sh" && v.Command[1] == "-c"
	if isShellLine {
		return v.Command[2]
	}
	return termtext.Command(v.Command)
}

// Summary says in a few words what the check has found.
func (v *Verification) Summary() string {
	if v.Passed {
		return fmt.Sprintf("`%s` passed", v.CommandLine())
	}
	return fmt.Sprintf("`%s` failed with status %d", v.CommandLine(), v.ExitStatus)
}

// feedback returns the prompt that gives a failure back to the agent.
func (v *Verification) feedback() string {
	return "Your work was checked on a fresh checkout of your branch, which has none of the files that git ignores. " +
		v.Summary() + ". Fix the cause. The end of its output was:\n\n" + v.Output
}

// verifySettings returns how the task's work is checked. The command is nil if there is no check.
func (r *run) verifySettings() config.Verify {
	var settings config.Verify
	if declared := r.agents.Sandbox().Verify; declared != nil {
		settings = *declared
	}
	if r.task.Verify != nil {
		settings.Command = r.task.Verify
	}
	return settings
}

// verify checks the work of a successful agent, and gives each failure back to the agent while retries are left. It
// updates r.verdict. job is the job that the agent has just finished.
func (r *run) verify(ctx context.Context, job manager.Job) error {
	settings := r.verifySettings()
	if settings.Command == nil {
		return nil
	}
	for tries := 1; r.verdict.ending.state == Succeeded; tries++ {
		checked, err := r.check(ctx, settings.Command)
		if err != nil && !r.agents.Machine.Running() {
			return errMachineEnded
		}
		if err != nil {
			r.verdict.ending = endingOfCheck(context.Cause(ctx), err)
			return nil
		}
		checked.Tries = tries
		r.verdict.verification = checked
		r.transcript.add(Entry{Type: NoteEntry, Text: "verification: " + checked.Summary()})
		r.queue.Audit(r.task, "verified", checked.Summary())

		isLastTry := tries > settings.Retries
		switch {
		case checked.Passed:
			return nil
		case isLastTry:
			r.verdict.ending = ending{state: Failed, reason: "verification: " + checked.Summary()}
			return nil
		}
		r.checkedDelivery = nil // The agent is about to change the work, which must then be delivered again.
		if err := r.runJob(ctx, r.retryJob(job, checked)); err != nil {
			return err
		}
		r.verdict.verification = checked // runJob has replaced r.verdict, which would lose this check.
	}
	return nil
}

// endingOfCheck returns how a task ends if its check could not finish. stopCause is why the run's context was
// cancelled, or nil.
func endingOfCheck(stopCause, err error) ending {
	if stopped, ok := errors.AsType[ending](stopCause); ok {
		return stopped
	}
	return ending{state: Failed, reason: "its work could not be verified: " + err.Error()}
}

// retryJob returns a job that gives a failure to the agent, in the jail and the session that the agent has just used.
func (r *run) retryJob(job manager.Job, failed *Verification) manager.Job {
	turn := r.task.turn()
	job.Session = r.task.control.Sessions[turn]
	job.SessionFile = r.sessionFile(turn)
	if manager.CanResume(job.Session, job.SessionFile) {
		job.Prompt = failed.feedback()
	} else {
		job.Session = ""
		job.Prompt = r.promptForNewSession() + "\n\n" + failed.feedback()
	}

	// A retry is part of the same run, so it must not call [run.begin] again.
	job.BeforeStart = func() error {
		r.transcript.add(Entry{Type: StartEntry, Version: transcriptVersion, Kind: r.agent.Kind, Text: job.Prompt})
		return nil
	}
	return job
}

// check delivers the agent's work so far, and runs a command on that work.
func (r *run) check(ctx context.Context, command []string) (*Verification, error) {
	// Cancelling ctx must not interrupt the delivery, which could then have moved only some of the task's branches.
	deliveryCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), deliveryTimeout)
	defer cancel()
	var d delivery
	if err := r.tryDelivery(deliveryCtx, &d); err != nil {
		return nil, err
	}
	r.checkedDelivery = &d

	// A jail's number determines its user ID. The offset keeps this jail's user ID apart from the user IDs of all tasks.
	const numberOffset = 1 << 29
	id := r.task.ID + "verify"
	opts := runner.JailOptions{
		ID:     id,
		Number: numberOffset + r.task.number,
		Agent:  r.agent,
		Hide:   r.agents.PrivateHomePaths(),
	}
	jail, err := r.agents.Machine.OpenJail(context.Background(), opts)
	if err != nil {
		return nil, err
	}
	// If closing fails, the jail's files stay until the disk is discarded.
	const discardFiles = true
	defer func() { _ = jail.Close(context.WithoutCancel(ctx), discardFiles) }()

	if r.clone != nil {
		hide := r.agents.Sandbox().Workspace.Hide
		err := r.clone.CheckOutPulled(ctx, r.agents.InJail(id), jail.Work, d.branch, hide, r.agents.Machine.History())
		if err != nil {
			return nil, err
		}
	}

	checked, err := r.runCheck(ctx, id, command)
	if err != nil {
		return nil, err
	}
	checked.Commit = d.commit
	return checked, nil
}

// runCheck runs a command in a jail, and copies its output to the transcript.
func (r *run) runCheck(ctx context.Context, jailID string, command []string) (*Verification, error) {
	const maxLines = 100
	checked := &Verification{Command: command}
	r.transcript.add(Entry{Type: NoteEntry, Text: "verifying the work with `" + checked.CommandLine() + "`"})

	var tail termtext.Ring
	record := func(line []byte) { r.transcript.addLimited(Entry{Type: StdoutEntry, Text: string(line)}) }
	lines := lineWriter{onLine: record}
	output := io.MultiWriter(&lines, &tail)
	env := []string{proto.TaskVariable + "=" + r.task.ID}
	cmd := runner.Command{Args: command, Jail: jailID, Env: env, Unrecorded: true}
	status, err := r.agents.Machine.Exec(ctx, cmd, runner.Stdio{Stdout: output, Stderr: output})
	lines.flush()
	if err := causeOr(ctx, err); err != nil {
		return nil, err
	}

	checked.ExitStatus = status
	checked.Passed = status == 0
	checked.Output = truncate(tail.Tail(maxLines))
	return checked, nil
}
