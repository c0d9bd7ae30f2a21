package ondemand

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// Programs that were written for E2B expect this user and this home directory. They are aliases for the guest's real
// unprivileged user and its home directory.
const (
	DefaultUser = "user"
	HomeDir     = "/home/user"
)

// maxCommands limits how many commands one sandbox runs at once, because the host keeps state for each of them.
const maxCommands = 1024

// A Command is a command to run in a sandbox.
type Command struct {
	Args []string
	// Env is added to the sandbox's variables.
	Env map[string]string
	// Dir is the working directory. A relative path, such as "", starts in the user's home directory.
	Dir string
	// User is "" for the template's default user.
	User string
	// Terminal, if it is not nil, is the size of the command's pseudo-terminal.
	Terminal *runner.WindowSize

	// ignorePermissions is passed on as [runner.Command.IgnorePermissions]. Only [Files] sets it.
	ignorePermissions bool
}

// Exec runs a command, and returns its exit status. The command ends with ctx, or with the sandbox.
func (s *Sandbox) Exec(ctx context.Context, cmd Command, stdio runner.Stdio) (int, error) {
	translated, err := s.translate(cmd)
	if err != nil {
		return 0, errkind.BadRequest.Mark(err)
	}
	running := s.commands.Add(1)
	defer s.commands.Add(-1)
	if running > maxCommands {
		return 0, fmt.Errorf("the sandbox already runs %d commands, watches and kernels", maxCommands)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stopWatching := context.AfterFunc(s.ctx, cancel)
	defer stopWatching()

	status, err := s.machine.Exec(ctx, translated, stdio)
	if err != nil && s.ctx.Err() != nil {
		return 0, ErrGone
	}
	return status, err
}

// translate checks a client's command, and converts it to the form that a machine runs.
func (s *Sandbox) translate(cmd Command) (runner.Command, error) {
	if len(cmd.Args) == 0 || cmd.Args[0] == "" {
		return runner.Command{}, errors.New("the command is empty")
	}
	translated := runner.Command{Args: cmd.Args, Dir: cmd.Dir, InHome: true, HomeAlias: HomeDir, User: cmd.User}
	translated.IgnorePermissions = cmd.ignorePermissions
	switch cmd.User {
	case "root":
		translated.Root = true
	case DefaultUser:
		translated.User = proto.User
	}
	if cmd.Terminal != nil {
		translated.Terminal = &runner.Terminal{Size: *cmd.Terminal, Stderr: true}
	}

	for _, env := range []map[string]string{s.Spec.Env, cmd.Env} {
		for _, name := range slices.Sorted(maps.Keys(env)) {
			if name == "" || strings.ContainsAny(name, "=\x00") || strings.ContainsRune(env[name], 0) {
				return runner.Command{}, fmt.Errorf("the environment cannot hold the variable %q", name)
			}
			translated.Env = append(translated.Env, name+"="+env[name])
		}
	}
	return translated, nil
}
