package dockerfile

import (
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/command"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// WithArgs returns the text of a Dockerfile in which each stage has one more step, right after its FROM. That step
// declares the given NAME=VALUE arguments. The later steps get the arguments as environment variables, but the built
// image does not keep those variables.
func WithArgs(text string, args []string) (string, error) {
	parsed, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return "", err
	}
	lines := slices.Collect(strings.Lines(text))
	for _, instruction := range parsed.AST.Children {
		if strings.EqualFold(instruction.Value, command.From) {
			end := instruction.EndLine - 1 // An instruction may span lines, and the parser counts lines from 1.
			lines[end] = strings.TrimSuffix(lines[end], "\n") + "\nARG " + strings.Join(args, " ") + "\n"
		}
	}
	return strings.Join(lines, ""), nil
}
