// Package npmagent installs coding agents from npm into the host's cache.
//
// npm and the packages' install scripts run in a guest that sees none of the user's files. The host copies the result
// out of that guest, and never runs it.
package npmagent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/net/egress"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

const (
	// CacheName is the directory of the cache that holds the installed agents.
	CacheName = "agents"
	// MaxSize is the most that one installed agent may take up.
	MaxSize config.Size = 4 << 30
)

// An Agent is one version of a kind of agent.
type Agent struct {
	agentkind.Kind
	Version string
}

// String returns the agent as npm names it.
func (a Agent) String() string { return a.NPMPackage + "@" + a.Version }

// Dir returns the directory of the cache that holds the agent once it is installed.
func (a Agent) Dir() (string, error) { return hostfs.CacheDir(CacheName, a.Name+"-"+a.Version) }

// Find returns the resolved path of the agent's command in the cache, or "" if the agent is not installed.
func (a Agent) Find() string {
	dir, err := a.Dir()
	if err != nil {
		return ""
	}
	return a.commandIn(dir)
}

// commandIn returns the resolved path of the agent's command in prefix, a directory that `npm install --prefix` wrote.
// It returns "" if there is no such command. A guest ran npm, so the directory is untrusted: if the command is a
// symbolic link that leads out of the agent's package, it counts as missing.
func (a Agent) commandIn(prefix string) string {
	prefix = hostfs.Resolve(prefix)
	command := hostfs.Resolve(filepath.Join(prefix, "bin", a.Command))
	packageDir := filepath.Join(prefix, "lib/node_modules", a.NPMPackage)
	if !hostfs.Within(command, packageDir) || !hostcmd.IsExecutable(command) {
		return ""
	}
	return command
}

// installScript installs the package $2 from the registry $1. --engine-strict makes the installation fail if Node is
// too old for the agent, which would otherwise crash when it runs.
const installScript = `umask 022; cd; npm install --global --prefix "$HOME/prefix" --registry "$1" ` +
	`--engine-strict --no-fund --no-audit --no-update-notifier --loglevel=error "$2" >&2`

// InstallIn installs the agent in a guest, and copies the result to the new directory target on the host.
func (a Agent) InstallIn(ctx context.Context, guest transfer.ExecFunc, registry Registry, target string) error {
	if err := guest.Script(ctx, nil, nil, installScript, registry.String(), a.String()); err != nil {
		return err
	}
	copier := transfer.Copy{Exec: guest, All: true, Limit: int64(MaxSize)}
	if err := copier.Out(ctx, "~/prefix", target); err != nil {
		return err
	}
	if a.commandIn(target) == "" {
		return fmt.Errorf("the package has no command %q", a.Command)
	}
	return nil
}

// A Registry is the address of an npm registry.
type Registry struct{ *url.URL }

// UsersRegistry returns the registry that the user's own npm is configured with, without any credential.
func UsersRegistry(ctx context.Context) (Registry, error) {
	npm, err := hostcmd.Find("npm")
	if err != nil {
		return Registry{}, err
	}
	// npm runs in the root directory, where no project's .npmrc can choose the registry.
	out, err := hostcmd.Run(ctx, "/", npm, "config", "get", "registry", "--no-update-notifier")
	if err != nil {
		return Registry{}, err
	}
	address, err := url.Parse(strings.TrimSpace(out))
	if err != nil || address.Host == "" {
		return Registry{}, errors.New("`npm config get registry` prints no URL")
	}
	address.User = nil
	return Registry{address}, nil
}

// Rule returns the network rule that allows the registry.
func (r Registry) Rule() string {
	switch {
	case r.Port() != "":
		return r.Host
	case r.Scheme == "http":
		return net.JoinHostPort(r.Hostname(), "80")
	default:
		return net.JoinHostPort(r.Hostname(), "443")
	}
}

// Resolve returns the version that a version or a tag, such as "latest", stands for.
func (r Registry) Resolve(ctx context.Context, kind agentkind.Kind, versionOrTag string) (string, error) {
	const (
		timeout         = 15 * time.Second
		maxManifestSize = 4 << 20
	)
	transport := egress.NewHostTransport()
	defer transport.CloseIdleConnections()
	address := r.JoinPath(kind.NPMPackage, versionOrTag).String()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return "", err
	}
	response, err := (&http.Client{Transport: transport, Timeout: timeout}).Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s answered with status %d", address, response.StatusCode)
	}

	manifest, err := io.ReadAll(io.LimitReader(response.Body, maxManifestSize))
	if err != nil {
		return "", err
	}
	version := gjson.GetBytes(manifest, "version").Str
	if !agentkind.IsVersion(version) {
		return "", fmt.Errorf("%s names no version", address)
	}
	return version, nil
}
