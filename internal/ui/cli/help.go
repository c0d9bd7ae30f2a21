package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
)

// helpWidth is the number of columns that help wraps its text to.
const helpWidth = 80

func helpCommand() command {
	return command{
		name:     "help",
		args:     "[COMMAND]",
		summary:  "Show how to use a command",
		examples: []string{"vivarium help apply"},
		define:   func(*cli, *pflag.FlagSet) action { return printHelp },
	}
}

func printHelp(_ context.Context, args []string) error {
	if len(args) == 0 {
		fmt.Print(formatOverview())
		return nil
	}
	cmd, _, err := findCommand(args)
	if err != nil {
		return err
	}
	fmt.Print(formatHelp(cmd))
	return nil
}

func formatOverview() string {
	var out strings.Builder
	out.WriteString("vivarium runs coding agents in microVM sandboxes that vivarium.hcl declares.\n")
	out.WriteString("\nUsage:\n  vivarium COMMAND [FLAGS]\n")
	for _, group := range commandGroups() {
		out.WriteString("\n" + group.title + ":\n" + formatCommands(group.commands))
	}
	out.WriteString("\nTo begin, run `vivarium init` and then `vivarium shell`.\n")
	out.WriteString("For a command's flags and examples, run `vivarium help COMMAND`.\n")
	return out.String()
}

func formatCommands(commands []command) string {
	var out strings.Builder
	for _, cmd := range commands {
		fmt.Fprintf(&out, "  %-11s %s\n", cmd.lastWord(), cmd.summary)
	}
	return out.String()
}

func formatHelp(cmd command) string {
	var out strings.Builder
	out.WriteString(cmd.summary + ".\n")
	for paragraph := range strings.Lines(cmd.details) {
		out.WriteString("\n" + strings.Join(wrap(paragraph, helpWidth), "\n") + "\n")
	}

	out.WriteString("\nUsage:\n  " + strings.TrimSpace("vivarium "+cmd.name+" [FLAGS] "+cmd.args) + "\n")
	flags, _ := new(cli).flagsOf(cmd)
	if flags.HasFlags() {
		out.WriteString("\nFlags:\n" + formatFlags(flags))
	}
	if len(cmd.subcommands) > 0 {
		out.WriteString("\nCommands:\n" + formatCommands(cmd.subcommands))
	}
	if len(cmd.examples) > 0 {
		out.WriteString("\nExamples:\n  " + strings.Join(cmd.examples, "\n  ") + "\n")
	}
	return out.String()
}

// formatFlags returns the list of flags for a command's help. It is used instead of pflag's own list, which shows a
// boolean flag as "--json[=true|false]".
func formatFlags(flags *pflag.FlagSet) string {
	syntaxWidth := 0
	flags.VisitAll(func(flag *pflag.Flag) {
		syntaxWidth = max(syntaxWidth, len(flagSyntax(flag)))
	})
	margin := strings.Repeat(" ", 2+syntaxWidth+2) // two spaces on each side of the syntax

	var out strings.Builder
	flags.VisitAll(func(flag *pflag.Flag) {
		lines := wrap(flagDescription(flag), helpWidth-len(margin))
		fmt.Fprintf(&out, "  %-*s  %s\n", syntaxWidth, flagSyntax(flag), strings.Join(lines, "\n"+margin))
	})
	return out.String()
}

// flagSyntax returns a flag as it is typed, such as "-f, --file FILE".
func flagSyntax(flag *pflag.Flag) string {
	syntax := "    --" + flag.Name
	if flag.Shorthand != "" {
		syntax = "-" + flag.Shorthand + ", --" + flag.Name
	}
	if needsValue(flag) {
		valueName, _ := pflag.UnquoteUsage(flag)
		syntax += " " + valueName
	}
	return syntax
}

func flagDescription(flag *pflag.Flag) string {
	_, description := pflag.UnquoteUsage(flag)
	switch flag.DefValue {
	case "", "false", "0", "0s", "[]": // A zero value is not worth showing.
		return description
	default:
		return description + " (default " + flag.DefValue + ")"
	}
}

// wrap breaks text between words into lines of at most width bytes. A longer word gets a line of its own.
func wrap(text string, width int) []string {
	var lines []string
	for word := range strings.FieldsSeq(text) {
		last := len(lines) - 1
		if last >= 0 && len(lines[last])+1+len(word) <= width {
			lines[last] += " " + word
		} else {
			lines = append(lines, word)
		}
	}
	return lines
}
