package doctor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A guestCheck checks that one of vivarium's features or protections works on a running guest, and returns a
// description of what it saw.
type guestCheck func(*guest, context.Context) (string, error)

// guestChecks are the checks that [Boot] runs, in order.
var guestChecks = []struct {
	name string
	run  guestCheck
}{
	{"command", (*guest).checkCommand},
	{"share", (*guest).checkShare},
	{"held file", (*guest).checkHeldFile},
	{"network", (*guest).checkPrivateAddress},
	{"jail", (*guest).checkJail},
}

const noSharesDetail = "not checked, as this backend has no shares"

// shell runs a script in the guest, and returns the last lines of its output.
// An exit status other than 0 is an error.
func (g *guest) shell(ctx context.Context, cmd runner.Command, script string) (string, error) {
	const maxLines = 5
	var stdout, stderr termtext.Ring
	cmd.Args = []string{"sh", "-ec", script}
	status, err := g.machine.Exec(ctx, cmd, runner.Stdio{Stdout: &stdout, Stderr: &stderr})
	if err != nil {
		return "", err
	}
	if status != 0 {
		return "", fmt.Errorf("the command ended with status %d: %s", status, stderr.Tail(maxLines))
	}
	return stdout.Tail(maxLines), nil
}

func (g *guest) checkCommand(ctx context.Context) (string, error) {
	release, err := g.shell(ctx, runner.Command{}, "uname -r")
	return "ran on Linux " + release, err
}

func (g *guest) checkShare(ctx context.Context) (string, error) {
	if !g.capabilities.HasShares {
		return noSharesDetail, nil
	}

	content := rand.Text()
	if err := os.WriteFile(filepath.Join(g.sandbox.Dir, "from-host"), []byte(content), 0o644); err != nil {
		return "", err
	}
	if _, err := g.shell(ctx, runner.Command{}, "cat from-host > from-guest"); err != nil {
		return "", err
	}

	copied, err := os.ReadFile(filepath.Join(g.sandbox.Dir, "from-guest"))
	if err != nil || string(copied) != content {
		return "", errors.New("the guest's copy of a file did not reach the host")
	}
	return "the guest read a file of the host, and the host read a file of the guest", nil
}

// checkHeldFile has the guest write .envrc, a protected file. The write must be held for review, away from the project.
func (g *guest) checkHeldFile(ctx context.Context) (string, error) {
	if !g.capabilities.HasShares {
		return noSharesDetail, nil
	}
	if _, err := g.shell(ctx, runner.Command{}, "echo true > .envrc"); err != nil {
		return "", err
	}

	onHost := filepath.Join(g.sandbox.Dir, ".envrc")
	if _, err := os.Lstat(onHost); err == nil {
		return "", errors.New("the guest's .envrc reached the host without review")
	}
	if _, err := os.Lstat(filepath.Join(quarantine.FilesDir(g.heldDir), onHost)); err != nil {
		return "", errors.New("the guest's .envrc was not kept for review")
	}
	return "the guest's .envrc was held for review", nil
}

// checkPrivateAddress checks that the guest cannot reach the host's loopback. From inside the guest, that loopback has
// the private address [netrule.Gateway4]. The check is harmless even if the connection succeeds, because the guest
// dials only a listener that the check has opened.
func (g *guest) checkPrivateAddress(ctx context.Context) (string, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return "", err
	}
	defer listener.Close()
	port := listener.Addr().(*net.TCPAddr).AddrPort().Port()
	address := fmt.Sprintf("%s:%d", netrule.Gateway4, port)

	// Drop the guest's firewall, as a hostile root could, so that only the host can refuse the connection.
	if g.capabilities.HasKernel {
		if _, err := g.shell(ctx, runner.Command{Root: true}, "nft flush ruleset"); err != nil {
			return "", err
		}
	}
	conn, err := g.machine.Dial(netrule.Gateway4.String(), port)
	if err == nil {
		_ = conn.Close()
		return "", fmt.Errorf("the guest reached the host at %s", address)
	}

	// A guest whose network is broken would fail to connect too, so look for the host's record of its refusal.
	portSuffix := fmt.Sprint(":", port)
	isRefusal := func(d runner.Destination) bool { return !d.Allowed && strings.HasSuffix(d.To, portSuffix) }
	if !slices.ContainsFunc(g.machine.Destinations(ctx), isRefusal) {
		return "", errors.New("the guest's network does not work: the host never saw its connection")
	}
	return "the host refused a connection to the private address " + address, nil
}

// jailScript checks a jail from the inside. It uses sed because the test sandbox declares sed only as a tool of its
// agent, so the script also shows that a jail gets the agent's tools.
const jailScript = `
if [ -e /tmp/outside-the-jail ]; then echo 'the jail sees the files of the guest' >&2; exit 1; fi
if ! grep -q '^Seccomp:.2' /proc/self/status; then echo 'the jail has no seccomp filter' >&2; exit 1; fi
echo inside | sed s/in/out/ > written
cat written`

func (g *guest) checkJail(ctx context.Context) (string, error) {
	const id = "doctor"
	if _, err := g.shell(ctx, runner.Command{}, "touch /tmp/outside-the-jail"); err != nil {
		return "", err
	}
	agent := g.sandbox.Agents[0] // throwawayConfig declares exactly one agent.
	jail, err := g.machine.OpenJail(ctx, runner.JailOptions{ID: id, Number: 1, Agent: agent})
	if err != nil {
		return "", err
	}

	output, scriptErr := g.shell(ctx, runner.Command{Jail: id}, jailScript)
	if err := errors.Join(scriptErr, jail.Close(ctx, true /* discard */)); err != nil {
		return "", err
	}
	if output != "outside" {
		return "", fmt.Errorf("a command in the jail printed %q", output)
	}
	return "a command ran in a task's jail, with its own files and a seccomp filter", nil
}
