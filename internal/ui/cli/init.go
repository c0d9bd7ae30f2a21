package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/scaffold"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

var initCommand = command{
	name:    "init",
	summary: "Create a vivarium.hcl and a vivarium.lock for this directory",
	details: "init looks at the files in the directory to choose the sandbox's tools and settings. " +
		"It never overwrites a file.",
	examples: []string{"vivarium init"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		flags.StringVarP(&c.file, "file", "f", "", "write `FILE` instead of ./vivarium.hcl")
		return func(ctx context.Context, _ []string) error { return initProject(ctx, cmp.Or(c.file, config.FileName)) }
	},
}

func initProject(ctx context.Context, path string) error {
	canonical, err := config.Canonical(path)
	if err != nil {
		return err
	}
	projectDir := filepath.Dir(canonical)
	// createConfig runs commands from PATH to choose the settings. It must not run a binary that came with the project.
	if err := hostcmd.DropFromPath(projectDir); err != nil {
		return err
	}

	if err := createConfig(ctx, path, projectDir); err != nil {
		return err
	}
	if err := createLock(projectDir); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	fmt.Printf("Wrote %s. Next, run `vivarium plan` and then `vivarium shell`.\n", termtext.Line(path))
	return nil
}

// createConfig writes a new vivarium.hcl. It leaves no partial file behind.
func createConfig(ctx context.Context, path, projectDir string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if errors.Is(err, fs.ErrExist) {
		return hint.Wrap(fmt.Errorf("%s exists already", path), "edit it, or delete it first")
	}
	if err != nil {
		return err
	}

	_, writeErr := file.WriteString(scaffold.FirstFile(ctx, projectDir))
	closeErr := file.Close()
	if writeErr != nil || closeErr != nil {
		return errors.Join(writeErr, closeErr, os.Remove(path))
	}
	return nil
}

// createLock writes vivarium.lock, unless the project already has a lock file.
func createLock(projectDir string) error {
	path := filepath.Join(projectDir, config.LockFileName)
	_, err := os.Lstat(path)
	mayExist := !errors.Is(err, fs.ErrNotExist)
	if mayExist {
		return nil
	}
	if err := os.WriteFile(path, config.BuiltinPins().LockText(), 0o666); err != nil {
		// A full disk can leave half a lock file, which would break every command.
		return errors.Join(err, os.RemoveAll(path))
	}
	return nil
}
