package pathrule

import (
	"errors"
	"path"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// A pattern is one parsed line of gitignore syntax.
type pattern struct {
	segments []segment
	// unanchored is true if the pattern may start to match at any depth.
	unanchored bool
	// negated is true if the line starts with "!".
	negated bool
	// dirsOnly is true if the line ends with "/".
	dirsOnly bool
}

// A segment is the part of a pattern between two slashes. It matches one name, except that "**" matches any number of
// names.
type segment struct {
	glob string
	// Every name that matches glob starts with prefix and ends with suffix, which are quicker to check than glob.
	prefix, suffix string
}

const (
	anyDepth  = "**"
	wildcards = `*?[]\`
)

// escaper escapes the special characters of gitignore syntax. A line feed cannot be escaped, so it becomes a wildcard.
var escaper = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`, " ", `\ `, "\n", "?")

// Literal escapes a path, so that the result is a gitignore pattern that matches the path.
func Literal(path string) string { return escaper.Replace(path) }

// CheckPattern returns an error that says what is wrong with a line of gitignore syntax, or nil if the line is valid.
func CheckPattern(line string) error {
	_, err := parsePattern(line)
	return err
}

func parsePattern(line string) (pattern, error) {
	var p pattern
	line, p.negated = strings.CutPrefix(line, "!")
	line, p.dirsOnly = strings.CutSuffix(line, "/")
	p.unanchored = !strings.Contains(line, "/")

	// "**/a/b" is stored as "a/b" and marked unanchored. In the patterns "**" and "/**/a", the "**" stays a segment.
	dropsLeadingAnyDepth := line != anyDepth && !strings.HasPrefix(line, "/**")

	for glob := range strings.SplitSeq(line, "/") {
		glob = strings.ReplaceAll(glob, "[!", "[^") // path.Match negates a class only with "^".
		if _, err := path.Match(glob, ""); err != nil {
			return p, errors.New(`it has an unclosed "[" or ends in "\"`)
		}
		switch {
		case glob == "..":
			return p, errors.New(`it has ".." in it, and a pattern stays within its share`)
		case glob == anyDepth && len(p.segments) == 0 && dropsLeadingAnyDepth:
			p.unanchored = true
		case glob != "" && glob != ".":
			p.segments = append(p.segments, newSegment(fold(glob)))
		}
	}

	if len(p.segments) == 0 {
		return p, errors.New("it names no file")
	}
	return p, nil
}

func newSegment(glob string) segment {
	first := strings.IndexAny(glob, wildcards)
	if first < 0 {
		return segment{glob: glob, prefix: glob}
	}
	last := strings.LastIndexAny(glob, wildcards)
	return segment{glob: glob, prefix: glob[:first], suffix: glob[last+1:]}
}

// matches reports whether the segment matches a name that has been passed through [fold].
func (s *segment) matches(name string) bool {
	isLiteral := len(s.prefix) == len(s.glob)
	if isLiteral {
		return name == s.glob
	}
	if !strings.HasPrefix(name, s.prefix) || !strings.HasSuffix(name, s.suffix) {
		return false
	}
	matched, _ := path.Match(s.glob, name) // parsePattern has checked the glob.
	return matched
}

// fold gives the same spelling to all the names that some file system treats as equal. Such names differ in case, in
// Unicode normal form, in invisible characters, or in trailing dots and spaces.
func fold(name string) string {
	if strings.ContainsFunc(name, func(r rune) bool { return r >= utf8.RuneSelf }) {
		name = strings.Map(dropInvisible, name)
		name = norm.NFD.String(name)
		name = cases.Fold().String(name)
		name = norm.NFC.String(name)
	}

	// Trim trailing dots and spaces, unless nothing would be left. Globs are folded too, so also keep an escaped
	// character, as in `a\.`, whose removal would leave a dangling backslash.
	trimmed := strings.TrimRight(name, ". ")
	if trimmed != "" && !strings.HasSuffix(trimmed, `\`) {
		name = trimmed
	}
	return strings.ToLower(name)
}

// dropInvisible is a mapping for [strings.Map] that removes invisible characters.
func dropInvisible(r rune) rune {
	if unicode.In(r, unicode.Cf, unicode.Variation_Selector, unicode.Other_Default_Ignorable_Code_Point) {
		return -1
	}
	return r
}
