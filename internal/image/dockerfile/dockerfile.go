// Package dockerfile finds out what a Dockerfile needs from the host: its base images, and the files of its context. It
// uses BuildKit's parser and executes nothing. Package imagebuild builds the Dockerfile in a guest.
package dockerfile

import (
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/moby/buildkit/frontend/dockerfile/command"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
)

// A File is a parsed Dockerfile.
type File struct {
	// Sources are the paths and patterns in the context that the build reads. "." stands for the whole context.
	Sources []string

	lines  []string
	stages []*stage
	// uses are the places where an instruction names an image. Stages that are not built are left out.
	uses []imageUse
}

const maxStages = 1000

// A stage is a FROM instruction and the instructions that follow it.
type stage struct {
	name         string
	instructions []*parser.Node
	visited      bool
}

// An imageUse is a place where an instruction names an image in a registry. word is the name as the Dockerfile writes
// it, and ref is that name with its arguments expanded.
type imageUse struct {
	ref, word   string
	instruction *parser.Node
}

func errorAt(instruction *parser.Node, format string, args ...any) error {
	return textfile.LineError{Line: instruction.StartLine, Message: fmt.Sprintf(format, args...)}
}

// Parse reads a Dockerfile for a build with the given arguments and target stage. An empty target means the last stage.
// Every error is a [textfile.LineError].
func Parse(text string, args map[string]string, target string) (*File, error) {
	parsed, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return nil, parseError(err)
	}

	a := &analysis{File: &File{lines: strings.SplitAfter(text, "\n")}, lexer: shell.NewLex(parsed.EscapeToken)}
	a.globals = []string{
		"TARGETOS=linux", "TARGETARCH=" + runtime.GOARCH, "TARGETPLATFORM=linux/" + runtime.GOARCH,
		"BUILDOS=linux", "BUILDARCH=" + runtime.GOARCH, "BUILDPLATFORM=linux/" + runtime.GOARCH,
	}
	for _, instruction := range parsed.AST.Children {
		if err := a.add(instruction, args); err != nil {
			return nil, err
		}
	}
	if len(a.stages) == 0 {
		return nil, textfile.LineError{Line: 1, Message: "It has no FROM instruction."}
	}

	targetIndex := len(a.stages) - 1
	if target != "" {
		targetIndex = a.stageNamed(target, len(a.stages))
	}
	if targetIndex < 0 {
		return nil, textfile.LineError{Line: 1, Message: fmt.Sprintf("It has no stage %q, which is the target.", target)}
	}
	return a.File, a.visit(targetIndex)
}

func parseError(err error) error {
	line := 1
	located, ok := errors.AsType[*parser.LocationError](err)
	if ok && len(located.Locations) > 0 && len(located.Locations[0]) > 0 {
		line = max(1, located.Locations[0][0].Start.Line)
	}
	return textfile.LineError{Line: line, Message: fmt.Sprintf("It cannot be parsed: %v.", err)}
}

// An analysis holds what [Parse] needs while it works.
type analysis struct {
	*File
	lexer *shell.Lex
	// globals are the NAME=VALUE entries of the arguments that a FROM instruction can use.
	globals []string
}

// add puts an instruction into its stage, or evaluates it if it comes before the first stage.
func (a *analysis) add(instruction *parser.Node, args map[string]string) error {
	keyword := strings.ToLower(instruction.Value)
	words := wordsOf(instruction)
	if _, isKnown := command.Commands[keyword]; !isKnown {
		var known []string
		for _, other := range slices.Sorted(maps.Keys(command.Commands)) {
			known = append(known, strings.ToUpper(other))
		}
		return errorAt(instruction, "%q is not an instruction. %s",
			instruction.Value, hint.Suggest(strings.ToUpper(keyword), known))
	}

	switch {
	case keyword == command.From && len(a.stages) == maxStages:
		return errorAt(instruction, "It has more than %d stages. Remove some.", maxStages)
	case keyword == command.From:
		isNamed := len(words) == 3 && strings.EqualFold(words[1], "as")
		if len(words) != 1 && !isNamed {
			return errorAt(instruction, "Write FROM IMAGE, or FROM IMAGE AS NAME.")
		}
		next := &stage{instructions: []*parser.Node{instruction}}
		if isNamed {
			next.name = words[2]
		}
		a.stages = append(a.stages, next)
	case len(a.stages) > 0:
		current := a.stages[len(a.stages)-1]
		current.instructions = append(current.instructions, instruction)
	case keyword == command.Arg:
		return a.declareGlobals(instruction, args)
	default:
		return errorAt(instruction, "Only ARG may come before the first FROM.")
	}
	return nil
}

func wordsOf(instruction *parser.Node) []string {
	var words []string
	for word := instruction.Next; word != nil; word = word.Next {
		words = append(words, word.Value)
	}
	return words
}

// The arguments before the first FROM are expanded on the host. These limits keep a few lines such as A=$A$A from using
// up the host's memory. The host needs the arguments only for image references, and references are short.
const (
	maxGlobals    = 1000
	maxWordLength = 512
)

// unusable stands in for a word that is too long or too complex to expand. It is not a valid image reference, so a FROM
// that uses it is refused.
const unusable = "(too long or too complex)"

// searchAndReplace matches the start of ${NAME/PATTERN/TEXT}, whose result can be far longer than its input.
var searchAndReplace = lazy.Regexp(`\$\{[^}:]*/`)

// declareGlobals evaluates an ARG instruction that comes before the first FROM. A value in args overrides the default.
func (a *analysis) declareGlobals(instruction *parser.Node, args map[string]string) error {
	for _, word := range wordsOf(instruction) {
		if len(a.globals) == maxGlobals {
			return errorAt(instruction, "It has too many arguments before the first FROM. Declare them in their stages.")
		}
		argName, defaultValue, hasDefault := strings.Cut(word, "=")
		value, err := a.expand(instruction, defaultValue)
		if err != nil {
			return err
		}
		given, isGiven := args[argName]
		if isGiven {
			value = given
		}
		if len(value) > maxWordLength {
			value = unusable
		}
		if isGiven || hasDefault {
			a.globals = append(a.globals, argName+"="+value)
		}
	}
	return nil
}

// expand substitutes the global arguments in word, and removes its quotes. The result may be [unusable].
func (a *analysis) expand(instruction *parser.Node, word string) (string, error) {
	if len(word) > maxWordLength || searchAndReplace().MatchString(word) {
		return unusable, nil
	}
	if !strings.ContainsAny(word, `$"'\`) {
		return word, nil
	}
	expanded, _, err := a.lexer.ProcessWord(word, shell.EnvsFromSlice(a.globals))
	if err != nil {
		return "", errorAt(instruction, "It cannot be parsed: %v.", err)
	}
	return expanded, nil
}

// stageNamed returns the index of the stage whose name or number is word, or -1. It searches only the first count
// stages.
func (a *analysis) stageNamed(word string, count int) int {
	for i, s := range a.stages[:count] {
		matchesName := s.name != "" && strings.EqualFold(s.name, word)
		if matchesName || word == strconv.Itoa(i) {
			return i
		}
	}
	return -1
}

// visit records what a stage needs, and visits the stages that it depends on.
func (a *analysis) visit(index int) error {
	current := a.stages[index]
	if current.visited {
		return nil
	}
	current.visited = true

	for _, instruction := range current.instructions {
		origins, sources := inputsOf(instruction)
		a.Sources = append(a.Sources, sources...)
		for _, word := range origins {
			if err := a.visitOrigin(instruction, word, index); err != nil {
				return err
			}
		}
	}
	return nil
}

// visitOrigin handles the operand of a FROM or of a --from flag, in the stage with the given index. If word names an
// earlier stage, visitOrigin visits that stage. Otherwise it records word as an image that the build needs.
func (a *analysis) visitOrigin(instruction *parser.Node, word string, index int) error {
	ref, err := a.expand(instruction, word)
	if err != nil {
		return err
	}
	if earlier := a.stageNamed(ref, index); earlier >= 0 {
		return a.visit(earlier)
	}
	if ref == "scratch" {
		return nil
	}
	if _, err := name.ParseReference(ref); err != nil {
		return errorAt(instruction, "%q is neither an image nor an earlier stage. Correct it, or set its argument.", ref)
	}
	a.uses = append(a.uses, imageUse{ref: ref, word: word, instruction: instruction})
	return nil
}

// inputsOf returns where an instruction takes files from. origins are the words that name stages or images, and sources
// are paths in the context.
func inputsOf(instruction *parser.Node) (origins, sources []string) {
	words := wordsOf(instruction)
	switch strings.ToLower(instruction.Value) {
	case command.From:
		return words[:1], nil // [analysis.add] has refused a FROM without an image.
	case command.Copy, command.Add:
		for _, flag := range instruction.Flags {
			if origin, ok := strings.CutPrefix(flag, "--from="); ok {
				return []string{origin}, nil // The paths are then in that origin, and not in the context.
			}
		}
		withoutDestination := words[:max(0, len(words)-1)]
		for _, word := range withoutDestination {
			sources = append(sources, contextPath(word))
		}
	case command.Run:
		for _, flag := range instruction.Flags {
			mount := mountOptions(flag)
			switch {
			case mount["from"] != "":
				origins = append(origins, mount["from"])
			case mount["type"] == "bind":
				sources = append(sources, contextPath(mount["source"]+mount["src"])) // two spellings of one option
			}
		}
	case command.Onbuild:
		// The instruction runs in a later stage that is based on this stage, and may read any file of the context there.
		sources = []string{"."}
	}
	return origins, sources
}

// contextPath returns the source of a COPY, an ADD or a mount unchanged. If the source is empty or needs expansion,
// which is left to the builder, contextPath returns "." for the whole context.
func contextPath(word string) string {
	if word == "" || strings.ContainsAny(word, `$"'\`) {
		return "."
	}
	return word
}

// mountOptions returns the options of a --mount flag, or nil for any other flag.
func mountOptions(flag string) map[string]string {
	list, isMount := strings.CutPrefix(flag, "--mount=")
	if !isMount {
		return nil
	}
	options := map[string]string{"type": "bind"}
	for option := range strings.SplitSeq(list, ",") {
		key, value, _ := strings.Cut(option, "=")
		options[strings.ToLower(key)] = value
	}
	return options
}

// Bases returns the references of the images that the build needs, sorted.
func (f *File) Bases() []string {
	var refs []string
	for _, use := range f.uses {
		refs = append(refs, use.ref)
	}
	slices.Sort(refs)
	return slices.Compact(refs)
}

// WithBases returns the Dockerfile's text with each base image replaced by its entry in replacements. Every instruction
// stays on its line.
func (f *File) WithBases(replacements map[string]string) string {
	lines := slices.Clone(f.lines)
	for _, use := range f.uses {
		// An image's name follows "from=" in a flag, and a blank in a FROM instruction.
		prefixes := []string{"from=", "From=", "FROM="}
		if strings.EqualFold(use.instruction.Value, command.From) {
			prefixes = []string{" ", "\t"}
		}
		instructionLines := lines[use.instruction.StartLine-1 : use.instruction.EndLine]
		replaceFirst(instructionLines, prefixes, use.word, replacements[use.ref])
	}
	return strings.Join(lines, "")
}

// replaceFirst replaces, in place, the first occurrence of word in lines that directly follows one of the prefixes.
func replaceFirst(lines, prefixes []string, word, replacement string) {
	for i, line := range lines {
		for _, prefix := range prefixes {
			if strings.Contains(line, prefix+word) {
				lines[i] = strings.Replace(line, prefix+word, prefix+replacement, 1)
				return
			}
		}
	}
}

// LineOf returns the number and text of the line on which a step of a stage starts. Steps and stages count from 1.
// The number is 0 if there is no such step.
func (f *File) LineOf(stageNumber, step int) (int, string) {
	if stageNumber < 1 || stageNumber > len(f.stages) {
		return 0, ""
	}
	instructions := f.stages[stageNumber-1].instructions
	if step < 1 || step > len(instructions) {
		return 0, ""
	}
	line := instructions[step-1].StartLine
	return line, strings.TrimRight(f.lines[line-1], "\r\n")
}
