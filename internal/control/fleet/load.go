package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file reads the sandbox that a job's commit declares, and decides whether the worker may run it.

// loadSandbox reads the job's sandbox from its checkout. It refuses a sandbox that cannot run on a worker, or that
// needs a grant which is not in accepted, the grants of the worker's policy. It builds nothing and runs nothing.
func (j *Job) loadSandbox(ctx context.Context, accepted []trust.Grant) error {
	order := j.Order
	path := filepath.Join(j.repo.WorkTree, order.File)
	if hostfs.Resolve(filepath.Dir(path)) != filepath.Dir(path) {
		return PermanentError{fmt.Errorf("the path to %s has a symbolic link in it", order.File)}
	}
	j.project = &project.Project{
		Path:     path,
		Selected: order.Sandbox,
		Vars:     order.Vars,
		Override: j.host.Override.Over(order.Override),
		Progress: func(line string) { j.log.Info(line) },
		Approve: func(_ string, wanted []trust.Grant) error {
			return approve(accepted, wanted, order.Remote, j.repo.WorkTree)
		},
	}

	sandbox, err := j.project.Sandbox()
	if err != nil {
		return PermanentError{errors.New(j.describeError(err))}
	}
	j.sandbox = sandbox
	// If the operator chose the isolation, the policy need not grant it. The Approve closure above captures accepted, and
	// so sees this addition.
	if j.host.Override.Isolation != "" {
		accepted = append(accepted, trust.Grant{Kind: trust.Kernel, Subject: string(sandbox.Isolation)})
	}
	// The notify command is meant for the user's own machine, so a task must not be refused because of it. If the policy
	// does not accept the command, it is dropped.
	if sandbox.Notify != nil && !trust.Covered(accepted, trust.ForNotify(sandbox)) {
		sandbox.Notify = nil
	}
	if err := adaptToWorker(sandbox, order.Author); err != nil {
		return PermanentError{err}
	}

	agent, err := manager.FindAgent(sandbox, order.Agent)
	if err != nil {
		return PermanentError{fmt.Errorf("at commit %.12s, %w; name one of that commit's with --agent", order.Commit, err)}
	}
	workspace, _ := sandbox.HostPath(sandbox.Workspace.Source)
	if sandbox.Workspace.Mode == config.NoShare || hostfs.Resolve(workspace) != j.repo.WorkTree {
		return PermanentError{errors.New("a task on a fleet needs the top of the repository as its workspace")}
	}
	if agent.Login {
		j.subscriptionDir, err = findLogin(accepted, agent, order.Remote)
		if err != nil {
			return err
		}
	}
	j.Size = Size{CPUs: sandbox.CPUs, Memory: sandbox.Memory}
	j.record.Status.Sandbox = sandbox.Name
	j.record.Status.Agent = agent.Name

	change, err := j.project.Plan(ctx, sandbox, plan.Options{})
	if err != nil {
		return err
	}
	j.StateDir = change.Dir
	return j.project.Approve(sandbox.Name, change.PendingGrants)
}

// relativePathPattern matches a relative path that has a slash, such as "./run" or "bin/run". It does not match a path
// that starts with "/" or "~/".
var relativePathPattern = lazy.Regexp(`^([^/~]|~[^/]).*/`)

// adaptToWorker changes the settings of a sandbox that are unsafe or useless on a worker.
// It returns an error if the sandbox would have the worker run a file of the repository.
func adaptToWorker(sandbox *config.Sandbox, author config.Git) error {
	// The worker's policy approves a secret's command only by its text. So the command runs in "/" and not in the
	// checkout, where the commit could supply the files that the command runs or reads.
	sandbox.CommandDir = "/"
	for _, source := range sandbox.Sources() {
		if len(source.Command) > 0 && relativePathPattern().MatchString(source.Command[0]) {
			return fmt.Errorf("a worker runs no program of the repository, such as %s; "+
				"name one of the worker's own in from_command", source.Command[0])
		}
	}

	// These settings would take the worker's ports and CPUs, and nobody would use them.
	sandbox.Network.Forwards = nil
	sandbox.PinCPUs = nil
	sandbox.Pool = 0

	// The setup's result must not be cached, or one commit's scripts could choose the files that tasks of other commits
	// start with. Only a setup that has inputs is cached, so remove the inputs.
	if sandbox.Setup != nil {
		sandbox.Setup.Inputs = nil
	}

	// Never ask about a connection to a name that the allowlist lacks, because nobody is at a worker to answer.
	sandbox.Network.AskTimeout = 0

	sandbox.Git.Name = cmp.Or(sandbox.Git.Name, author.Name)
	sandbox.Git.Email = cmp.Or(sandbox.Git.Email, author.Email)
	return nil
}

// describeError returns an error and its hint as a text for the dispatcher. The text leaves out the path of the
// checkout, and any source lines that a configuration error quotes.
func (j *Job) describeError(err error) string {
	text := strings.TrimSpace(err.Error() + "\n" + hint.Of(err))
	if configErr, ok := errors.AsType[*config.Error](err); ok {
		const noPosition = ":0: " // how a line starts if its diagnostic has no file and no line number
		var lines []string
		for _, d := range configErr.Diagnostics {
			line := fmt.Sprintf("%s:%d: %s. %s", d.File, d.Line, d.Summary, d.Detail)
			lines = append(lines, strings.TrimPrefix(line, noPosition))
		}
		text = strings.Join(lines, "\n")
	}
	return strings.ReplaceAll(text, j.repo.WorkTree+"/", "")
}
