package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/net/sshkey"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/sshd"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var sshConfigCommand = command{
	name:    "ssh-config",
	summary: "Print settings that let ssh, scp, sftp and rsync reach a sandbox",
	details: "Put the output above any `Host *` in ~/.ssh/config. A connection needs no open port, no password and " +
		"no network in the guest, and it boots a stopped sandbox.",
	examples: []string{
		"vivarium ssh-config > ~/.ssh/vivarium-dev   # and `Include vivarium-*` at the top of ~/.ssh/config",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.selectFlags(flags)
		return func(ctx context.Context, _ []string) error { return c.printSSHConfig(ctx) }
	},
}

func (c *cli) printSSHConfig(ctx context.Context) error {
	_, dirs, err := c.stateDirs(ctx)
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		block, err := sshHostBlock(ctx, dir)
		if err != nil {
			return err
		}
		fmt.Print(block)
	}
	return nil
}

const sshHostTemplate = `Host %s
  User %s
  ProxyCommand '%s' %s
  HostKeyAlias vivarium
  UserKnownHostsFile "%s"
  StrictHostKeyChecking yes
  UpdateHostKeys no
  ForwardAgent no
  ForwardX11 no
`

// sshHostBlock returns a sandbox's SSH settings, and writes the known_hosts file that they refer to.
func sshHostBlock(ctx context.Context, dir state.Dir) (string, error) {
	key, knownHosts, err := loadHostKey(ctx)
	if err != nil {
		return "", err
	}
	if err := hostfs.WriteFile(knownHosts, []byte("vivarium "+key.Line()+"\n")); err != nil {
		return "", err
	}
	self, err := stableExecutablePath()
	if err != nil {
		return "", err
	}

	// ssh has no way to escape a control character, or the "${" that starts a variable in UserKnownHostsFile.
	paths := self + dir.Config + knownHosts
	hasControlCharacter := termtext.Line(paths) != paths // Line escapes such characters, and changes nothing else.
	if hasControlCharacter || strings.Contains(knownHosts, "${") {
		return "", hint.Wrap(errors.New("ssh's configuration cannot hold one of the paths"),
			"move the project to a path with no control character in it")
	}
	return fmt.Sprintf(sshHostTemplate,
		sshHostName(dir), proto.User, escapeProxyWord(self), proxyArguments(dir), escapeSSHValue(knownHosts)), nil
}

// stableExecutablePath returns the path of this binary. If the vivarium on PATH leads to this binary, it returns the
// path found on PATH instead, because that path stays valid after an upgrade.
func stableExecutablePath() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	onPath, _ := hostcmd.Find("vivarium")
	if hostfs.Resolve(onPath) == self {
		return onPath, nil
	}
	return self, nil
}

var invalidInHostName = lazy.Regexp(`[^a-z0-9_-]+`)

// sshHostName returns SANDBOX.PROJECT-HASH.vivarium. The hash tells apart two checkouts with the same name.
func sshHostName(dir state.Dir) string {
	projectName := strings.ToLower(filepath.Base(filepath.Dir(dir.Config)))
	projectName = invalidInHostName().ReplaceAllString(projectName, "-")
	hash := hostfs.Key(dir.Config)[:4]
	projectLabel := strings.TrimLeft(projectName+"-", "-") + hash // A label of a host name cannot start with "-".
	return strings.ToLower(dir.Name) + "." + projectLabel + ".vivarium"
}

// loadHostKey returns the SSH server's key (its "host key"), and the path of the known_hosts file for that key. All
// sandboxes share the key. The SSH server is vivarium itself, so the key proves nothing. It exists only because ssh
// insists on a host key.
func loadHostKey(ctx context.Context) (key sshkey.Key, knownHosts string, err error) {
	dir, err := hostfs.StateDir("ssh")
	if err != nil {
		return key, "", err
	}
	key, err = sshkey.Load(ctx, filepath.Join(dir, "host_key"))
	return key, filepath.Join(dir, "known_hosts"), err
}

var (
	// escapeProxyWord escapes a single-quoted word of ProxyCommand. ssh expands "%", and then runs a shell.
	escapeProxyWord = strings.NewReplacer("%", "%%", "'", `'\''`).Replace
	// escapeSSHValue escapes a double-quoted value in ssh's configuration, where ssh expands "%" too.
	escapeSSHValue = strings.NewReplacer("%", "%%", `"`, `\"`, `\`, `\\`).Replace
)

// proxyArguments returns the arguments with which ssh runs vivarium to reach a sandbox.
func proxyArguments(dir state.Dir) string {
	return fmt.Sprintf("%s -f '%s' -s %s", sshProxyCommand.name, escapeProxyWord(dir.Config), dir.Name)
}

var sshProxyCommand = command{
	name:    "ssh-proxy",
	summary: "Serve one SSH connection on standard input and output",
	details: "ssh runs this command itself, as the settings from `vivarium ssh-config` tell it to.",
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.selectFlags(flags)
		return func(ctx context.Context, _ []string) error { return c.serveSSH(ctx) }
	},
}

func (c *cli) serveSSH(ctx context.Context) error {
	p, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	if !dir.WasApplied() { // Otherwise an editor that reconnects would create a destroyed sandbox again.
		return hint.Wrap(fmt.Errorf("sandbox %q is not applied", dir.Name), "run `vivarium apply`")
	}
	if err := p.EnsureRunning(ctx, dir); err != nil {
		return err
	}
	key, _, err := loadHostKey(ctx)
	if err != nil {
		return err
	}

	// Agent forwarding follows the applied settings and not vivarium.hcl, because only the applied settings have been
	// approved.
	applied, _ := dir.Applied()
	server := sshd.Server{
		ForwardAgent: applied != nil && applied.Sandbox.ForwardAgent,
		Key:          key,
		Dial: func(host string, port uint16) (*proto.Conn, error) {
			return keeperclient.For(dir).Dial(ctx, host, port)
		},
		Exec: func(ctx context.Context, cmd runner.Command, stdio runner.Stdio) (int, error) {
			return keeperclient.For(dir).Exec(ctx, cmd, stdio)
		},
	}
	return server.Serve(ctx, os.Stdin, os.Stdout)
}
