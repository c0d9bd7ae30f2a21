package secret

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/joho/godotenv"
	"golang.org/x/net/http/httpguts"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
)

// This file gives the guest a .env file without the secrets in it.

// dummyValue replaces each value that is neither exposed nor a secret.
const dummyValue = "vivarium-dummy"

// An assignment is one key of a .env file.
type assignment struct {
	key, value string
	// text is the assignment as the file spells it, without a comment.
	text string
}

var validKey = lazy.Regexp(`^\w[\w.]*$`)

// dollarStandIn is a character from Unicode's private use area. It replaces "$" during parsing, so that godotenv
// expands no variables. An expansion could copy a secret into another value, and the programs that load .env files do
// not agree on how to expand.
const dollarStandIn = "\uE000"

// parseDotenv returns the assignments of a .env file, in order. Its errors never quote the file.
//
// The library godotenv returns only a map, which has no order, so parseDotenv gives it one assignment at a time. If
// godotenv cannot parse a line, a quote may still be open, so parseDotenv adds the next line and tries again.
func parseDotenv(text string) ([]assignment, error) {
	var assignments []assignment
	var pending strings.Builder
	var lineNumber int
	var firstLine int // the number of the first line in pending
	for line := range strings.Lines(text) {
		lineNumber++
		isInOpenQuote := pending.Len() > 0
		if !isInOpenQuote {
			firstLine = lineNumber
		}
		pending.WriteString(line)
		if isInOpenQuote && !strings.ContainsAny(line, `"'`) {
			// A line without a quotation mark cannot close the quote.
			continue
		}

		statement, parsed, err := parseStatement(pending.String())
		if err != nil {
			continue
		}
		if len(parsed) > 1 {
			return nil, malformedLineError(firstLine)
		}
		for key, value := range parsed { // There is one key, or none for a blank line or a comment.
			if !validKey().MatchString(key) {
				return nil, malformedLineError(firstLine)
			}
			value = strings.ReplaceAll(value, dollarStandIn, "$")
			assignments = append(assignments, assignment{key: key, value: value, text: statement})
		}
		pending.Reset()
	}
	if pending.Len() > 0 {
		return nil, malformedLineError(firstLine)
	}
	return assignments, nil
}

var commentStart = lazy.Regexp(`["'\s]#`)

// parseStatement parses the lines of one assignment, and returns those lines without the comment at their end. A "#"
// may be inside quotes, so parseStatement cuts the text at each "#" in turn, and keeps the first cut that parses.
func parseStatement(lines string) (statement string, parsed map[string]string, err error) {
	var hashOffsets []int
	for _, match := range commentStart().FindAllStringIndex(lines, -1) {
		hashOffsets = append(hashOffsets, match[1]-1) // The "#" is the last byte of the match.
	}
	for _, end := range append(hashOffsets, len(lines)) {
		statement = strings.TrimSpace(lines[:end]) + "\n"
		parsed, err = godotenv.Unmarshal(strings.ReplaceAll(statement, "$", dollarStandIn))
		if err == nil {
			break
		}
	}
	return statement, parsed, err
}

// swallowedAssignment matches a value that has a line such as KEY=VALUE, which is the sign of a quote that was left
// open.
var swallowedAssignment = lazy.Regexp(`\n\s*(export\s+)?[A-Z_][A-Z0-9_]*=[^=\n]`)

func malformedLineError(line int) error {
	return hint.Wrap(fmt.Errorf("line %d is not one KEY=VALUE", line),
		`name the key with letters, digits and "_", and put a value of several lines in quotes`)
}

// dotenvName returns the name under which [Values] holds the text of a .env file. No secret can have that name.
func dotenvName(dotenv config.Dotenv) string { return "dotenv:" + dotenv.Path }

// readDotenv returns the checked text of a .env file. The text is empty if there is no such file, as in a fresh clone.
func readDotenv(sandbox *config.Sandbox, dotenv config.Dotenv) ([]byte, error) {
	file := Path(sandbox, config.Source{File: dotenv.Path})
	info, err := os.Stat(file)
	if errors.Is(err, fs.ErrNotExist) {
		return []byte{}, nil
	}
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() || info.Size() > maxSize {
		return nil, hint.Wrap(errors.New("it is not a regular file of at most 64 KiB"), "check the block's path")
	}
	raw, err := readFile(file)
	if err != nil {
		return nil, err
	}

	text := textfile.Decode(raw)
	assignments, err := parseDotenv(string(text))
	if err != nil {
		return nil, err
	}
	for _, a := range assignments {
		// An unclosed quote makes the following keys part of the value. If the guest gets that value, those keys leak.
		if isExposed(dotenv, a.key) && swallowedAssignment().MatchString(a.text) {
			err := fmt.Errorf("the value of %s has an unclosed quote, so it includes the keys after it", a.key)
			return nil, hint.Wrap(err, "close the quote on the line where the value starts")
		}
		if dotenv.Secrets[a.key] != nil && !httpguts.ValidHeaderFieldValue(a.value) {
			err := fmt.Errorf("%s has several lines or a control character, so it cannot be an HTTP header", a.key)
			return nil, hint.Wrap(err, "take it out of the block's secrets")
		}
	}
	return text, nil
}

// assignmentsOf returns the assignments of a .env file that [Read] has read and checked.
func assignmentsOf(dotenv config.Dotenv, values Values) []assignment {
	assignments, _ := parseDotenv(string(values[dotenvName(dotenv)]))
	return assignments
}

func dotenvPlaceholder(sandbox *config.Sandbox, dotenv config.Dotenv, key string) string {
	return Placeholder(sandbox, dotenvName(dotenv)+":"+key)
}

// dotenvSwaps returns a Swap for each secret of a .env file. If a key is set twice, the last value counts.
func dotenvSwaps(sandbox *config.Sandbox, dotenv config.Dotenv, values Values) Swaps {
	byKey := map[string]string{}
	for _, a := range assignmentsOf(dotenv, values) {
		byKey[a.key] = a.value
	}

	var swaps Swaps
	for _, key := range slices.Sorted(maps.Keys(dotenv.Secrets)) {
		swaps = append(swaps, Swap{
			Placeholder: dotenvPlaceholder(sandbox, dotenv, key),
			Value:       byKey[key],
			Hosts:       netrule.ParseAll(dotenv.Secrets[key]),
		})
	}
	return swaps
}

// GuestDotenvs maps the path of each .env file that exists to the text that the guest gets in its place. The paths are
// relative to the workspace. The text has none of the file's comments, which often hold old secrets.
func GuestDotenvs(sandbox *config.Sandbox, values Values) map[string]string {
	files := map[string]string{}
	for _, dotenv := range sandbox.Dotenvs {
		if len(values[dotenvName(dotenv)]) == 0 {
			continue
		}
		var text strings.Builder
		for _, a := range assignmentsOf(dotenv, values) {
			text.WriteString(guestAssignment(sandbox, dotenv, a))
		}
		files[sandbox.PathInWorkspace(dotenv.Path)] = text.String()
	}
	return files
}

func isExposed(dotenv config.Dotenv, key string) bool {
	return slices.ContainsFunc(dotenv.Expose, func(pattern string) bool {
		matches, _ := path.Match(pattern, key) // The pattern has been validated.
		return matches
	})
}

func guestAssignment(sandbox *config.Sandbox, dotenv config.Dotenv, a assignment) string {
	switch {
	case a.value == "": // Apps take an empty value to mean that a feature is off.
		return a.key + "=\n"
	case dotenv.Secrets[a.key] != nil:
		return a.key + "=" + dotenvPlaceholder(sandbox, dotenv, a.key) + "\n"
	case isExposed(dotenv, a.key):
		return a.text
	}
	return a.key + "=" + dummyValue + "\n"
}

// DotenvWarnings returns a warning for each .env file that does not exist, and for each key that is listed as a secret
// but is missing from its .env file.
func DotenvWarnings(sandbox *config.Sandbox) []string {
	var warnings []string
	for _, dotenv := range sandbox.Dotenvs {
		text, err := readDotenv(sandbox, dotenv)
		if err != nil { // [Read] reports the error.
			continue
		}
		if len(text) == 0 {
			warnings = append(warnings, fmt.Sprintf("warning: %q is missing or empty, so the guest lacks it", dotenv.Path))
			continue
		}
		assignments, _ := parseDotenv(string(text))
		for _, key := range slices.Sorted(maps.Keys(dotenv.Secrets)) {
			if !slices.ContainsFunc(assignments, func(a assignment) bool { return a.key == key }) {
				warnings = append(warnings, fmt.Sprintf("warning: %q has no key %s", dotenv.Path, key))
			}
		}
	}
	return warnings
}
