package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

// Anything that vivarium prints may include text from a guest or from a cloned repository. Such text goes through
// package termtext, so that it cannot control the user's terminal.

// progress prints a message for the user on standard error.
//
// A message that starts with [termtext.BarPrefix] is a progress bar, which is drawn only on a terminal. The cursor then
// goes back to the start of the line, so that the next output replaces the bar.
func progress(message string) {
	const eraseLine = "\x1b[K"
	bar, isBar := strings.CutPrefix(message, termtext.BarPrefix)
	switch {
	case !isBar:
		fmt.Fprintln(os.Stderr, termtext.Block(message))
	case !isTerminal(os.Stderr): // the bar is dropped
	case strings.Contains(bar, "100%"): // a finished bar is erased
		fmt.Fprint(os.Stderr, eraseLine)
	default:
		fmt.Fprint(os.Stderr, eraseLine+termtext.Line(bar)+"\r")
	}
}

func progressf(format string, args ...any) { progress(fmt.Sprintf(format, args...)) }

// printError prints an error and its hint on standard error.
func printError(err error) { fmt.Fprint(os.Stderr, formatError(err)) }

func formatError(err error) string {
	if mistakes, ok := errors.AsType[*config.Error](err); ok {
		return mistakes.Error() + "\n"
	}
	// Later lines are indented, so that a guest's text cannot pass for a message of vivarium's.
	text := "vivarium: " + indent(termtext.Block(err.Error())) + "\n"
	if advice := hint.Of(err); advice != "" {
		text += "hint: " + termtext.Line(advice) + "\n"
	}
	return text
}

// indent indents every line of text but the first.
func indent(text string) string { return strings.ReplaceAll(text, "\n", "\n  ") }

func printJSON(result view.Result) error {
	encoded, err := json.MarshalIndent(result, "", "  ")
	if err != nil {
		return err
	}
	return printEncodedJSON(append(encoded, '\n'))
}

func printEncodedJSON(encoded []byte) error {
	_, err := fmt.Print(escapeControls(encoded))
	return err
}

// escapeControls escapes the characters that JSON allows in a string but that a terminal would obey.
func escapeControls(encoded []byte) string {
	var safe strings.Builder
	for _, r := range string(encoded) {
		isControl := r != '\n' && !unicode.IsGraphic(r)
		if isControl && r <= 0xffff { // A \u escape has only four digits.
			fmt.Fprintf(&safe, `\u%04x`, r)
		} else {
			safe.WriteRune(r)
		}
	}
	return safe.String()
}

// A jsonLinesWriter prints JSON safely on standard output. Each write must consist of whole lines.
type jsonLinesWriter struct{}

func (jsonLinesWriter) Write(lines []byte) (int, error) { return len(lines), printEncodedJSON(lines) }

// useColour follows https://no-color.org and https://force-color.org.
func useColour() bool {
	switch {
	case os.Getenv("NO_COLOR") != "":
		return false
	case os.Getenv("FORCE_COLOR") != "":
		return true
	default:
		return isTerminal(os.Stdout) && os.Getenv("TERM") != "dumb"
	}
}

func printDiff(diff string) {
	diff = termtext.Block(diff)
	if useColour() {
		diff = colourDiff(diff)
	}
	fmt.Print(diff)
}

func colourDiff(diff string) string {
	var out strings.Builder
	for line := range strings.Lines(diff) {
		if style := diffLineStyle(line); style != "" {
			line = style + strings.TrimSuffix(line, "\n") + "\x1b[0m\n"
		}
		out.WriteString(line)
	}
	return out.String()
}

// diffLineStyle returns the escape sequence that colours a line of a diff, or "" for a line of context.
func diffLineStyle(line string) string {
	switch {
	case strings.HasPrefix(line, "+++ "), strings.HasPrefix(line, "--- "):
		return "\x1b[1m" // bold
	case strings.HasPrefix(line, "+"):
		return "\x1b[32m" // green
	case strings.HasPrefix(line, "-"):
		return "\x1b[31m" // red
	case strings.HasPrefix(line, "@"):
		return "\x1b[36m" // cyan
	default:
		return ""
	}
}

// formatTable aligns rows of cells in columns. The caller has made the cells safe to print.
func formatTable(rows [][]string) string {
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(table, strings.Join(row, "\t")) // writing to a strings.Builder cannot fail
	}
	_ = table.Flush()
	return out.String()
}

// displayPath returns a host path as an absolute or a relative path, whichever is shorter. The result is safe to print.
func displayPath(path string) string {
	workingDir, _ := os.Getwd()
	relative, err := filepath.Rel(hostfs.Resolve(workingDir), path)
	if err == nil && len(relative) < len(path) {
		path = relative
	}
	return termtext.Line(path)
}

func shortCommit(id string) string { return id[:min(len(id), 12)] }

// formatForward returns a forward as "web localhost:33000 -> 3000".
func formatForward(f config.Forward) string {
	address := fmt.Sprintf("localhost:%d", f.Host)
	if f.Address.IsValid() {
		address = netip.AddrPortFrom(f.Address, f.Host).String()
	}
	return fmt.Sprintf("%s %s -> %d", f.Name, address, f.Guest)
}

// formatPlatform names an image, and also the backend unless the backend is QEMU, the default.
func formatPlatform(image config.Image, backend string) string {
	platform := fmt.Sprintf("%s image", image)
	if image.IsContainerImage() && image != config.DockerfileImage {
		platform = "image " + termtext.Line(string(image))
	}
	if backend == string(config.QEMU) {
		return platform
	}
	return platform + ", on " + backend
}

// mapSlice calls text on each item, and returns the results.
func mapSlice[T any](items []T, text func(T) string) []string {
	var texts []string
	for _, item := range items {
		texts = append(texts, text(item))
	}
	return texts
}
