// Package jails is the host's side of jails. A jail is the place in a guest where one task runs, with a
// home directory, a workspace and a user of its own.
package jails

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/seccomp"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/vm/executor"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/session"
)

// firstUserID is above the user IDs that distributions and Nix give out.
const firstUserID = 100000

// Options have the same fields as runner.JailOptions, which documents them.
type Options struct {
	ID     string
	Number int
	Agent  config.Agent
	Hide   []string
	Reopen bool
}

// A Jail is a jail that is open.
type Jail struct {
	// Work is the path at which the guest sees the jail's workspace alone, with no other share mounted inside it.
	Work string

	id       string
	executor *executor.Executor
}

// Open makes a jail in e's guest. files holds that guest's shares. Nothing runs in the jail yet. Unless the agent has
// NoJail set, the jail is isolated from the rest of the guest.
func Open(ctx context.Context, e *executor.Executor, files *session.Session, opts Options) (*Jail, error) {
	if err := e.Tools.Require("git"); err != nil {
		return nil, err
	}
	request := &proto.Jail{
		ID:     opts.ID,
		Fresh:  !opts.Reopen,
		Hide:   opts.Hide,
		Memory: int64(memoryLimit(e.Settings.Current().Sandbox, opts.Agent)),
	}
	toolDirs := append(e.Tools.BinDirs(opts.Agent.Packages()), guestconfig.AgentCommandsDir)

	workingDir := request.Work()
	if !opts.Agent.NoJail {
		isolation, err := newIsolation(e, files, opts)
		if err != nil {
			return nil, err
		}
		isolation.ReadOnlyPaths = append(isolation.ReadOnlyPaths, toolDirs...)
		request.Isolation = isolation
		workingDir = isolation.Workspace
	}

	if e.Config.Spec.Sandbox.Setup != nil {
		// The jail's workspace starts with the files that the setup has added to the sandbox's workspace.
		hasSetupOutput, err := files.CacheSetupOutput(ctx, e.AsRoot())
		if err != nil {
			return nil, err
		}
		request.Inherits = hasSetupOutput
	}

	if err := e.Instance.Guest.Do(ctx, proto.Request{OpenJail: request}); err != nil {
		return nil, err
	}
	e.AddJail(opts.ID, executor.Place{Dirs: []string{workingDir}, ToolDirs: toolDirs})
	jail := &Jail{Work: request.Work(), id: opts.ID, executor: e}
	if opts.Reopen {
		return jail, nil
	}

	// The host's .env files are hidden from the guest, so a new jail gets the guest's version of each.
	current := e.Settings.Current()
	dotenvs := secret.GuestDotenvs(current.Sandbox, current.Secrets)
	if err := session.SendReplacements(ctx, jail.runScript, workingDir, dotenvs); err != nil {
		const discard = true
		return nil, errors.Join(err, jail.Close(ctx, discard))
	}
	return jail, nil
}

// runScript runs one of vivarium's own scripts in the jail.
func (j *Jail) runScript(ctx context.Context, args []string, stdio proto.Stdio) (int, error) {
	return j.executor.Run(ctx, executor.Command{Args: args, Jail: j.id, Unrecorded: true}, stdio)
}

// memoryLimit returns how much memory one task of an agent may use. If the agent sets a limit, that limit applies.
// Otherwise a task gets all of the guest's memory, or only half if other tasks can run at the same time.
func memoryLimit(sandbox *config.Sandbox, agent config.Agent) config.Size {
	if agent.Memory > 0 {
		return agent.Memory
	}
	if len(sandbox.Agents) > 1 || agent.Concurrency > 1 {
		return sandbox.Memory / 2
	}
	return sandbox.Memory
}

// newIsolation describes the user, the mounts and the seccomp filter that shut a jail off from the rest of the guest.
func newIsolation(e *executor.Executor, files *session.Session, opts Options) (*proto.Isolation, error) {
	current := e.Settings.Current()
	filter, filterErr := seccomp.For(current.Sandbox, opts.Agent)
	if err := errors.Join(filterErr, e.Tools.Require("bubblewrap")); err != nil {
		return nil, err
	}

	isolation := &proto.Isolation{
		UserID:    firstUserID + opts.Number,
		Hostname:  "task-" + opts.ID,
		Workspace: "/workspace",
		Filter:    filter,
	}
	s := e.Config.Spec
	readOnly := []string{guestconfig.CABundlePath, guestconfig.JavaTrustStorePath}
	for _, share := range s.Workspace.Shares {
		if isWorkspace := share.Name == ""; isWorkspace {
			isolation.Workspace = share.Target
		} else {
			readOnly = append(readOnly, share.Target)
		}
	}
	readOnly = slices.AppendSeq(readOnly, maps.Keys(files.GitAlternates())) // the git objects that its clone borrows
	readOnly = append(readOnly, e.Tools.PathsFor(opts.Agent)...)
	if s.Built.Shell != nil {
		readOnly = append(readOnly, s.Built.Shell.Store)
	}
	isolation.ReadOnlyPaths = readOnly

	isolation.Files = slices.Concat(
		userFiles(isolation.UserID),
		guestconfig.HostnameFiles(isolation.Hostname),
		guestconfig.SecretFiles(current.Sandbox, current.Secrets),
		e.Config.DeployKeyFiles(),
	)
	return isolation, nil
}

// userFiles returns an /etc/passwd and an /etc/group that give the jail's user the guest's usual user name.
func userFiles(userID int) []proto.File {
	passwd := "root:x:0:0::/root:/bin/false\n" +
		fmt.Sprintf("%s:x:%d:%d::%s:/bin/bash\n", proto.User, userID, userID, proto.HomeDir) +
		"nobody:x:65534:65534::/nonexistent:/bin/false\n"
	group := fmt.Sprintf("root:x:0:\n%s:x:%d:\nnogroup:x:65534:\n", proto.User, userID)
	return []proto.File{guestconfig.TextFile("/etc/passwd", passwd), guestconfig.TextFile("/etc/group", group)}
}

// EndPrograms kills the jail's processes, and returns a sentence for each limit that they ran into.
func (j *Jail) EndPrograms(ctx context.Context) ([]string, error) {
	reply, err := j.executor.Instance.Guest.Call(ctx, proto.Request{StopJail: &proto.StopJail{ID: j.id}})
	return describeLimits(reply.Limits), err
}

func describeLimits(limits proto.LimitReport) []string {
	var notes []string
	if limits.OutOfMemory {
		notes = append(notes, "a process was killed because it ran out of memory; the agent's `memory` sets the limit")
	}
	if limits.OutOfProcesses {
		notes = append(notes, "it reached its limit of processes")
	}
	for _, number := range slices.Sorted(maps.Keys(limits.Syscalls)) {
		caller := termtext.Line(limits.Syscalls[number])
		notes = append(notes, fmt.Sprintf("seccomp would have refused %s to %s", seccomp.Name(number), caller))
	}
	return notes
}

// Close ends the jail. If discard is true, the jail's files are deleted too.
func (j *Jail) Close(ctx context.Context, discard bool) error {
	j.executor.RemoveJail(j.id)
	request := &proto.StopJail{ID: j.id, Close: true, Discard: discard}
	return j.executor.Instance.Guest.Do(ctx, proto.Request{StopJail: request})
}
