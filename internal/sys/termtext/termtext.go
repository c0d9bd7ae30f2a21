// Package termtext makes untrusted text safe to show. It escapes what a terminal would act on, quotes text for shells
// and spreadsheets, and shortens a command's output for use in messages.
package termtext

import (
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Line escapes everything in s that a terminal would act on rather than show, including line breaks.
func Line(s string) string { return escape(s, "") }

// Block is like [Line], but keeps line feeds and tabs.
func Block(s string) string { return escape(s, "\n\t") }

// escape replaces invalid UTF-8 and non-graphic characters with Go escape sequences, except for the characters in keep.
func escape(s, keep string) string {
	var out strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		char := s[:size]
		s = s[size:]

		isInvalid := r == utf8.RuneError && size == 1
		isSafe := unicode.IsGraphic(r) || strings.ContainsRune(keep, r)
		if isSafe && !isInvalid {
			out.WriteString(char)
			continue
		}
		quoted := strconv.QuoteToASCII(char)
		out.WriteString(quoted[1 : len(quoted)-1]) // Drop the quotation marks.
	}
	return out.String()
}

// Summary returns the first line of s. If that line has more than maxLength characters, Summary shortens it and ends it
// with "...". maxLength must be at least 3.
func Summary(s string, maxLength int) string {
	const ellipsis = "..."

	line, _, _ := strings.Cut(strings.TrimSpace(s), "\n")
	line = strings.TrimSpace(line)
	runes := []rune(line)
	if len(runes) <= maxLength {
		return line
	}
	return strings.TrimSpace(string(runes[:maxLength-len(ellipsis)])) + ellipsis
}
