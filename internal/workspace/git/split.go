package git

import (
	"iter"
	"strconv"
	"strings"
)

// SplitPatch splits a patch that has no renames, and yields each file's name and its part of the patch. A file whose
// type has changed is yielded twice: as deleted, and as added.
func SplitPatch(patch string) iter.Seq2[string, string] {
	// A line of a file's content cannot be mistaken for this header, because in a patch each such line starts with a
	// space, "+" or "-".
	const header = "diff --git "
	return func(yield func(string, string) bool) {
		for rest := patch; strings.HasPrefix(rest, header); {
			end := len(rest)
			if next := strings.Index(rest, "\n"+header); next >= 0 {
				end = next + 1
			}
			names, _, _ := strings.Cut(rest[len(header):], "\n")
			if !yield(patchedFile(names), rest[:end]) {
				return
			}
			rest = rest[end:]
		}
	}
}

// patchedFile returns NAME from the "a/NAME b/NAME" of a patch's header. Git quotes an unusual name like a Go string.
func patchedFile(names string) string {
	name := names[:len(names)/2] // NAME may contain spaces, but both halves have the same length
	if unquoted, err := strconv.Unquote(name); err == nil {
		name = unquoted
	}
	return strings.TrimPrefix(name, "a/")
}
