package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// completionScripts has a script for each shell. A script passes the words typed so far to `vivarium __complete`, and
// completes file names if that command prints nothing. All other logic is in vivarium, so an installed script keeps
// working when vivarium is upgraded. Installed scripts rely on the arguments and the output of `__complete`, so never
// change either of them.
var completionScripts = map[string]string{
	"bash": `_vivarium() {
	mapfile -t COMPREPLY < <(vivarium __complete -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _vivarium vivarium
`,
	"zsh": `#compdef vivarium
_vivarium() {
	local -a found
	found=(${(f)"$(vivarium __complete -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
	if (( $#found )); then compadd -a found; else _files; fi
}
if [[ $funcstack[1] == _vivarium ]]; then _vivarium; else compdef _vivarium vivarium; fi
`,
	"fish": `function __vivarium_complete
	set -l current (commandline -ct)
	vivarium __complete -- (commandline -opc)[2..] "$current" 2>/dev/null
end
complete -c vivarium -n 'count (__vivarium_complete) >/dev/null' -f -a '(__vivarium_complete)'
`,
}

func shellNames() []string { return slices.Sorted(maps.Keys(completionScripts)) }

func completionCommand() command {
	return command{
		name:    "completion",
		args:    "bash|fish|zsh",
		summary: "Print a tab completion script for your shell",
		details: "The script completes commands, flags, and the names of sandboxes, agents and tasks.",
		examples: []string{
			"source <(vivarium completion bash)",
			"vivarium completion fish | source",
		},
		define: func(*cli, *pflag.FlagSet) action { return printCompletionScript },
	}
}

func printCompletionScript(_ context.Context, args []string) error {
	script, ok := completionScripts[strings.Join(args, " ")]
	if !ok {
		return hint.Wrap(errors.New("completion needs the name of a shell"), "use "+hint.OneOf(shellNames()))
	}
	_, err := fmt.Print(script)
	return err
}

func completeCommand() command {
	return command{
		name:    "__complete",
		args:    "-- WORD...",
		summary: "List the completions of the last word, one on each line",
		define:  func(c *cli, _ *pflag.FlagSet) action { return c.printCompletions },
	}
}

func (c *cli) printCompletions(ctx context.Context, words []string) error {
	if len(words) == 0 { // The last word is the one being typed, which may be empty.
		words = []string{""}
	}
	current := words[len(words)-1]
	for _, candidate := range c.candidates(ctx, words[:len(words)-1], current) {
		if strings.HasPrefix(candidate, current) {
			fmt.Println(candidate)
		}
	}
	return nil
}

// candidates returns the words that could complete current, the word that the user is typing. before holds the earlier
// words of the command line. It ignores every error, because completion has nowhere to show one.
func (c *cli) candidates(ctx context.Context, before []string, current string) []string {
	cmd, args, err := findCommand(before)
	if err != nil || slices.Contains(before, "--") {
		return nil
	}
	flags, _ := c.flagsOf(cmd)
	_ = flags.Parse(args) // picks up --file and --sandbox, even from an incomplete command line

	previous := ""
	if len(before) > 0 {
		previous = before[len(before)-1]
	}
	// cmd.args is the placeholder text of the command's usage line, such as "ID ANSWER".
	takesTaskID := strings.Contains(cmd.args, "ID") || strings.Contains(cmd.args, "TASK")

	switch {
	case previous == "-s" || previous == "--sandbox":
		return c.sandboxNames(ctx)
	case previous == "--image":
		return []string{"auto", "host", "nixos"}
	case previous == "-f" || previous == "--file":
		return nil // the shell completes file names
	case strings.HasPrefix(current, "-"):
		return flagNames(flags)
	case cmd.name == "help":
		return lastWords(visibleCommands())
	case len(cmd.subcommands) > 0:
		return lastWords(cmd.subcommands)
	case previous == "-a" || previous == "--agent" || cmd.name == "agent" || cmd.name == "attach":
		return c.agentNames(ctx)
	case previous == "--task" || takesTaskID:
		return c.taskIDs(ctx)
	case cmd.name == "completion":
		return shellNames()
	default:
		return nil
	}
}

func flagNames(flags *pflag.FlagSet) []string {
	var names []string
	flags.VisitAll(func(flag *pflag.Flag) { names = append(names, "--"+flag.Name) })
	return names
}

func (c *cli) sandboxNames(ctx context.Context) []string {
	c.sandbox = "" // an earlier -s must not narrow the list
	_, dirs, _ := c.stateDirs(ctx)
	return mapSlice(dirs, func(dir state.Dir) string { return dir.Name })
}

func (c *cli) agentNames(ctx context.Context) []string {
	var names []string
	_, sandboxes, _ := c.sandboxes(ctx)
	for _, sandbox := range sandboxes {
		for _, agent := range sandbox.Agents {
			names = append(names, agent.Name)
		}
	}
	return names
}

func (c *cli) taskIDs(ctx context.Context) []string {
	local, err := c.localTasks(ctx)
	if err != nil {
		return nil
	}
	defer local.Close()

	list, _ := local.List(ctx, task.Filter{Limit: defaultListLimit})
	return mapSlice(list.Tasks, func(t tasks.Task) string { return t.ID })
}
