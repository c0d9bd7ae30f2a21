package project

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/configedit"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// Approvals returns the client through which the user allows or denies the connections of a sandbox's running machines.
func Approvals(dir state.Dir) approval.Client {
	return approval.Client{Dir: dir.Path(state.ApprovalsDir)}
}

// SaveAllowed adds an entry, which must be in canonical form, to the allow list of the selected sandbox. With local, it
// changes vivarium.local.hcl instead of vivarium.hcl. It returns the path of the file that it has changed, or "" if the
// sandbox's list had the entry already.
func (p *Project) SaveAllowed(entry string, local bool) (string, error) {
	sandbox, err := p.Sandbox()
	if err != nil {
		return "", err
	}
	if sandbox.Network.Mode != config.Allowlist {
		return "", hint.Wrap(fmt.Errorf("sandbox %q has no allowlist", sandbox.Name),
			"to get one, write `allow = []` in its network block")
	}
	if slices.Contains(sandbox.Network.Allow, entry) {
		return "", nil
	}

	path := p.Path
	var inherited []string
	if local { // A list in the local file replaces the main file's list, so it must start with the same entries.
		path = filepath.Join(filepath.Dir(p.Path), config.LocalFileName)
		inherited = sandbox.Network.Allow
	}
	original, formatted, err := config.Format(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) { // The local file may not exist yet.
		return "", err
	}
	edited, err := configedit.AddAllowed(formatted, sandbox.Name, entry, inherited)
	if err != nil {
		return "", err
	}
	if err := hostfs.Rewrite(path, edited); err != nil {
		return "", err
	}

	// If the edited file does not load, undo the edit. That can happen if the list is an expression whose value is null.
	saved, err := p.Sandbox()
	if err != nil {
		err = hint.Wrap(fmt.Errorf("%s cannot be extended: %w", filepath.Base(path), err), "add the entry by hand")
		return "", errors.Join(err, hostfs.Rewrite(path, original))
	}
	if !slices.Contains(saved.Network.Allow, entry) {
		p.Progress("warning: " + config.LocalFileName + " has its own allow list, " +
			"so the saved entry has no effect for you\n" +
			"hint: to add it there too, use --local")
	}
	return path, nil
}
