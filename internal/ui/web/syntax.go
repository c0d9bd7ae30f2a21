package web

import (
	"path"
	"slices"
	"strings"
	"unicode"
)

// This file colours the lines of a diff. It knows only comments, strings, numbers and common keywords. A full library
// would register hundreds of languages each time that any vivarium command starts.

// A span is a run of text with one style. Class is "" for plain text.
type span struct{ Class, Text string }

// A syntax says how a family of languages writes comments and strings.
type syntax struct {
	lineComment           string
	blockOpen, blockClose string
	quotes                string
}

// syntaxOf returns the syntax of a file, or nil if the file is not known to be code.
func syntaxOf(name string) *syntax {
	extension := strings.ToLower(path.Ext(name))
	if extension == "" {
		extension = strings.ToLower(path.Base(name)) // for files such as Makefile
	}
	isAmong := func(list string) bool { return slices.Contains(strings.Fields(list), extension) }
	switch {
	case isAmong(".go .js .jsx .mjs .cjs .ts .tsx .c .h .cc .cpp .hpp .java .kt .cs .swift .php .dart .proto .json .zig"):
		return &syntax{lineComment: "//", blockOpen: "/*", blockClose: "*/", quotes: "\"'`"}
	case isAmong(".rs .scala"): // A single quote need not start a string here, as in Rust's lifetime 'a.
		return &syntax{lineComment: "//", blockOpen: "/*", blockClose: "*/", quotes: `"`}
	case isAmong(".css .scss"):
		return &syntax{blockOpen: "/*", blockClose: "*/", quotes: `"'`}
	case isAmong(".py .pyi"):
		return &syntax{lineComment: "#", blockOpen: `"""`, blockClose: `"""`, quotes: `"'`}
	case isAmong(".sh .bash .zsh .envrc .rb .pl .r .ex .exs .yml .yaml .toml .hcl .tf .nix .mk makefile dockerfile"):
		return &syntax{lineComment: "#", quotes: `"'`}
	case isAmong(".sql .lua .hs"):
		return &syntax{lineComment: "--", quotes: `"'`}
	case isAmong(".html .xml .svg .vue .svelte"):
		return &syntax{blockOpen: "<!--", blockClose: "-->", quotes: `"`}
	}
	return nil
}

// keywords has a space on both sides of each word, so that a search for " word " matches only whole words.
const keywords = " and as async await break case catch chan class const continue def default defer do done elif else " +
	"end enum esac except export extends false False fi finally fn for from func function go if impl implements import " +
	"in interface is lambda let loop match mod mut namespace new nil None not null or package private protected pub " +
	"public raise range return select self static struct switch then this throw trait true True try type undefined use " +
	"var void while with yield "

// A highlighter colours the consecutive lines of one side of a hunk.
type highlighter struct {
	*syntax
	// inBlock means that the text so far has ended inside a block comment.
	inBlock bool
}

// split divides a line into spans, whose texts together are the line.
func (h *highlighter) split(line string) []span {
	const maxLength = 500
	if h.syntax == nil || len(line) > maxLength {
		return []span{{Text: line}}
	}
	var spans []span
	for line != "" {
		class, length := h.next(line)
		if last := len(spans) - 1; last >= 0 && spans[last].Class == class {
			spans[last].Text += line[:length]
		} else {
			spans = append(spans, span{Class: class, Text: line[:length]})
		}
		line = line[length:]
	}
	return spans
}

// next returns the class and the length of the token at the start of rest, which is not empty.
func (h *highlighter) next(rest string) (class string, length int) {
	switch {
	case h.inBlock:
		comment, _, isClosed := strings.Cut(rest, h.blockClose)
		if !isClosed {
			return "comment", len(rest)
		}
		h.inBlock = false
		return "comment", len(comment) + len(h.blockClose)
	case h.blockOpen != "" && strings.HasPrefix(rest, h.blockOpen):
		h.inBlock = true
		return "comment", len(h.blockOpen)
	case h.lineComment != "" && strings.HasPrefix(rest, h.lineComment):
		return "comment", len(rest)
	case strings.IndexByte(h.quotes, rest[0]) >= 0:
		return "string", lengthOfString(rest)
	}

	isSeparator := func(r rune) bool { return r != '_' && !unicode.IsLetter(r) && !unicode.IsDigit(r) }
	length = strings.IndexFunc(rest+" ", isSeparator) // The added space ends a word at the end of the line.
	switch {
	case length == 0: // rest starts with a separator.
		return "", 1
	case '0' <= rest[0] && rest[0] <= '9':
		return "number", length
	case strings.Contains(keywords, " "+rest[:length]+" "):
		return "keyword", length
	}
	return "", length
}

// lengthOfString returns the length of the quoted string at the start of rest. An unclosed string runs to the end of
// the line.
func lengthOfString(rest string) int {
	for i := 1; i < len(rest); i++ {
		switch rest[i] {
		case '\\':
			i++
		case rest[0]: // the closing quote
			return i + 1
		}
	}
	return len(rest)
}
