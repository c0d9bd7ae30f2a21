package nix

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A Shell is a dev shell that has been built.
type Shell struct {
	// Path is a store path that depends, directly or indirectly, on everything that the shell needs.
	Path string
	// Env holds the environment variables that the shell exports.
	Env map[string]string
	// Store is the directory of the Nix store, and Names are the entries in Store that the shell needs.
	Store string
	Names []string
	// Registration is the output of `nix-store --dump-db`, which tells another Nix that those entries are valid.
	Registration string
}

// Nix captures a shell's environment by running a build. buildOnlyVariables are dropped from the result, because their
// values belong to that build and not to the shell.
var buildOnlyVariables = []string{
	"HOME", "LOGNAME", "USER", "UID", "TZ", "TERM", "SHELL", "SHLVL", "PWD", "OLDPWD", "_",
	"TEMP", "TEMPDIR", "TMP", "TMPDIR",
	"NIX_BUILD_TOP", "NIX_ENFORCE_PURITY", "NIX_LOG_FD", "NIX_REMOTE", "SSL_CERT_FILE", "NIX_SSL_CERT_FILE",
}

// ShellRoot returns the path of the GC root that keeps Nix's garbage collector from deleting a dev shell. dir and ref
// are as for [BuildShell].
func ShellRoot(dir, ref string) (string, error) {
	return hostfs.CacheDir("nix", "shell-"+hostfs.Key(dir, ref))
}

// BuildShell builds the shell that `nix develop ref` would enter in dir. It runs no shellHook, and does not let the
// flake change Nix's settings.
func BuildShell(ctx context.Context, dir, ref string, progress func(string)) (*Shell, error) {
	root, err := ShellRoot(dir, ref)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(root, 0o700); err != nil {
		return nil, err
	}

	profile := filepath.Join(root, "profile")
	progress("Building the dev shell with Nix")
	out, err := runIn(ctx, dir, progress,
		"print-dev-env", ref, "--json", "--profile", profile, "--option", "accept-flake-config", "false")
	if err != nil {
		return nil, err
	}
	env, err := parseShellEnv(out)
	if err != nil {
		return nil, err
	}

	built := hostfs.Resolve(profile)
	removeOldGenerations(profile, built)

	shell := &Shell{Path: built, Env: env, Store: filepath.Dir(built)}
	requisites, err := hostcmd.Run(ctx, "/", "nix-store", "--query", "--requisites", built)
	closure := strings.Fields(requisites)
	for _, path := range closure {
		shell.Names = append(shell.Names, filepath.Base(path))
	}
	if err != nil {
		return shell, err
	}

	shell.Registration, err = hostcmd.Run(ctx, "/", "nix-store", append([]string{"--dump-db"}, closure...)...)
	return shell, err
}

// parseShellEnv returns the exported string variables in the output of `nix print-dev-env --json`.
func parseShellEnv(out []byte) (map[string]string, error) {
	var described struct {
		Variables map[string]struct {
			Type  string
			Value json.RawMessage
		}
	}
	if err := json.Unmarshal(out, &described); err != nil {
		return nil, fmt.Errorf("reading the dev shell's environment: %w", err)
	}

	env := map[string]string{}
	for name, variable := range described.Variables {
		if variable.Type != "exported" || slices.Contains(buildOnlyVariables, name) {
			continue
		}
		var value string
		if err := json.Unmarshal(variable.Value, &value); err != nil {
			continue
		}
		env[name] = value
	}
	return env, nil
}

// removeOldGenerations removes the generations of a profile that do not lead to the store path current.
// Each generation is a GC root, and would keep an old shell in the store.
func removeOldGenerations(profile, current string) {
	generations, _ := filepath.Glob(profile + "-*-link")
	for _, link := range generations {
		if hostfs.Resolve(link) != current {
			_ = os.Remove(link)
		}
	}
}
