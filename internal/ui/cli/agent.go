package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var agentCommand = command{
	name:    "agent",
	args:    "[NAME] [-- ARG...]",
	summary: "Open an agent's interactive session in the sandbox",
	details: "The agent starts in the workspace and does not ask for permission to act. It gets a token instead " +
		"of your API key. Arguments after -- go to the agent.\n" +
		"If you press Ctrl-] or lose the terminal, the agent keeps running. `vivarium attach` returns to it.",
	examples: []string{
		"vivarium agent",
		"vivarium agent claude -- --continue",
		"vivarium agent claude -- -p 'What does this do?'",
	},
	exitsWithGuestStatus: true,
	define: func(c *cli, flags *pflag.FlagSet) action {
		var opts guestOptions
		opts.processFlags(flags)
		c.bootFlags(flags)
		return func(ctx context.Context, args []string) error {
			name, agentArgs, err := splitAgentArgs(args, flags.ArgsLenAtDash())
			if err != nil {
				return err
			}
			return c.openAgent(ctx, opts, name, agentArgs)
		}
	},
}

// splitAgentArgs separates the agent's optional name from the arguments for the agent.
// dash is the number of arguments before "--", or -1 if there is no "--".
func splitAgentArgs(args []string, dash int) (name string, agentArgs []string, err error) {
	if dash < 0 {
		dash = len(args)
	}
	names := args[:dash]
	if len(names) > 1 {
		err := fmt.Errorf("agent takes one name, but got %q", names)
		return "", nil, hint.Wrap(err, "put the agent's own arguments after --")
	}
	return firstOrEmpty(names), args[dash:], nil
}

func firstOrEmpty(args []string) string {
	if len(args) == 0 {
		return ""
	}
	return args[0]
}

func (c *cli) openAgent(ctx context.Context, opts guestOptions, name string, args []string) error {
	cmd, err := opts.command(args)
	if err != nil {
		return err
	}
	p, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	agent, err := p.PrepareAgent(ctx, dir, project.AgentRequest{Name: name})
	if err != nil {
		return err
	}

	p.WarnIfOutdated(dir)
	return c.attachInSandbox(ctx, dir, cmd, func(ctx context.Context, stdio runner.Stdio) (int, error) {
		return keeperclient.For(dir).RunAgent(ctx, agent.Name, cmd, stdio)
	})
}

var attachCommand = command{
	name:    "attach",
	args:    "[NAME]",
	summary: "Return to an agent's interactive session",
	details: "If another terminal is showing the session, that terminal is disconnected. " +
		"Press Ctrl-] to leave the agent running.",
	examples: []string{
		"vivarium attach",
		"vivarium attach claude",
	},
	exitsWithGuestStatus: true,
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.selectFlags(flags)
		return c.returnToAgent
	},
}

func (c *cli) returnToAgent(ctx context.Context, args []string) error {
	// The agent is running already, so there are no options or arguments. cmd is needed for its terminal settings.
	cmd, err := new(guestOptions).command(nil)
	if err != nil {
		return err
	}
	if len(args) > 1 {
		return errors.New("attach takes one name")
	}

	_, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	if len(keeperclient.For(dir).Status(ctx).Agents) == 0 {
		return hint.Wrap(fmt.Errorf("no agent is open in sandbox %q", dir.Name),
			"`vivarium agent` opens one, and `vivarium task log -f` follows a task")
	}
	if cmd.Terminal == nil {
		return errors.New("attach needs a terminal")
	}

	return c.attachInSandbox(ctx, dir, cmd, func(ctx context.Context, stdio runner.Stdio) (int, error) {
		return keeperclient.For(dir).AttachAgent(ctx, firstOrEmpty(args), cmd, stdio)
	})
}
