package manager

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/tidwall/pretty"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// PrivateHomePaths returns the paths in the guest user's home directory that a task's jail must hide:
// everything that belongs to some agent.
func (m *Manager) PrivateHomePaths() []string {
	paths := slices.Concat(driver.PrivatePaths(), driver.UnsharedPaths())
	for _, agent := range m.Sandbox().Agents {
		paths = append(paths, agent.Files...)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// A home is an agent's home directory in the guest. Its methods take paths that are relative to that directory.
type home struct {
	// exec runs a command as the same user, and in the same jail, as the agent.
	exec transfer.ExecFunc
}

// unpackInHomeScript unpacks the tar archive on its standard input into the home directory.
const unpackInHomeScript = `cd "$HOME"; tar -xf -`

// read returns the content of a file, which is empty if the file does not exist.
func (h home) read(ctx context.Context, name string) ([]byte, error) {
	const (
		maxSize = 32 << 20
		script  = `if [ -f "$HOME/$1" ]; then cat "$HOME/$1"; fi`
	)
	var content []byte
	receive := func(file io.Reader) error {
		var err error
		content, err = io.ReadAll(io.LimitReader(file, maxSize))
		return err
	}
	if err := h.exec.Receive(ctx, nil, receive, script, name); err != nil {
		return nil, err
	}
	return content, nil
}

// write replaces a file atomically.
func (h home) write(ctx context.Context, name string, content []byte) error {
	const script = `file=$HOME/$1; mkdir -p "${file%/*}"; umask 077; cat >"$file.new"; mv -f "$file.new" "$file"`
	return h.exec.Script(ctx, bytes.NewReader(content), nil, script, name)
}

// remove deletes a file, if it exists.
func (h home) remove(ctx context.Context, name string) error {
	return h.exec.Script(ctx, nil, nil, `rm -f "$HOME/$1"`, name)
}

// setUp copies the user's dotfiles for an agent into the home directory, and then adds the files and settings
// that the agent's plan needs.
func (h home) setUp(ctx context.Context, sandbox *config.Sandbox, agent config.Agent, plan driver.Plan) error {
	if err := h.copyFiles(ctx, sandbox, agent, plan); err != nil {
		return fmt.Errorf("copying the agent's files: %w", err)
	}
	if plan.Settings == "" {
		return nil
	}
	return h.mergeSettings(ctx, driver.For(agent.Kind).SettingsFile, plan.Settings)
}

func (h home) copyFiles(ctx context.Context, sandbox *config.Sandbox, agent config.Agent, plan driver.Plan) error {
	if len(agent.Files) == 0 && len(plan.Files) == 0 {
		return nil
	}
	fill := func(archive transfer.Archive) error {
		err := archiveDotfiles(archive, sandbox, agent)
		for name, content := range plan.Files {
			err = errors.Join(err, archive.Text(name, content))
		}
		return err
	}
	return h.exec.Send(ctx, fill, unpackInHomeScript)
}

// mergeSettings merges settings into a JSON file. It leaves the file alone if the file has the settings already.
func (h home) mergeSettings(ctx context.Context, name, settings string) error {
	content, err := h.read(ctx, name)
	if err != nil {
		return err
	}

	content = bytes.TrimPrefix(content, []byte("\ufeff")) // a byte order mark
	content = pretty.Spec(content)                        // removes comments, which people put in their settings files
	content = bytes.TrimSpace(content)
	if len(content) > 0 && !json.Valid(content) {
		return hint.Wrap(fmt.Errorf("the agent's ~/%s is not JSON", name), "correct it, or delete it")
	}

	merged, changed := mergeJSON(content, []byte(settings))
	if !changed {
		return nil
	}
	return h.write(ctx, name, pretty.Pretty(merged))
}

// mergeJSON merges two JSON objects recursively. If either value is not an object, overlay replaces base.
func mergeJSON(base, overlay json.RawMessage) (merged json.RawMessage, changed bool) {
	var fields, overlayFields map[string]json.RawMessage
	baseErr := json.Unmarshal(base, &fields)
	overlayErr := json.Unmarshal(overlay, &overlayFields)
	if baseErr != nil || overlayErr != nil || fields == nil {
		return overlay, !bytes.Equal(base, overlay)
	}

	for name, overlayValue := range overlayFields {
		value, fieldChanged := mergeJSON(fields[name], overlayValue)
		fields[name] = value
		changed = changed || fieldChanged
	}
	merged, _ = json.Marshal(fields) // every field is valid JSON already
	return merged, changed
}
