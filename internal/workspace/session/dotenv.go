package session

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file puts files into the guest's workspace in place of hidden files of the host, such as a .env file.

// PlaceReplacements puts files into the guest's workspace. files maps each path, relative to the workspace, to its
// content. The host's files at those paths are hidden from the guest, and do not change.
func (s *Session) PlaceReplacements(ctx context.Context, asUser transfer.ExecFunc, files map[string]string) error {
	workspace, _ := s.opts.Layout.Workspace()
	if workspace.Mode == config.Clone {
		return SendReplacements(ctx, asUser, workspace.Target, files)
	}
	// A live share may be read-only for the guest. So the host writes the files itself, into HiddenDir, which is the layer
	// that the file server shows at hidden paths.
	for name, content := range files {
		// Resolve only the directory. If the host's file is a symbolic link, the replacement takes the link's place.
		hostDir := hostfs.Resolve(filepath.Join(workspace.Source, filepath.Dir(name)))
		onHost := filepath.Join(hostDir, filepath.Base(name))
		path := filepath.Join(hostfs.Resolve(s.opts.Dir), HiddenDir, onHost)
		if err := replaceInLayer(path, content); err != nil {
			return fmt.Errorf("giving the guest its %s: %w", name, err)
		}
	}
	return nil
}

// replaceInLayer writes a file below [HiddenDir]. It replaces whatever the guest has put at path, even a directory.
func replaceInLayer(path, content string) error {
	dir, err := hostfs.MakeDir(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()

	name := filepath.Base(path)
	if info, err := dir.Lstat(name); err == nil && info.IsDir() {
		// The directory is moved aside first, because the guest may have made its content impossible to delete.
		aside := ".vivarium-" + rand.Text()
		if err := dir.Rename(name, aside); err != nil {
			return err
		}
		_ = dir.RemoveAll(aside)
	}
	return hostfs.Replace(dir, name, 0o644, strings.NewReader(content))
}

// SendReplacements is [Session.PlaceReplacements] for a copy of the workspace in the guest's directory dir.
func SendReplacements(ctx context.Context, exec transfer.ExecFunc, dir string, files map[string]string) error {
	// The old file is removed first, because it may be a hard link that other copies of the workspace share.
	const script = `mkdir -p "${1%/*}"; rm -rf "$1"; cat >"$1"`
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := exec.Script(ctx, strings.NewReader(files[name]), nil, script, dir+"/"+name); err != nil {
			return fmt.Errorf("giving the guest its %s: %w", name, err)
		}
	}
	return nil
}
