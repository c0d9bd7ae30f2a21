//go:build linux

package checkpoint

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// A guest changes the files below top as a file server does. The property test of package fileserver uses the real
// server.
type guest struct {
	*testing.T
	*Recorder
	history Store
	top     string
	// refusals has the reason for each refused change.
	refusals []string
}

const mebibyte = 1 << 20

func newGuest(t *testing.T, limit int64, files map[string]string) *guest {
	t.Parallel()
	dir := t.TempDir()
	g := &guest{T: t, history: Store{Dir: dir + "/history"}, top: dir + "/project"}
	testenv.Must(t, os.Mkdir(g.top, 0o755))
	testenv.WriteFiles(t, g.top, files)
	g.boot(limit)
	return g
}

// boot gives the guest a new recorder, as a new machine has.
func (g *guest) boot(limit int64) {
	refused := func(_ string, reason error) { g.refusals = append(g.refusals, reason.Error()) }
	recorder, err := g.history.NewRecorder(RecorderOptions{Roots: []string{g.top}, Limit: limit, Refused: refused})
	testenv.Must(g, err)
	g.Cleanup(func() { _ = recorder.Close() })
	g.Recorder = recorder
}

func (g *guest) at(name string) string { return g.top + "/" + name }

func (g *guest) exec(label string) { testenv.Must(g, g.history.Mark(g.Context(), Exec, label)) }

func (g *guest) change(c Change, apply func() error) error {
	return g.Record(c, func(int64) { testenv.Must(g, apply()) })
}

// tryWrite creates or rewrites a file.
func (g *guest) tryWrite(name, content string) error {
	path := g.at(name)
	write := func() error { return os.WriteFile(path, []byte(content), 0o644) }
	file, err := os.Open(path)
	if err != nil {
		return g.change(Change{Op: Create, Path: path}, write)
	}
	defer file.Close()
	if err := g.change(Change{Op: Write, Path: path, File: file}, write); err != nil {
		return err
	}
	return g.change(Change{Op: EndWrites, Path: path, File: file, Time: time.Now()}, nil)
}

func (g *guest) write(name, content string) {
	g.Helper()
	testenv.Must(g, g.tryWrite(name, content))
}

func (g *guest) tryRemove(name string) error {
	return g.change(Change{Op: Remove, Path: g.at(name)}, func() error { return os.Remove(g.at(name)) })
}

func (g *guest) remove(name string) {
	g.Helper()
	testenv.Must(g, g.tryRemove(name))
}

func (g *guest) mkdir(name string) {
	testenv.Must(g, g.change(Change{Op: Create, Path: g.at(name)}, func() error { return os.Mkdir(g.at(name), 0o755) }))
}

func (g *guest) rename(from, to string) {
	c := Change{Op: Rename, Path: g.at(to), Other: g.at(from)}
	testenv.Must(g, g.change(c, func() error { return os.Rename(g.at(from), g.at(to)) }))
}

// hostWrites edits a file as the user does. The content must have a new length, since the clock may not have moved.
func (g *guest) hostWrites(name, content string) {
	testenv.Must(g, os.WriteFile(g.at(name), []byte(content), 0o644))
}

func (g *guest) complete(r Request) Request {
	r.Roots = []string{g.top}
	if r.Protection == nil {
		r.Protection = func(func(string) bool) Protection { return nothingIsProtected }
	}
	return r
}

func (g *guest) tryUndo(r Request) (Result, error) { return g.history.Undo(g.Context(), g.complete(r)) }

func (g *guest) undo(r Request) Result {
	g.Helper()
	result, err := g.tryUndo(r)
	testenv.Must(g, err)
	return result
}

func (g *guest) tryRedo(r Request) (Result, error) { return g.history.Redo(g.Context(), g.complete(r)) }

func (g *guest) redo() {
	g.Helper()
	_, err := g.tryRedo(Request{})
	testenv.Must(g, err)
}

// expect checks the regular files, which are written as "name=content", in order and with spaces between them.
func (g *guest) expect(want string) {
	g.Helper()
	testenv.Equal(g, strings.TrimSpace(testenv.Shell(g, g.top,
		`find . -type f -printf '%P\n' | sort | while read -r f; do printf '%s=%s ' "$f" "$(head -c 20 "$f")"; done`)), want)
}

func (g *guest) list() Listing {
	listing, err := g.history.List(g.Context())
	testenv.Must(g, err)
	return listing
}

// problems formats problems without the path of the project.
func (g *guest) problems(problems []Problem) string {
	var lines []string
	for _, p := range problems {
		lines = append(lines, strings.TrimPrefix(p.Path, g.top+"/")+": "+p.Why)
	}
	return strings.Join(lines, "\n")
}
