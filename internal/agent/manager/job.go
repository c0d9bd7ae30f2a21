package manager

import (
	"context"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/ask"
	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A Job is one run of an agent for a task.
type Job struct {
	// Task is the task's ID. The agent runs in the jail with that ID, which must be open.
	Task   string
	Agent  config.Agent
	Prompt string
	// Session is the ID of a session to resume, or "" for a new session.
	Session string
	// SessionFile holds the session to resume, as [Manager.SaveSession] wrote it.
	SessionFile string

	Stdout, Stderr io.Writer
	// Ask passes on the agent's questions to the user.
	Ask ask.Func
	// BeforeStart is called just before the agent starts, once everything else is prepared. If BeforeStart fails, the
	// agent is not started.
	BeforeStart func() error
	// Allowance is what the agent may spend. The jobs of one run of a task share it.
	Allowance *modelproxy.Allowance
	// OnOverBudget is called each time the agent's budget refuses a model call.
	OnOverBudget func(modelproxy.BudgetError)
}

// Run runs a job's agent, and returns the agent's exit status.
// If ctx is cancelled, the agent gets SIGTERM, and is killed a few seconds later.
func (m *Manager) Run(ctx context.Context, job Job) (int, error) {
	if job.Session != "" {
		if err := m.restoreSession(ctx, job); err != nil {
			return 0, fmt.Errorf("restoring the agent's session: %w", err)
		}
	}

	launch := driver.Launch{Agent: job.Agent, Headless: true, Resume: job.Session}
	client := modelproxy.Client{Agent: job.Agent.Name, Task: job.Task, Allowance: job.Allowance, Spent: job.OnOverBudget}
	cmd, cleanup, err := m.prepare(ctx, launch, runner.Command{Jail: job.Task}, client)
	if err != nil {
		return 0, err
	}
	defer cleanup()

	if err := job.BeforeStart(); err != nil {
		return 0, err
	}
	return m.execJob(ctx, job, cmd)
}

// execJob runs the prepared command of a job's agent, with the prompt on its standard input.
func (m *Manager) execJob(ctx context.Context, job Job, cmd runner.Command) (int, error) {
	const (
		gracePeriod  = 5 * time.Second
		killedStatus = 128 + int(syscall.SIGKILL)
	)

	// processCtx outlives ctx by the grace period, in which the agent can end by itself.
	processCtx, kill := context.WithCancel(context.WithoutCancel(ctx))
	defer kill()
	signals := make(chan syscall.Signal, 1)
	stop := context.AfterFunc(ctx, func() {
		signals <- syscall.SIGTERM
		time.AfterFunc(gracePeriod, kill)
	})
	defer stop()

	askToken := m.questions.Register(processCtx, job.Ask)
	cmd.Env = append(cmd.Env, proto.TaskVariable+"="+job.Task, proto.AskVariable+"="+askToken)
	stdio := runner.Stdio{
		Stdin:   strings.NewReader(escapePrompt(job.Agent.Kind, job.Prompt) + "\n"),
		Stdout:  job.Stdout,
		Stderr:  job.Stderr,
		Signals: signals,
	}

	status, err := m.Machine.Exec(processCtx, cmd, stdio)
	if processCtx.Err() != nil { // The grace period has run out.
		return killedStatus, nil
	}
	return status, err
}

// escapePrompt puts a space before a prompt that starts with a path, such as "/api/users is slow".
// An agent would take the path for one of its own slash commands, and do nothing.
func escapePrompt(kind, prompt string) string {
	if kind == config.CommandAgent {
		return prompt
	}
	firstWord, _, _ := strings.Cut(prompt, " ")
	name, hasSlash := strings.CutPrefix(firstWord, "/")
	isPath := hasSlash && strings.ContainsAny(name, "/.") // A single word such as "/review" is left as a command.
	if isPath {
		return " " + prompt
	}
	return prompt
}
