package cli

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
)

var tmuxCommand = command{
	name:    "tmux",
	summary: "Watch the task queue, the console and each agent in tmux",
	details: "tmux runs on the host and only watches, so closing the session stops nothing. " +
		"Without a terminal, this command prints the session's name.",
	examples: []string{
		"vivarium tmux",
		"vivarium tmux -s team --detach",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		detach := flags.BoolP("detach", "d", false, "create the session without attaching to it")
		c.bootFlags(flags)
		return func(ctx context.Context, _ []string) error { return c.openTmux(ctx, *detach) }
	},
}

func (c *cli) openTmux(ctx context.Context, detach bool) error {
	tmux, err := hostcmd.Find("tmux")
	if err != nil {
		return err
	}
	_, dir, err := c.ensureRunning(ctx)
	if err != nil {
		return err
	}

	session := "vivarium-" + filepath.Base(dir.Root)
	if err := ensureTmuxSession(ctx, tmux, session, dir); err != nil {
		return err
	}
	if detach || !isTerminal(os.Stdin) || !isTerminal(os.Stdout) {
		_, err := fmt.Println(session)
		return err
	}

	subcommand := "attach-session"
	if os.Getenv("TMUX") != "" {
		subcommand = "switch-client"
	}
	return syscall.Exec(tmux, []string{"tmux", subcommand, "-t", "=" + session}, os.Environ())
}

// A tmuxPane shows the output of a vivarium command.
type tmuxPane struct {
	title string
	args  []string
}

// ensureTmuxSession creates the session that watches a sandbox, unless the session exists.
func ensureTmuxSession(ctx context.Context, tmux, session string, dir state.Dir) error {
	if _, err := hostcmd.Run(ctx, "/", tmux, "has-session", "-t", "="+session); err == nil {
		return nil
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	applied, err := dir.Applied()
	if err != nil {
		return err
	}

	if applied == nil { // the sandbox has just been destroyed
		return keeperapi.ErrNotRunning
	}

	panes := []tmuxPane{
		{"queue", []string{"task", "list", "--watch"}},
		{"console", []string{"console", "--follow"}},
	}
	for _, agent := range applied.Sandbox.Agents {
		panes = append(panes, tmuxPane{agent.Name, []string{"task", "log", "--follow", "--agent", agent.Name}})
	}
	// A tmux server that is already running has its own environment, so XDG_STATE_HOME is passed explicitly.
	commandPrefix := []string{
		"env", "XDG_STATE_HOME=" + os.Getenv("XDG_STATE_HOME"),
		self, "--file", dir.Config, "--sandbox", dir.Name,
	}
	_, err = hostcmd.Run(ctx, "/", tmux, tmuxSessionArgs(session, commandPrefix, panes)...)
	return err
}

// tmuxSessionArgs returns the tmux commands that create a session. Each pane runs commandPrefix, followed by the pane's
// own arguments.
func tmuxSessionArgs(session string, commandPrefix []string, panes []tmuxPane) []string {
	const panesPerWindow = 9
	window := "=" + session + ":" // the session's current window; "=" makes tmux match the name exactly

	var args []string
	for i, pane := range panes {
		switch {
		case i == 0:
			args = append(args, "new-session", "-d", "-s", session, "-x", "200", "-y", "50")
		case i%panesPerWindow == 0:
			args = append(args, "new-window", "-t", window)
		default:
			args = append(args, "split-window", "-t", window)
		}
		// tmux runs a command of several words without a shell, so the words need no quotes.
		args = append(args, mapSlice(slices.Concat(commandPrefix, pane.args), escapeTmuxWord)...)
		args = append(args, ";",
			"set-option", "-w", "-t", window, "remain-on-exit", "on", ";",
			"set-option", "-w", "-t", window, "pane-border-status", "top", ";",
			"select-pane", "-t", window, "-T", pane.title, ";",
			"select-layout", "-t", window, "tiled", ";",
		)
	}
	return append(args, "select-window", "-t", window+"^") // "^" is the first window
}

// escapeTmuxWord escapes a final semicolon, which tmux would take for the end of a command.
func escapeTmuxWord(word string) string {
	if start, ok := strings.CutSuffix(word, ";"); ok {
		return start + `\;`
	}
	return word
}
