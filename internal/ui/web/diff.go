package web

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/api"
)

// This file prepares a page of a diff for the template "diff".

const (
	filesPerPage = 15
	// A row is one line of a patch. A page of several files shows at most rowsPerFile rows of each, and a page of one file
	// shows at most rowsPerPage.
	rowsPerFile = 300
	rowsPerPage = 2000
	// maxRowSize keeps a file without line breaks from making a page too large to open.
	maxRowSize = 20 << 10
)

// A rowRequest has the query parameters that a diff's page takes in addition to those of [api.DiffRequest].
type rowRequest struct {
	// SkippedRows is how many rows to leave out at the start of a page that shows one file.
	SkippedRows int `query:"rows"`
	// ReviewedVersion is the version that the diff had when the user opened its first page. The diff can change while the
	// user pages through it, so every link carries this version. The user then cannot accept changes that they never saw.
	ReviewedVersion string `query:"version"`
}

// withPageSize returns a request for as many files as a page shows.
func withPageSize(request api.DiffRequest) api.DiffRequest {
	request.Limit = filesPerPage
	return request
}

// A diffView is a page of a diff.
type diffView struct {
	api.Diff
	Here location
	// ReviewedVersion is the version that this page sends when the user accepts, rejects or lands the changes. If the diff
	// has changed since the user opened its first page, it differs from Version, and the action fails.
	ReviewedVersion string
	Files           []fileView
	Tree            []*treeNode
	// Contains limits the page to the files whose names contain this text.
	Contains string
	// IsOneFile means that the user has opened a single file.
	IsOneFile bool
	// Previous and Next are the addresses of the neighbouring pages, or "".
	Previous, Next string
	// Commentable lets the user comment on lines.
	Commentable bool
}

type fileView struct {
	overview.FileDiff
	Rows []row
	// More is the address of a page that shows more of the file, or "".
	More string
	// IsIncomplete means that the file has more than the rows show.
	IsIncomplete bool
}

// A row is one line of a patch. Kind is "add", "remove", "context", "hunk", "note" or "clipped".
type row struct {
	Kind string
	// Old and New are the line's numbers before and after the change. Each is 0 if that side lacks the line.
	Old, New int
	Spans    []span
}

func newDiffView(diff api.Diff, request api.DiffRequest, rows rowRequest, here location) diffView {
	v := diffView{Diff: diff, Here: here, Contains: request.Contains, IsOneFile: request.File != ""}
	v.ReviewedVersion = cmp.Or(rows.ReviewedVersion, diff.Version)
	for _, file := range diff.Files {
		v.Files = append(v.Files, v.newFileView(file, rows.SkippedRows))
		v.Tree = addToTree(v.Tree, strings.Split(strings.TrimPrefix(file.Name, "/"), "/"), file)
	}
	if diff.NextCursor != "" {
		v.Next = v.addressWith("cursor", diff.NextCursor)
	}
	if diff.Offset > 0 {
		v.Previous = v.addressWith("cursor", api.CursorAt(max(0, diff.Offset-filesPerPage)))
	}
	return v
}

func (v diffView) newFileView(file overview.FileDiff, skippedRows int) fileView {
	limit := rowsPerPage
	if !v.IsOneFile {
		skippedRows = 0
		limit = rowsPerFile
	}
	shown := fileView{FileDiff: file}
	var hasMore bool
	shown.Rows, hasMore = parseRows(file, skippedRows, limit)
	hasClippedRow := slices.ContainsFunc(shown.Rows, func(r row) bool { return r.Kind == "clipped" })
	shown.IsIncomplete = hasMore || file.Clipped || hasClippedRow

	switch {
	case v.IsOneFile && hasMore:
		shown.More = v.addressWith("rows", strconv.Itoa(skippedRows+limit))
	case !v.IsOneFile && shown.IsIncomplete:
		shown.More = v.AddressOf(file)
	}
	return shown
}

// addressWith returns the address of another page of the same review. Its arguments are those of [location.With].
func (v diffView) addressWith(pairs ...string) string {
	return v.Here.With(append(pairs, "version", v.ReviewedVersion)...)
}

// AddressOfAllFiles returns the address of the review's first page.
func (v diffView) AddressOfAllFiles() string {
	return v.addressWith("file", "", "cursor", "", "contains", "", "rows", "")
}

// AddressOf returns the address of the page that shows only one file.
func (v diffView) AddressOf(file overview.FileDiff) string {
	return v.addressWith("file", file.ID, "cursor", "", "contains", "", "rows", "")
}

// IsWhole reports whether the page shows everything in the diff.
func (v diffView) IsWhole() bool {
	isIncomplete := func(file fileView) bool { return file.IsIncomplete }
	isFiltered := v.IsOneFile || v.Contains != ""
	return !isFiltered && len(v.Files) == v.Total && !slices.ContainsFunc(v.Files, isIncomplete)
}

// Position says which files the page shows, such as "16–30 of 2000".
func (v diffView) Position() string {
	return fmt.Sprintf("%d–%d of %d", v.Offset+1, v.Offset+len(v.Files), v.Total)
}

// parseRows returns at most limit rows of a file's patch, leaving out the first skip rows. A row of the kind
// "clipped" counts towards neither number, because it is not a line of the patch.
func parseRows(file overview.FileDiff, skip, limit int) (rows []row, hasMore bool) {
	var parser rowParser
	syntax := syntaxOf(file.Name)
	// The old and the new version are highlighted separately, because a block comment may be open in only one of them.
	oldSide, newSide := highlighter{syntax: syntax}, highlighter{syntax: syntax}

	for line := range strings.Lines(file.Patch) {
		r, text := parser.parse(strings.TrimSuffix(line, "\n"))
		switch {
		case r.Kind == "": // This header line is not shown.
			continue
		case skip > 0:
			skip--
			continue
		case limit == 0:
			return rows, true
		}
		limit--

		shown := termtext.Block(text[:min(len(text), maxRowSize)])
		switch r.Kind {
		case "remove":
			r.Spans = oldSide.split(shown)
		case "add":
			r.Spans = newSide.split(shown)
		case "context":
			r.Spans = newSide.split(shown)
			oldSide = newSide // A line of context is on both sides, so both go on from its state.
		default: // A hunk's header or a note is not code, and ends any block comment.
			r.Spans = []span{{Text: shown}}
			oldSide.inBlock, newSide.inBlock = false, false
		}
		rows = append(rows, r)
		if len(text) > maxRowSize {
			note := fmt.Sprintf("This line has %d more bytes, which only `vivarium diff` shows.", len(text)-maxRowSize)
			rows = append(rows, row{Kind: "clipped", Spans: []span{{Text: note}}})
		}
	}
	return rows, false
}

// A rowParser numbers the lines of one file's patch.
type rowParser struct {
	inHunk bool
	// nextOld and nextNew are the numbers of the next line on each side.
	nextOld, nextNew int
}

// parse returns the row for a line of the patch, and the row's text. The row has no Kind if the line is not shown.
func (p *rowParser) parse(line string) (row, string) {
	if header, isHunk := strings.CutPrefix(line, "@@ -"); isHunk {
		// The line looks like "@@ -12,7 +12,9 @@". Each range starts with the number of its first line.
		oldRange, newRange, _ := strings.Cut(header, " +")
		_, _ = fmt.Sscanf(oldRange, "%d", &p.nextOld) // git and go-udiff always write numbers here.
		_, _ = fmt.Sscanf(newRange, "%d", &p.nextNew)
		p.inHunk = true
		return row{Kind: "hunk"}, line
	}
	if strings.HasPrefix(line, "diff --git ") {
		p.inHunk = false
	}
	if !p.inHunk || line == "" {
		return parseHeaderLine(line), line
	}

	var r row
	switch line[0] {
	case '+':
		r = row{Kind: "add", New: p.nextNew}
		p.nextNew++
	case '-':
		r = row{Kind: "remove", Old: p.nextOld}
		p.nextOld++
	case ' ':
		r = row{Kind: "context", Old: p.nextOld, New: p.nextNew}
		p.nextOld++
		p.nextNew++
	default: // such as "\ No newline at end of file"
		r = row{Kind: "note"}
	}
	return r, line[1:]
}

// parseHeaderLine returns the row for a line outside any hunk. It hides the lines that only repeat what the page says
// above the file. It keeps the others, such as a note that the file is executable, is a link, or is not shown.
func parseHeaderLine(line string) row {
	startsWith := func(prefix string) bool { return strings.HasPrefix(line, prefix) }
	hidden := []string{"diff --git ", "index ", "--- ", "+++ ", "new file mode 100644", "deleted file mode 100644"}
	if line == "" || slices.ContainsFunc(hidden, startsWith) {
		return row{}
	}
	return row{Kind: "note"}
}

// A treeNode is a directory or a file in the tree beside a diff.
type treeNode struct {
	Name     string
	Children []*treeNode
	// File is nil for a directory.
	File *overview.FileDiff
}

// addToTree adds a file below nodes, and returns the updated nodes. names are the components of the file's path, of
// which there is at least one.
func addToTree(nodes []*treeNode, names []string, file overview.FileDiff) []*treeNode {
	const maxDepth = 8
	if len(names) > maxDepth {
		// The deepest components become a single node.
		tail := strings.Join(names[maxDepth-1:], "/")
		names = append(slices.Clone(names[:maxDepth-1]), tail)
	}
	if len(names) == 1 {
		return append(nodes, &treeNode{Name: names[0], File: &file})
	}
	i := slices.IndexFunc(nodes, func(node *treeNode) bool { return node.File == nil && node.Name == names[0] })
	if i < 0 {
		i = len(nodes)
		nodes = append(nodes, &treeNode{Name: names[0]})
	}
	nodes[i].Children = addToTree(nodes[i].Children, names[1:], file)
	return nodes
}
