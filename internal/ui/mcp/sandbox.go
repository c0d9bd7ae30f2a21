package mcp

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

const (
	defaultExecSeconds = 600
	// timeoutStatus is the exit status of a command that ran out of time, as with timeout(1).
	timeoutStatus = 124
)

var errTimedOut = errors.New("timed out")

// withTimeout returns a context that is cancelled with errTimedOut after the given number of seconds.
func withTimeout(ctx context.Context, seconds uint) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, time.Duration(seconds)*time.Second, errTimedOut)
}

// StatusResult is the result of the tool status.
type StatusResult struct {
	view.Status
	// Agents has the names of each sandbox's agents.
	Agents map[string][]string `json:"agents"`
}

func listSandboxes(ctx context.Context, local *tasks.Local, _ sandboxInput) (StatusResult, error) {
	sandboxes, err := local.Project().Sandboxes()
	if err != nil {
		return StatusResult{}, err
	}
	dirs, err := local.Project().StateDirs()
	if err != nil {
		return StatusResult{}, err
	}

	result := StatusResult{Agents: map[string][]string{}}
	for _, sandbox := range sandboxes {
		for _, agent := range sandbox.Agents {
			result.Agents[sandbox.Name] = append(result.Agents[sandbox.Name], agent.Name)
		}
	}
	for _, dir := range dirs {
		status := keeperclient.For(dir).Status(ctx)
		applied, _ := dir.Applied() // a sandbox with an unreadable record still has a status
		result.Sandboxes = append(result.Sandboxes, view.NewSandboxStatus(dir, applied, status))
	}
	return result, nil
}

type execInput struct {
	sandboxInput
	Command string `json:"command" jsonschema:"A command line for sh. It runs in the workspace."`
	Stdin   string `json:"stdin,omitempty"`
	Root    bool   `json:"root,omitempty" jsonschema:"Run as root in the guest."`
	Timeout uint   `json:"timeout_seconds,omitempty" jsonschema:"The default is 600."`
}

// ExecResult is the result of the tool exec.
type ExecResult struct {
	Status int    `json:"exit_status"`
	Stdout string `json:"stdout"`
	Stderr string `json:"stderr"`
}

func execCommand(ctx context.Context, local *tasks.Local, in execInput) (ExecResult, error) {
	dir, err := local.Project().StateDir()
	if err != nil {
		return ExecResult{}, err
	}
	if err := local.Project().EnsureRunning(ctx, dir); err != nil {
		return ExecResult{}, err
	}

	local.Project().MarkCheckpoint(ctx, dir, checkpoint.Exec, in.Command)

	ctx, cancel := withTimeout(ctx, cmp.Or(in.Timeout, defaultExecSeconds))
	defer cancel()

	var stdout, stderr termtext.Ring
	cmd := runner.Command{Args: []string{"sh", "-c", in.Command}, Root: in.Root}
	stdio := runner.Stdio{Stdin: strings.NewReader(in.Stdin), Stdout: &stdout, Stderr: &stderr}
	status, err := keeperclient.For(dir).Exec(ctx, cmd, stdio)
	switch {
	case errors.Is(err, errTimedOut):
		status = timeoutStatus
	case err != nil:
		return ExecResult{}, err
	}
	return ExecResult{Status: status, Stdout: stdout.Tail(maxOutputLines), Stderr: stderr.Tail(maxOutputLines)}, nil
}
