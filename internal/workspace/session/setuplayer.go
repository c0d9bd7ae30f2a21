package session

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"unicode/utf8"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file prepares the workspace of a guest whose disk will be cached once the setup has run.

// maxSetupOutputs limits the paths that a cached setup may add to a live workspace, because each start mounts them.
const maxSetupOutputs = 1000

// sendExtraFiles sends the [layout.Layout.SetupInputs] that the clone lacks, unless they are hidden.
func (s *Session) sendExtraFiles(ctx context.Context, asUser transfer.ExecFunc) error {
	if len(s.opts.Layout.SetupInputs) == 0 {
		return nil
	}
	cloned, err := s.clone.Paths(ctx)
	if err != nil {
		return err
	}
	source, err := os.OpenRoot(s.clone.Source)
	if err != nil {
		return err
	}
	defer source.Close()

	rules := s.scan(false).Rules()
	fill := func(archive transfer.Archive) error {
		for _, name := range s.opts.Layout.SetupInputs {
			onHost := filepath.Join(s.clone.Source, name)
			isBehindLink := hostfs.Resolve(filepath.Dir(onHost)) != filepath.Dir(onHost)
			if cloned[name] || isBehindLink || rules.At(onHost, pathrule.File).Class() == pathrule.Hidden {
				continue
			}
			s.extraFiles = append(s.extraFiles, name)
			if err := archive.File(name, source, name); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		return nil
	}
	return asUser.Send(ctx, fill, `cd "$1"; tar -xpf -`, clone.GuestDir)
}

// KeepOnlySetupOutput removes the clone from the guest's disk, but keeps the files that the setup has added to the
// clone. They are kept twice: in [proto.InheritedDir] for tasks, and in [proto.SetupOutputDir] for the workspace.
func (s *Session) KeepOnlySetupOutput(ctx context.Context, asRoot transfer.ExecFunc) error {
	hasOutput, err := s.CacheSetupOutput(ctx, asRoot)
	if err != nil {
		return err
	}
	if !hasOutput {
		return nil
	}
	// The output is in InheritedDir now. Copy it to SetupOutputDir with hard links, and then empty the clone.
	const script = `cd /; cp --archive --link "$1" "$2"; find "$3" -mindepth 1 -delete`
	return asRoot.Script(ctx, nil, nil, script, proto.InheritedDir, proto.SetupOutputDir, s.cloneOnDisk())
}

// cloneOnDisk returns the directory on the guest's disk that is mounted as the clone.
func (s *Session) cloneOnDisk() string { return proto.DiskDir + "/folders/" + s.clone.ID }

// SetupOutputs returns the topmost paths that [Session.KeepOnlySetupOutput] has kept.
func (s *Session) SetupOutputs() ([]string, error) {
	s.setupOutput.mu.Lock()
	defer s.setupOutput.mu.Unlock()
	outputs := slices.Sorted(maps.Keys(s.setupOutput.topmost.paths))
	if len(outputs) > maxSetupOutputs {
		err := fmt.Errorf("the setup has added files in more than %d places of the workspace, such as %q",
			maxSetupOutputs, outputs[0])
		return nil, hint.Wrap(err, `have git ignore the directory that holds them, or use workspace { mode = "clone" }`)
	}
	return outputs, nil
}

// topmostPaths collects the paths that the setup has added. If the setup has made a whole directory, only that
// directory is recorded: "web/node_modules/a/b.js" becomes "web/node_modules".
type topmostPaths struct {
	// sourceDirs has the directories that contain the user's own files.
	sourceDirs map[string]bool
	paths      map[string]bool
}

func newTopmostPaths(source map[string]bool) topmostPaths {
	sourceDirs := map[string]bool{".": true}
	for name := range source {
		for dir := path.Dir(name); !sourceDirs[dir]; dir = path.Dir(dir) {
			sourceDirs[dir] = true
		}
	}
	return topmostPaths{sourceDirs: sourceDirs, paths: map[string]bool{}}
}

// add records a path from the guest's listing. It keeps at most maxSetupOutputs+1 paths, which is enough to show that
// the limit was exceeded.
func (t topmostPaths) add(name string) {
	name = path.Clean(name)
	if !filepath.IsLocal(name) || t.sourceDirs[name] || len(t.paths) > maxSetupOutputs {
		return
	}
	for !t.sourceDirs[path.Dir(name)] { // This ends, because "." is always among the sourceDirs.
		name = path.Dir(name)
	}
	if utf8.ValidString(name) { // JSON can carry only valid UTF-8.
		t.paths[name] = true
	}
}
