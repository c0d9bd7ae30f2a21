package cli

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// guestOptions holds the flags of the commands that start a process in a guest: exec, shell, run and agent.
type guestOptions struct {
	root       bool
	noTerminal bool
	env        []string
	// taskID, if set, makes the process run in that task's jail. A prefix of the ID is enough.
	taskID string
}

func (o *guestOptions) rootFlag(flags *pflag.FlagSet) {
	flags.BoolVar(&o.root, "root", false, "run as root in the guest")
}

func (o *guestOptions) taskFlag(flags *pflag.FlagSet) {
	flags.StringVar(&o.taskID, "task", "", "run inside the jail of the running task `ID`")
}

// processFlags adds the flags for the process's environment and terminal.
func (o *guestOptions) processFlags(flags *pflag.FlagSet) {
	flags.StringArrayVarP(&o.env, "env", "e", nil,
		"set an environment variable, as `NAME=VALUE`; NAME alone copies its value from the host")
	flags.BoolVarP(&o.noTerminal, "no-tty", "T", false, "use pipes, even on a terminal")
}

// command describes the process to start in the guest.
func (o *guestOptions) command(args []string) (runner.Command, error) {
	env, err := expandEnv(o.env)
	if err != nil {
		return runner.Command{}, err
	}
	cmd := runner.Command{Args: args, Root: o.root, Env: env}
	cmd.HostDir, _ = os.Getwd() // without a working directory, the command runs in the workspace

	usesTerminal := !o.noTerminal && isTerminal(os.Stdin) && isTerminal(os.Stdout) && !inBackground()
	if usesTerminal {
		cmd.Terminal = &runner.Terminal{Stderr: isTerminal(os.Stderr)}
		cmd.DefaultEnv = hostinfo.TerminalEnv()
	}
	return cmd, nil
}

// expandEnv turns the values of -e into NAME=VALUE entries. A bare NAME gets its value from this process.
func expandEnv(entries []string) ([]string, error) {
	var env []string
	for _, entry := range entries {
		name, value, ok := strings.Cut(entry, "=")
		if !ok {
			value, ok = os.LookupEnv(name)
		}
		if name == "" || !ok {
			return nil, hint.Wrap(fmt.Errorf("-e %q has no value, and is not set here", entry), "write -e NAME=VALUE")
		}
		env = append(env, name+"="+value)
	}
	return env, nil
}

func missingCommandError(name string) error {
	return hint.Wrap(fmt.Errorf("%s needs a command to run", name),
		"for example, `vivarium "+name+" -- make test`; or use `vivarium shell`")
}
