package netrule

import (
	"errors"
	"net/url"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file normalizes the path of an HTTP request, and matches it against a pattern. If vivarium and the server read a
// path differently, the guest could bypass a rule, as with "/docs/../admin". So vivarium forwards the normalized path,
// and refuses a path that servers are known to read in different ways.

// encodedSlash is how a slash inside a segment appears in [Path.Strict].
const encodedSlash = "%2F"

// A Path is a normalized request path. It has no dot segment, and no empty segment except after a final slash.
type Path struct {
	// Escaped is the path to forward. Its segments are spelled as the client spelled them.
	Escaped string
	// Strict and Loose are the decoded path. They differ only if the path has an encoded slash, on whose meaning servers
	// disagree. In Strict, such a slash stays inside its segment. In Loose, it separates two segments.
	Strict, Loose string
}

var percentEscape = lazy.Regexp(`%[0-9A-Fa-f]{2}`)

// NormalizePath normalizes the escaped path of a request. The error says why the path is ambiguous.
func NormalizePath(escaped string) (Path, error) {
	rest, isAbsolute := strings.CutPrefix(escaped, "/")
	if !isAbsolute {
		return Path{}, errors.New("it does not start with a slash")
	}
	segments, err := removeDotSegments(strings.Split(rest, "/"))
	if err != nil {
		return Path{}, err
	}

	var strict, loose strings.Builder
	for _, segment := range segments {
		decoded, err := decodeSegment(segment)
		if err != nil {
			return Path{}, err
		}
		strict.WriteString("/" + strings.ReplaceAll(decoded, "/", encodedSlash))
		loose.WriteString("/" + decoded)
	}
	return Path{Escaped: "/" + strings.Join(segments, "/"), Strict: strict.String(), Loose: loose.String()}, nil
}

// removeDotSegments resolves "." and "..", and drops empty segments. If the path names a directory, the result ends
// with an empty segment.
func removeDotSegments(segments []string) ([]string, error) {
	var kept []string
	endsInName := true
	for _, segment := range segments {
		isName := segment != "" && segment != "." && segment != ".."
		endsInName = isName
		switch {
		case isName:
			kept = append(kept, segment)
		case segment == ".." && len(kept) == 0:
			return nil, errors.New("it leads above the root")
		case segment == "..":
			kept = kept[:len(kept)-1]
		}
	}
	if !endsInName {
		kept = append(kept, "")
	}
	return kept, nil
}

// decodeSegment decodes the percent escapes of one segment, unless the segment is ambiguous.
func decodeSegment(segment string) (string, error) {
	decoded, err := url.PathUnescape(segment)
	switch {
	case err != nil:
		return "", errors.New("it has a malformed escape")
	case percentEscape().MatchString(decoded):
		return "", errors.New("it is encoded twice")
	case !utf8.ValidString(decoded) || strings.ContainsFunc(decoded, unicode.IsControl):
		return "", errors.New("it has a control character, or is not UTF-8")
	case strings.ContainsAny(decoded, `\;?#`): // Some servers end a segment, or the whole path, at each of these.
		return "", errors.New(`it has a backslash, a semicolon, or an encoded "?" or "#"`)
	}

	if decoded == "" {
		return "", nil // This is the empty segment after a final slash.
	}
	// Decoding can reveal more segments, as "..%2Fadmin" does.
	for part := range strings.SplitSeq(decoded, "/") {
		// Servers on Windows ignore the dots and spaces at the end of a name, so ".. " counts as a dot segment too.
		if strings.Trim(part, ". ") == "" {
			return "", errors.New("it has an encoded dot segment or empty segment")
		}
	}
	return decoded, nil
}

// anyPath is the pattern that matches every path.
const anyPath = "/**"

// A pathPattern matches normalized paths. In its text, "*" stands for any part of one segment, and a segment "**" for
// any number of segments.
type pathPattern struct {
	text          string
	strict, loose *regexp.Regexp
}

func parsePathPattern(text string, ignoreCase bool) (pathPattern, error) {
	if strings.ContainsAny(text, "?#") {
		return pathPattern{}, ParseError("A rule cannot match a query or a fragment. End it after the path.")
	}
	path, err := NormalizePath(text)
	if err != nil {
		return pathPattern{}, parseErrorf("No request could match this path, because %v.", err)
	}
	for segment := range strings.SplitSeq(path.Strict, "/") {
		if segment != "**" && strings.Contains(segment, "**") {
			return pathPattern{}, ParseError(`Put "**" between slashes, as in "/docs/**". Within a segment, use "*".`)
		}
	}
	return pathPattern{
		text:   path.Escaped,
		strict: compilePattern(path.Strict, ignoreCase),
		loose:  compilePattern(path.Loose, ignoreCase),
	}, nil
}

// wildcards turns "/**" and "*", as [regexp.QuoteMeta] has escaped them, into regular expressions.
var wildcards = strings.NewReplacer(`/\*\*`, `(/.*)?`, `\*`, `[^/]*`)

func compilePattern(decoded string, ignoreCase bool) *regexp.Regexp {
	expression := "^" + wildcards.Replace(regexp.QuoteMeta(decoded)) + "$"
	if ignoreCase {
		expression = "(?i)" + expression
	}
	return regexp.MustCompile(expression)
}

// matches reports whether the pattern matches a path, whichever way the server reads an encoded slash.
func (p pathPattern) matches(path Path) bool {
	return p.strict.MatchString(path.Strict) && p.loose.MatchString(path.Loose)
}
