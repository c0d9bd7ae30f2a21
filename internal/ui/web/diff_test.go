package web

import (
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func describeSpans(spans []span) string {
	var out strings.Builder
	for _, s := range spans {
		if s.Class == "" {
			out.WriteString(s.Text)
		} else {
			fmt.Fprintf(&out, "<%s %s>", s.Class, s.Text)
		}
	}
	return out.String()
}

func TestRowsAreNumberedAndColoured(t *testing.T) {
	file := overview.FileDiff{Name: "a.go", Patch: `diff --git a/a.go b/a.go
old mode 100644
new mode 100755
--- a/a.go
+++ b/a.go
@@ -9,3 +20,3 @@
 /* a
--- b */ if
+++ c */ "d\"" 12
\ No newline at end of file
`}
	describe := func(skip, limit int) string {
		rows, hasMore := parseRows(file, skip, limit)
		var out strings.Builder
		for _, r := range rows {
			fmt.Fprintf(&out, "%s %d %d %s\n", r.Kind, r.Old, r.New, describeSpans(r.Spans))
		}
		return fmt.Sprint(out.String(), hasMore)
	}
	testenv.Equal(t, describe(1, 100), `note 0 0 new mode 100755
hunk 0 0 @@ -9,3 +20,3 @@
context 9 20 <comment /* a>
remove 10 0 <comment -- b */> <keyword if>
add 0 21 <comment ++ c */> <string "d\""> <number 12>
note 0 0  No newline at end of file
false`)
	testenv.Equal(t, describe(3, 1), "context 9 20 <comment /* a>\ntrue")
}

func TestAHeldFileWithAClippedLineIsNotWhole(t *testing.T) {
	for size, want := range map[int]bool{10: true, maxRowSize + 1: false} {
		var v diffView
		v.Total = 1
		v.Files = []fileView{v.newFileView(overview.FileDiff{Patch: "@@ -0,0 +1 @@\n+" + strings.Repeat(" ", size)}, 0)}
		testenv.Equal(t, fmt.Sprint(v.IsWhole()), fmt.Sprint(want))
	}
}

func TestColouringKeepsEveryCharacter(t *testing.T) {
	testenv.Check(t, func(t *rapid.T) {
		h := highlighter{syntax: syntaxOf(rapid.SampledFrom([]string{"a.go", "a.py", "a.html", "Makefile"}).Draw(t, "name"))}
		for _, line := range rapid.SliceOf(rapid.StringOf(rapid.RuneFrom([]rune(`/*"'\#<!->a1é→ `)))).Draw(t, "lines") {
			joined := ""
			for _, s := range h.split(line) {
				joined += s.Text
			}
			if joined != line {
				t.Fatalf("%q became %q", line, joined)
			}
		}
	})
}

func TestProseHasCodeButNoLinks(t *testing.T) {
	var got []string
	for _, block := range splitProse("Use `x`, **not** [y](http://y)\n```go\nif **a** {\n```\nDone") {
		got = append(got, describeSpans(block.Spans)+"|"+block.Code)
	}
	testenv.Equal(t, strings.Join(got, "\n"), "Use <code x>, <bold not> [y](http://y)|\n|if **a** {\nDone|")
}

func TestOnlyTheOutputOfASingleCallIsFolded(t *testing.T) {
	call := func(text string) task.Step { return task.Step{Kind: task.CommandStep, Text: text} }
	output := func(text string) task.Step { return task.Step{Kind: task.OutputStep, Text: text} }
	steps := []task.Step{call("a"), call("b"), output("A"), output("B"), call("c"), output("C")}
	var shown []string
	for _, folded := range foldSteps(steps) {
		if folded.Output != nil {
			folded.Text += "=" + folded.Output.Text
		}
		shown = append(shown, folded.Text)
	}
	testenv.Equal(t, strings.Join(shown, " "), "a b A B c=C")
}

func TestACodeFenceHidesOnlyTheNameOfALanguage(t *testing.T) {
	testenv.Equal(t, splitProse("```go\nx := 1\n```")[0].Code, "x := 1")
	testenv.Equal(t, splitProse("```rm -r build\nmake\n```")[0].Code, "rm -r build\nmake")
}

func TestPagingSkipsNoLineAfterAClippedLine(t *testing.T) {
	file := overview.FileDiff{Patch: "@@ -0,0 +1,4 @@\n+" + strings.Repeat("x", maxRowSize+1) + "\n+b\n+c\n+d\n"}
	const pageSize = 3
	var lineNumbers []int
	for _, skip := range []int{0, pageSize} {
		rows, _ := parseRows(file, skip, pageSize)
		for _, r := range rows {
			if r.Kind == "add" {
				lineNumbers = append(lineNumbers, r.New)
			}
		}
	}
	testenv.Equal(t, fmt.Sprint(lineNumbers), "[1 2 3 4]")
}
