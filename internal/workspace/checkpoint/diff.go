package checkpoint

import (
	"context"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Diff says what the guest has changed since a checkpoint.
type Diff struct {
	Since   Checkpoint   `json:"checkpoint"`
	Changes []FileChange `json:"changes"`
	// Edited are the changed paths that the user has changed too. The patch includes the user's edits of them.
	Edited []Problem `json:"edited"`
	// Skipped are the changed paths whose earlier state cannot be shown.
	Skipped []Problem `json:"skipped"`
	// Patch is a unified diff of the files, apart from those in a .git directory. It ends after about 64 MiB.
	Patch string `json:"diff"`
}

// Diff compares the paths of a request with the checkpoint request.To. nameOf gives the name to show for each path.
// If nameOf returns "", the patch leaves that path out.
func (s Store) Diff(ctx context.Context, request Request, nameOf func(path string) string) (Diff, error) {
	// A diff is the plan of an undo, shown backwards and never carried out. An undo skips some protected paths, but a diff
	// writes nothing, and so can include them.
	request.Protection = func(func(string) bool) Protection { return nothingIsProtected }
	diff := Diff{Changes: []FileChange{}, Edited: []Problem{}, Skipped: []Problem{}}
	_, err := s.withHistory(ctx, func(store *openStore, h *history, t *tree) (Result, error) {
		p, err := store.planUndo(h, t, request)
		if err != nil {
			return Result{}, err
		}
		diff.Since = h.checkpoints[p.target].summary()
		diff.Skipped = append(diff.Skipped, p.skipped...)
		return Result{}, diff.addSteps(p, nameOf)
	})
	return diff, err
}

func (d *Diff) addSteps(p *plan, nameOf func(path string) string) error {
	const maxPatchSize = 64 << 20
	var patch strings.Builder
	for _, s := range p.activeSteps() {
		oldState, newState := s.want, s.have // An undo wants the state from the checkpoint.
		d.Changes = append(d.Changes, changeBetween(s.path, oldState, newState))
		if why := p.whyConflict(s); why != "" {
			d.Edited = append(d.Edited, Problem{Path: s.path, Why: why})
		}
		name := nameOf(s.path)
		if name == "" || strings.Contains(s.path, "/.git/") || patch.Len() > maxPatchSize {
			continue
		}

		oldContentPath := s.path
		if s.file != nil {
			oldContentPath = s.file.contentPath
		}
		oldFile, err := p.tree.readForPatch(oldContentPath, oldState)
		if err != nil {
			return err
		}
		newFile, err := p.tree.readForPatch(s.path, newState)
		if err != nil {
			return err
		}
		if oldFile != nil || newFile != nil {
			patch.WriteString(git.FormatPatch(name, oldFile, newFile, ""))
		}
	}
	d.Patch = patch.String()
	return nil
}

// readForPatch returns one side of a patch: a file in the state s, whose content is at contentPath. It returns nil for
// anything but a regular file or a symbolic link.
func (t *tree) readForPatch(contentPath string, s state) (*git.PatchFile, error) {
	if s.isSymlink() {
		return &git.PatchFile{Mode: fs.ModeSymlink, Size: s.Size, Text: s.data}, nil
	}
	if !s.isFile() {
		return nil, nil
	}

	result := &git.PatchFile{Mode: fs.FileMode(s.permissions()).Perm(), Size: s.Size}
	if s.Size > git.MaxPatchFileSize {
		return result, nil
	}
	file, err := t.openContent(contentPath, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, git.MaxPatchFileSize))
	result.Text = string(text)
	return result, err
}
