package web

import (
	"fmt"
	"html/template"
	"math"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// templateFuncs returns the functions that templates may call.
//
// html/template keeps hostile text from becoming markup. The functions "line", "text" and "plain" also make invisible
// characters visible, so that a right-to-left override, for example, cannot disguise a name or a line of code.
func templateFuncs() template.FuncMap {
	return template.FuncMap{
		"line":     termtext.Line,
		"text":     termtext.Block,
		"plain":    termtext.Plain,
		"prose":    splitProse,
		"title":    titleOf,
		"excerpt":  excerpt,
		"project":  func(config string) string { return termtext.Line(filepath.Base(filepath.Dir(config))) },
		"dir":      func(config string) string { return termtext.Line(filepath.Dir(config)) },
		"short":    func(commit string) string { return commit[:min(len(commit), 8)] },
		"ago":      func(t time.Time) string { return formatAge(time.Since(t)) },
		"clock":    func(t time.Time) string { return t.Local().Format("2 Jan, 15:04:05") },
		"count":    countOf,
		"number":   func(n int64) string { return formatQuantity(float64(n)) },
		"mib":      func(bytes uint64) string { return fmt.Sprint(bytes>>20, " MiB") },
		"cause":    func(c checkpoint.Checkpoint) string { return view.Cause(c, filepath.Base) },
		"cost":     formatCost,
		"runTime":  view.RunTime,
		"verdict":  view.Verdict,
		"noteOn":   view.NoteOn,
		"urlOf":    view.URLOf,
		"sentence": view.Sentence,
		"offerOf":  offerOf,
		"base":     filepath.Base,
		"join":     strings.Join,
	}
}

// titleOf returns the first line of a prompt, shortened if it is long.
func titleOf(prompt string) string {
	const maxLength = 100
	return termtext.Line(termtext.Summary(prompt, maxLength))
}

// excerpt returns the start of a text that may be long.
func excerpt(text string) string {
	const maxLength = 600
	if len(text) <= maxLength {
		return text
	}
	return strings.ToValidUTF8(text[:maxLength], "") + "…"
}

// countOf returns a number with a noun, such as "1 file" or "2 files".
func countOf(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// formatCost is like [view.Cost], but leaves out fractions of a cent unless the cost is small.
func formatCost(used task.Usage) string {
	const small = 0.1
	if used.Unpriced > 0 || used.USD < small {
		return view.Cost(used)
	}
	return fmt.Sprintf("$%.2f", used.USD)
}

func formatAge(age time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case age < time.Minute:
		return "just now"
	case age < time.Hour:
		return fmt.Sprintf("%d min ago", age/time.Minute)
	case age < day:
		return fmt.Sprintf("%d h ago", age/time.Hour)
	}
	return countOf(int(age/day), "day") + " ago"
}

// formatQuantity returns a number with about three digits, such as "0.25", "812" or "1.35M".
func formatQuantity(value float64) string {
	const roundsUpToThousand = 999.5
	suffix := ""
	for _, larger := range []string{"k", "M", "G"} {
		if value >= roundsUpToThousand {
			value /= 1000
			suffix = larger
		}
	}
	twoDecimals := math.Round(value*100) / 100
	threeDigits := strconv.FormatFloat(twoDecimals, 'g', 3, 64)
	// The format 'g' may use an exponent, so the number is parsed and formatted again without one.
	rounded, _ := strconv.ParseFloat(threeDigits, 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64) + suffix
}

// A proseBlock is some paragraphs of a message, or a block of code.
type proseBlock struct {
	Code  string
	Spans []span
}

// splitProse finds the Markdown code blocks, inline code and bold text in a message. It leaves all other Markdown as
// text, and so never makes a link or an image.
func splitProse(message string) []proseBlock {
	var blocks []proseBlock
	text := "\n" + termtext.Plain(message) // The added line break lets a fence on the first line match too.
	for i, part := range strings.Split(text, "\n```") {
		isCode := i%2 == 1 // The fences alternate between opening and closing a block.
		if isCode {
			blocks = append(blocks, proseBlock{Code: languageLine().ReplaceAllString(part, "")})
			continue
		}
		if part = strings.Trim(part, "\n"); part != "" {
			blocks = append(blocks, proseBlock{Spans: splitInline(part)})
		}
	}
	return blocks
}

func splitInline(text string) []span {
	const maxSpans = 500
	var spans []span
	for len(spans) < maxSpans {
		match := inlinePattern().FindStringIndex(text)
		if match == nil {
			break
		}
		start, end := match[0], match[1]
		marked := text[start:end]
		styled := span{Class: "bold", Text: strings.Trim(marked, "*")}
		if marked[0] == '`' {
			styled = span{Class: "code", Text: strings.Trim(marked, "`")}
		}
		spans = append(spans, span{Text: text[:start]}, styled)
		text = text[end:]
	}
	return append(spans, span{Text: text})
}

// languageLine matches the rest of the line that opens a block of code, if that is only the name of a language.
var languageLine = lazy.Regexp(`^[\w+#.-]{0,20}\n`)

// inlinePattern matches `code` and **bold** text within one line.
var inlinePattern = lazy.Regexp("`[^`\n]+`|\\*\\*[^*`\n]+\\*\\*")
