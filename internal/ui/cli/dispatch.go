package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file turns a command line into a command, its flags and its arguments.

// findCommand returns the command that a command line names, and the command line without that name.
// The flags that select a file or a sandbox may come before the name. Without a name, the command is help.
func findCommand(args []string) (command, []string, error) {
	args = slices.Clone(args)
	found := helpCommand()
	// visible and hidden are the commands that the next word may name.
	visible := visibleCommands()
	hidden := hiddenCommands()
	parent := "" // the words of the name so far, with a space after each
	next := 0    // the index of the first argument that has not been examined

	// Each pass takes one word of the name, such as "task" and then "add", and deletes that word from args.
	for len(visible) > 0 {
		// Skip the flags before the next word. A flag that takes a value skips that value too.
		for ; next < len(args) && strings.HasPrefix(args[next], "-"); next++ {
			switch args[next] {
			case "--version":
				return versionCommand, nil, nil
			case "-f":
				args[next] = "--file" // spelled out, because some commands take -f to mean --follow
				next++
			case "--file", "-s", "--sandbox":
				next++
			}
		}
		if next >= len(args) {
			worksWithoutSubcommand := parent != "" && found.define != nil // as `net` does
			if worksWithoutSubcommand {
				return found, args, nil
			}
			// found is the help command, or a group such as `task`. Either prints help.
			return found, nil, checkLeadingFlags(args, parent)
		}

		name := parent + args[next]
		candidates := slices.Concat(visible, hidden)
		i := slices.IndexFunc(candidates, func(cmd command) bool { return cmd.name == name })
		if i < 0 {
			return command{}, nil, unknownCommandError(parent, args[next], visible)
		}

		found = candidates[i]
		args = slices.Delete(args, next, next+1)
		visible = found.subcommands
		hidden = nil
		parent = found.name + " "
	}
	return found, args, nil
}

func unknownCommandError(parent, word string, known []command) error {
	err := fmt.Errorf("unknown command %q", parent+word)
	if closest := hint.Closest(word, lastWords(known)); closest != "" {
		return hint.Wrap(err, fmt.Sprintf("did you mean %q?", parent+closest))
	}
	return hint.Wrap(err, listCommandsHint(parent))
}

func listCommandsHint(parent string) string {
	return "`" + strings.TrimSpace("vivarium help "+parent) + "` lists the commands"
}

// checkLeadingFlags returns an error for an unknown flag on a command line that names no command.
func checkLeadingFlags(args []string, parent string) error {
	flags := newFlagSet("")
	new(cli).selectFlags(flags)
	err := flags.Parse(args)
	if err == nil || errors.Is(err, pflag.ErrHelp) {
		return nil
	}
	return hint.Wrap(err, listCommandsHint(parent))
}

// newFlagSet returns a flag set that prints nothing, and keeps its flags in the order of their declaration.
func newFlagSet(name string) *pflag.FlagSet {
	flags := pflag.NewFlagSet(name, pflag.ContinueOnError)
	flags.SortFlags = false
	flags.Usage = func() {}
	flags.SetOutput(io.Discard)
	return flags
}

// flagsOf declares a command's flags, and returns them with its action.
// The action is nil for a command that only groups subcommands.
func (c *cli) flagsOf(cmd command) (*pflag.FlagSet, action) {
	flags := newFlagSet(cmd.name)
	flags.SetInterspersed(!cmd.flagsComeFirst)
	if cmd.define == nil {
		return flags, nil
	}
	return flags, cmd.define(c, flags)
}

// invoke parses a command's flags, and then runs the command or prints its help.
func (c *cli) invoke(ctx context.Context, cmd command, args []string) error {
	flags, act := c.flagsOf(cmd)
	err := flags.Parse(joinOverrideInputs(flags, args, cmd.flagsComeFirst))
	if errors.Is(err, pflag.ErrHelp) || act == nil {
		fmt.Print(formatHelp(cmd))
		return nil
	}
	if err != nil {
		return hint.Wrap(err, seeHelpHint(cmd.name))
	}

	if cmd.args == "" && flags.NArg() > 0 {
		err := fmt.Errorf("%s takes no arguments, but got %q", cmd.name, flags.Arg(0))
		if flags.Lookup("sandbox") != nil {
			return hint.Wrap(err, "to pick a sandbox, write -s "+flags.Arg(0))
		}
		return hint.Wrap(err, seeHelpHint(cmd.name))
	}
	if err := c.dropProjectFromPath(); err != nil {
		return err
	}
	return act(ctx, flags.Args())
}

func seeHelpHint(name string) string {
	return "see `vivarium help " + name + "`"
}

// joinOverrideInputs rewrites Nix's form `--override-input NAME REF` as `--override-input NAME=REF`, because pflag
// gives a flag only one word. It leaves alone the values of other flags, everything after "--" and, if
// flagsComeFirst is set, the guest's command.
func joinOverrideInputs(flags *pflag.FlagSet, args []string, flagsComeFirst bool) []string {
	args = slices.Clone(args)
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		isFlag := len(args[i]) > 1 && args[i][0] == '-'
		if !isFlag && flagsComeFirst {
			break
		}
		if !isFlag || !takesNextWord(flags, args[i]) {
			continue
		}
		twoWordsFollow := i+2 < len(args)
		hasTwoWordValue := args[i] == "--"+overrideInputFlag && twoWordsFollow && !strings.Contains(args[i+1], "=")
		if hasTwoWordValue {
			name, ref := args[i+1], args[i+2]
			args = slices.Replace(args, i+1, i+3, name+"="+ref)
		}
		i++ // skip the flag's value
	}
	return args
}

// takesNextWord reports whether a flag takes the next word as its value. typed is the flag with its dashes.
func takesNextWord(flags *pflag.FlagSet, typed string) bool {
	if name, isLong := strings.CutPrefix(typed, "--"); isLong {
		return needsValue(flags.Lookup(name))
	}
	// In a group of letters such as -Te, the first flag that needs a value takes the remaining letters. So it takes the
	// next word only if it is the last letter.
	for i := 1; i < len(typed); i++ {
		if needsValue(flags.ShorthandLookup(typed[i : i+1])) {
			return i == len(typed)-1
		}
	}
	return false
}

// needsValue reports whether a flag must be given a value. It is false for a boolean flag, and for nil.
func needsValue(flag *pflag.Flag) bool {
	return flag != nil && flag.NoOptDefVal == ""
}
