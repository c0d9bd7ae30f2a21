package gen

import (
	"maps"
	"path"
	"strings"

	"github.com/aymanbagabas/go-udiff"
)

// Diff returns the unified diff from one set of files to another, or "" if they
// are equal. Its headers name the files as lying in dir.
func Diff(dir string, from, to Files) string {
	both := Files{}
	maps.Copy(both, from)
	maps.Copy(both, to)
	var diff strings.Builder
	for _, name := range both.Paths() {
		label := func(side string, files Files) string {
			if _, ok := files[name]; !ok {
				return "/dev/null"
			}
			return path.Join(side, dir, name)
		}
		diff.WriteString(udiff.Unified(label("a", from), label("b", to), from[name], to[name]))
	}
	return diff.String()
}
