// Package executor runs commands in a guest. It chooses each command's working directory and environment,
// and writes the command to the audit log.
package executor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
	"github.com/vivarium-sandbox/vivarium/internal/vm/instance"
	"github.com/vivarium-sandbox/vivarium/internal/vm/settings"
	"github.com/vivarium-sandbox/vivarium/internal/vm/tools"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// ErrNoRoot is the error of a command that asks for root in a container.
var ErrNoRoot = errors.New(`a container has no root user: list what you need in "tools", or use isolation = "vm"`)

// A Command has the same fields as runner.Command, which documents them.
type Command struct {
	Args              []string
	Env               []string
	DefaultEnv        []string
	HostDir           string
	InHome            bool
	Root              bool
	User              string
	Dir               string
	HomeAlias         string
	IgnorePermissions bool
	Terminal          *proto.Terminal
	Jail              string
	Unrecorded        bool
}

// An Executor runs commands in one guest. Its methods are safe for concurrent use.
type Executor struct {
	Instance *instance.Instance
	Config   guestconfig.Config
	Settings *settings.Live
	Tools    *tools.Set
	Audit    *audit.Log

	jails sync.Map // from a jail's ID to its Place
}

// A Place says where commands start, and which tools they find. Each jail has its own Place.
type Place struct {
	// Dirs are the working directories to try, best first. If none exists, a command starts in its user's home directory.
	Dirs []string
	// ToolDirs are added to PATH.
	ToolDirs []string
}

// AddJail lets commands run in a jail that the guest has opened.
func (e *Executor) AddJail(id string, place Place) { e.jails.Store(id, place) }

// RemoveJail undoes [Executor.AddJail].
func (e *Executor) RemoveJail(id string) { e.jails.Delete(id) }

// Run runs a command and returns its exit status. If ctx is cancelled, the command is ended.
func (e *Executor) Run(ctx context.Context, cmd Command, stdio proto.Stdio) (int, error) {
	const endsGroup = false
	return e.run(ctx, cmd, stdio, endsGroup)
}

// RunService is [Executor.Run] for a service. If the service fails, the rest of its process group is
// killed, because a leftover process could keep the service from starting again.
func (e *Executor) RunService(ctx context.Context, args []string, stdio proto.Stdio) (int, error) {
	const endsGroup = true
	return e.run(ctx, Command{Args: args}, stdio, endsGroup)
}

// AsUser returns a function that runs vivarium's own scripts as the guest's ordinary user, without an audit record.
func (e *Executor) AsUser() transfer.ExecFunc { return e.scriptRunner(false) }

// AsRoot is like [Executor.AsUser], but the scripts run as root. A container has no root user, so there the scripts run
// as the container's only user. That user owns everything that root would own in a VM.
func (e *Executor) AsRoot() transfer.ExecFunc { return e.scriptRunner(e.hasRootUser()) }

// hasRootUser reports whether the guest has a root user, which only a VM does.
func (e *Executor) hasRootUser() bool { return e.Config.Spec.Capabilities().HasKernel }

func (e *Executor) scriptRunner(root bool) transfer.ExecFunc {
	return func(ctx context.Context, args []string, stdio proto.Stdio) (int, error) {
		return e.Run(ctx, Command{Args: args, Root: root, Unrecorded: true}, stdio)
	}
}

// run runs a command, and writes its start and end to the audit log. If endsGroup is true and the command fails, the
// guest kills the rest of the command's process group.
func (e *Executor) run(ctx context.Context, cmd Command, stdio proto.Stdio, endsGroup bool) (int, error) {
	if cmd.Root && !e.hasRootUser() {
		return 0, ErrNoRoot
	}
	if cmd.Unrecorded {
		return e.send(ctx, cmd, stdio, endsGroup)
	}
	// Some images run the user's commands as root by default. The default must not apply to agents or to vivarium's own
	// scripts. Both are Unrecorded, so they never get here.
	if e.Config.Spec.Image.RunsAsRoot && cmd.Jail == "" && cmd.User == "" {
		cmd.Root = true
	}

	event := audit.Event{
		Kind:    audit.Command,
		Task:    cmd.Jail,
		Action:  "started",
		Subject: cmp.Or(termtext.Command(cmd.Args), "a shell"),
	}
	if cmd.Root {
		event.Detail = "as root"
	}
	e.Audit.Add(event)
	status, err := e.send(ctx, cmd, stdio, endsGroup)
	e.Audit.Add(event.Ended(status, err))
	return status, err
}

func (e *Executor) send(ctx context.Context, cmd Command, stdio proto.Stdio, endsGroup bool) (int, error) {
	place, err := e.placeOf(cmd)
	if err != nil {
		return 0, err
	}
	if cmd.InHome {
		place.Dirs = nil // With no directory to try, the guest uses the home directory.
	}
	// vivarium's own scripts need GNU's commands. A container image may lack them, so the scripts use the host's commands.
	hasContainerImage := e.Config.Spec.Image.Root != nil
	if hasContainerImage && transfer.IsScript(cmd.Args) {
		// IsScript has checked that the arguments are "sh", its flags, the script, and the script's arguments from $0 on.
		shellFlags, script, scriptArgs := cmd.Args[1], cmd.Args[2], cmd.Args[3:]
		script = "PATH=" + proto.ScriptPath + ":$PATH; " + script
		cmd.Args = slices.Concat([]string{proto.HostShell, shellFlags, script}, scriptArgs)
		cmd.Env = slices.Concat(cmd.Env, []string{"LD_LIBRARY_PATH=", "LD_PRELOAD="})
	}
	current := e.Settings.Current()
	env := e.Config.Env(guestconfig.CommandEnv{
		Sandbox:   current.Sandbox,
		Secrets:   current.Secrets,
		ToolDirs:  place.ToolDirs,
		Defaults:  cmd.DefaultEnv,
		Overrides: cmd.Env,
	})

	request := &proto.Exec{
		Args:              cmd.Args,
		Env:               env,
		Dirs:              place.Dirs,
		Jail:              cmd.Jail,
		Root:              cmd.Root,
		Terminal:          cmd.Terminal,
		EndsGroup:         endsGroup,
		User:              cmd.User,
		Dir:               cmd.Dir,
		HomeAlias:         cmd.HomeAlias,
		IgnorePermissions: cmd.IgnorePermissions,
		ReportsPID:        stdio.Started != nil,
	}
	status, err := e.Instance.Guest.Exec(ctx, request, stdio)
	if errors.Is(err, proto.ErrLost) {
		return 0, e.Instance.ExplainLostCommand(err)
	}
	return status, err
}

func (e *Executor) placeOf(cmd Command) (Place, error) {
	if cmd.Jail == "" {
		dirs := guestDirs(e.Config.Spec.Workspace.Shares, cmd.HostDir)
		// A devcontainer can name a directory to use in place of the top of the workspace. In dirs, the first entry is where
		// the command would start, and the last entry is the top of the workspace.
		startsAtTop := len(dirs) > 0 && dirs[0] == dirs[len(dirs)-1]
		if devcontainerDir := e.Config.Spec.Image.WorkDir; devcontainerDir != "" && startsAtTop {
			dirs = slices.Insert(dirs, 0, devcontainerDir)
		}
		return Place{Dirs: dirs, ToolDirs: e.Tools.AllBinDirs()}, nil
	}
	place, open := e.jails.Load(cmd.Jail)
	if !open {
		return Place{}, fmt.Errorf("task %s is not running", cmd.Jail)
	}
	if cmd.Root {
		return Place{}, errors.New("a task has no root")
	}
	return place.(Place), nil
}

// guestDirs returns the working directories to try for a command, best first: each path at which the guest sees
// hostDir, and then the top of the workspace.
func guestDirs(shares []config.Share, hostDir string) []string {
	hostDir = hostfs.Resolve(hostDir)
	// The workspace has the empty name, so it sorts first. If hostDir is in both the workspace and another share, the path
	// through the workspace wins.
	byName := func(a, b config.Share) int { return strings.Compare(a.Name, b.Name) }
	shares = slices.SortedFunc(slices.Values(shares), byName)

	var dirs []string
	for _, share := range shares {
		if hostfs.Within(hostDir, share.Source) {
			dirs = append(dirs, filepath.Join(share.Target, strings.TrimPrefix(hostDir, share.Source)))
		}
	}
	if hasWorkspace := len(shares) > 0 && shares[0].Name == ""; hasWorkspace {
		dirs = append(dirs, shares[0].Target)
	}
	return dirs
}
