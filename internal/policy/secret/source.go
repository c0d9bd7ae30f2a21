package secret

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// orAnotherSource ends the hint of an error about a missing or empty source.
const orAnotherSource = ", or give another source in " + config.LocalFileName

// Path returns the resolved path of a source's file, or "" if the source is not a file.
func Path(sandbox *config.Sandbox, source config.Source) string {
	if source.File == "" {
		return ""
	}
	path, err := sandbox.HostPath(source.File)
	if err != nil {
		return source.File
	}
	return hostfs.Resolve(path)
}

// Describe names a source in words for the user. The text is part of the user's stored approvals, so a change of
// wording would make every user approve again.
func Describe(sandbox *config.Sandbox, source config.Source) string {
	switch {
	case source.Env != "":
		return "the variable " + source.Env
	case source.File != "":
		return "the file " + Path(sandbox, source)
	}
	return fmt.Sprintf("the output of %q", source.Command)
}

// CheckSource returns an error if a source's variable, file or command does not exist.
func CheckSource(sandbox *config.Sandbox, source config.Source) error {
	_, isSet := os.LookupEnv(source.Env)
	switch {
	case source.Env != "" && !isSet:
		return hint.Wrap(errors.New(Describe(sandbox, source)+" is not set"), "export it"+orAnotherSource)
	case source.File != "":
		_, err := os.Stat(Path(sandbox, source))
		return hint.Wrap(err, "put the secret there"+orAnotherSource)
	case len(source.Command) > 0:
		_, err := BinaryOf(sandbox, source)
		return err
	}
	return nil
}

// BinaryOf returns the path of the binary that a source's command runs. The source must have a command.
func BinaryOf(sandbox *config.Sandbox, source config.Source) (string, error) {
	if strings.ContainsRune(source.Command[0], filepath.Separator) {
		return sandbox.HostPath(source.Command[0])
	}
	return hostcmd.Find(source.Command[0])
}

// fetch returns the raw value of a source.
func fetch(ctx context.Context, sandbox *config.Sandbox, source config.Source) ([]byte, error) {
	if err := CheckSource(sandbox, source); err != nil {
		return nil, err
	}

	switch {
	case source.Env != "":
		return []byte(os.Getenv(source.Env)), nil
	case source.File != "":
		return readFile(Path(sandbox, source))
	}
	return runCommand(ctx, sandbox, source)
}

// readFile reads a secret's file. It stops one byte after [maxSize], which is enough to tell that the file is too big.
func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxSize+1))
}

// runCommand runs a source's command and returns its standard output.
func runCommand(ctx context.Context, sandbox *config.Sandbox, source config.Source) ([]byte, error) {
	binary, err := BinaryOf(sandbox, source)
	if err != nil {
		return nil, err
	}

	dir := cmp.Or(sandbox.CommandDir, sandbox.Dir)
	cmd := hostcmd.Command(ctx, dir, binary, source.Command[1:]...)
	// Standard error goes straight to the user, who may have to answer a prompt, and never into a log.
	cmd.Stderr = os.Stderr

	value, err := cmd.Output()
	if err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return nil, hint.Wrap(fmt.Errorf("%q failed: %w", source.Command, err), "run it yourself to see why")
	}
	return value, nil
}
