package manager

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// archiveDotfiles adds an agent's dotfiles to an archive. They are the files that the agent's "files" setting names, in
// the user's home directory on the host. The user's own logins and conversations are left out, even if they are in a
// directory that the setting names.
func archiveDotfiles(archive transfer.Archive, sandbox *config.Sandbox, agent config.Agent) error {
	privatePaths := driver.PrivatePaths()
	isPrivate := func(name string) bool {
		return slices.ContainsFunc(privatePaths, func(private string) bool {
			return hostfs.Within("/"+name, "/"+private)
		})
	}

	for _, dotfile := range trust.FindDotfiles(agent.Files) {
		if err := checkApproved(sandbox, dotfile.Name, dotfile.Source); err != nil {
			return err
		}
		// A missing file is no error: a whole team shares the "files" setting, and not every user has every file.
		err := archiveDotfile(archive, dotfile.Name, dotfile.Source, isPrivate)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// checkApproved returns an error unless the user has approved reading source, the path to which ~/name resolves. The
// check is needed because a symbolic link may have been made or changed since the approval.
func checkApproved(sandbox *config.Sandbox, name, source string) error {
	configPath := filepath.Join(sandbox.Dir, sandbox.File)
	pending, err := trust.Pending(configPath, []trust.Grant{{Kind: trust.Read, Subject: source}})
	if err != nil {
		return err
	}
	if len(pending) > 0 {
		return hint.Wrap(fmt.Errorf("~/%s leads to %s, which is not approved", name, source), "run `vivarium trust`")
	}
	return nil
}

// archiveDotfile adds the host's file or directory at source to an archive, under the given name. It leaves out
// symbolic links, and the entries for which isPrivate returns true. isPrivate is given each entry's name in the
// archive.
func archiveDotfile(archive transfer.Archive, name, source string, isPrivate func(name string) bool) error {
	parent, err := hostfs.OpenDir(filepath.Dir(source))
	if err != nil {
		return err
	}
	defer parent.Close()
	if isPrivate(name) {
		return nil
	}

	base := filepath.Base(source)
	skip := func(entry string, mode fs.FileMode) bool { // entry is relative to parent, and so starts with base.
		nameInArchive := path.Join(name, strings.TrimPrefix(entry, base))
		return mode.Type() == fs.ModeSymlink || isPrivate(nameInArchive)
	}
	return archive.Tree(name, parent, base, skip)
}
