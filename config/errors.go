package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"

	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A Diagnostic describes one mistake in a configuration.
type Diagnostic struct {
	// Summary names the mistake in a few words.
	Summary string `json:"summary"`
	// Detail explains the mistake, and says how to fix it.
	Detail string `json:"detail"`
	// File is the name of the file that has the mistake. It is empty if the mistake is not in a file, as with a value
	// for a variable that is not declared.
	File string `json:"file,omitempty"`
	// Line and Column give the position of the mistake in File. Both count from 1.
	Line   int `json:"line,omitempty"`
	Column int `json:"column,omitempty"`
	// Block is the header of the top-level block around the mistake.
	Block string `json:"block,omitempty"`
	// Snippet is the line of source, shortened if it is long.
	Snippet string `json:"snippet,omitempty"`
}

// An Error holds every mistake that was found in a configuration, sorted by file and position.
type Error struct {
	Diagnostics []Diagnostic
}

// Error renders the first hundred mistakes as text that is safe to print on a terminal.
func (e *Error) Error() string {
	const maxShown = 100

	var parts []string
	for _, d := range e.Diagnostics[:min(len(e.Diagnostics), maxShown)] {
		parts = append(parts, d.render())
	}
	if len(e.Diagnostics) > maxShown {
		parts = append(parts, fmt.Sprintf("... and %d more.", len(e.Diagnostics)-maxShown))
	}
	return strings.Join(parts, "\n\n")
}

// render returns the diagnostic as paragraphs of text, with control characters made harmless.
func (d Diagnostic) render() string {
	text := "Error: " + termtext.Line(d.Summary) + "\n\n"
	if d.File != "" {
		text += fmt.Sprintf("  on %s line %d", termtext.Line(d.File), d.Line)
		if d.Block != "" {
			text += ", in " + termtext.Line(d.Block)
		}
		text += fmt.Sprintf(":\n%4d: %s\n\n", d.Line, termtext.Block(d.Snippet))
	}
	return text + termtext.Block(d.Detail)
}

// A Problem is a mistake that is identified by its setting rather than by its line. It lets a caller report a mistake
// that is found after loading, such as a directory that does not exist. See [Sandbox.Report].
type Problem struct {
	// Setting is a dotted path within the sandbox, such as "memory" or "share.cache.source".
	// The path of a tool is "tools.NAME", even if an agent block lists the tool.
	Setting string
	// Summary names the mistake in a few words.
	Summary string
	// Detail explains the mistake, and says how to fix it.
	Detail string
}

// Report returns an [*Error] that shows each problem at the line of its setting. If the setting is not written in
// the file, the nearest enclosing block is shown. Report returns nil if there are no problems.
func (s *Sandbox) Report(problems ...Problem) error {
	return newError(s.locate(problems))
}

// origins maps the dotted path of each setting to the place where it was written.
type origins map[string]place

// sandboxBlock is the key in origins of the sandbox block itself, whose dotted path is empty.
const sandboxBlock = ""

// locate turns problems into diagnostics, each at the place of its setting or of the nearest enclosing block.
func (s *Sandbox) locate(problems []Problem) []Diagnostic {
	var found []Diagnostic
	for _, p := range problems {
		setting := p.Setting
		at, written := s.origins[setting]
		for !written && setting != sandboxBlock {
			setting = setting[:max(0, strings.LastIndexByte(setting, '.'))] // "a.b" becomes "a", and "a" becomes "".
			at, written = s.origins[setting]
		}
		found = append(found, at.diagnostic(p.Summary, p.Detail))
	}
	return found
}

// A place is a position in a source file. The zero value is for mistakes that are not in any file.
type place struct {
	source *source
	pos    hcl.Pos
}

func (p place) diagnostic(summary, detail string) Diagnostic {
	const maxDetailLength = 2000
	d := Diagnostic{Summary: summary, Detail: shorten(detail, maxDetailLength)}
	if p.source != nil {
		d.File = p.source.name
		d.Line = p.pos.Line
		d.Column = p.pos.Column
		d.Block = p.source.blockAt(p.pos)
		d.Snippet = p.source.lineAt(p.pos)
	}
	return d
}

func shorten(s string, maxLength int) string {
	if len(s) <= maxLength {
		return s
	}
	return strings.ToValidUTF8(s[:maxLength], "") + "..."
}

// newError returns an [*Error] with the diagnostics sorted and without duplicates, or nil if there are none.
func newError(found []Diagnostic) error {
	if len(found) == 0 {
		return nil
	}

	slices.SortFunc(found, func(a, b Diagnostic) int {
		return cmp.Or(
			cmp.Compare(a.File, b.File),
			cmp.Compare(a.Line, b.Line),
			cmp.Compare(a.Column, b.Column),
			cmp.Compare(a.Summary, b.Summary),
			cmp.Compare(a.Detail, b.Detail),
		)
	})
	return &Error{Diagnostics: slices.Compact(found)}
}

// A report collects the mistakes in a set of sources.
type report struct {
	sources map[string]*source
	found   []Diagnostic
}

func (r *report) place(at hcl.Range) place {
	return place{source: r.sources[at.Filename], pos: at.Start}
}

func (r *report) add(at hcl.Range, summary, detail string) {
	const maxDiagnostics = 1000
	if len(r.found) < maxDiagnostics {
		r.found = append(r.found, r.place(at).diagnostic(summary, detail))
	}
}

// addAll adds the diagnostics of the HCL library to the report.
func (r *report) addAll(diags hcl.Diagnostics) {
	for _, d := range diags {
		var at hcl.Range
		if d.Subject != nil {
			at = *d.Subject
		}
		r.add(at, d.Summary, d.Detail)
	}
}

// CompareByPosition is a comparison for [slices.SortFunc] that puts the sandboxes of one file in the order in which the
// file declares them.
func CompareByPosition(a, b *Sandbox) int {
	return cmp.Compare(a.origins[sandboxBlock].pos.Byte, b.origins[sandboxBlock].pos.Byte)
}
