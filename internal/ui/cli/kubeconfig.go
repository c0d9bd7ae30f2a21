package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/ui/kubeconfig"
)

var kubeconfigCommand = command{
	name:    "kubeconfig",
	summary: "Print a kubeconfig for the Kubernetes cluster in a guest",
	details: "The kubeconfig has only certificates and the address of the server's forwarded port. " +
		"It has nothing that could make kubectl run a command or read a file on the host.",
	examples: []string{"vivarium kubeconfig > ~/.kube/dev && kubectl --kubeconfig ~/.kube/dev get nodes"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.bootFlags(flags)
		return func(ctx context.Context, _ []string) error { return c.printKubeconfig(ctx) }
	},
}

func (c *cli) printKubeconfig(ctx context.Context) error {
	const noClusterHint = "make a cluster in the guest, as with `kind create cluster`"

	p, dir, err := c.ensureRunning(ctx)
	if err != nil {
		return err
	}
	if err := checkStdoutIsNotShared(ctx, p, dir); err != nil {
		return err
	}

	untrusted, err := readGuestKubeconfig(ctx, dir)
	if err != nil {
		return hint.Wrap(err, noClusterHint)
	}
	status := keeperclient.For(dir).Status(ctx)
	if !status.Running() {
		return hint.Wrap(keeperapi.ErrNotRunning, noClusterHint)
	}

	safe, err := kubeconfig.Rewrite(untrusted, "vivarium-"+dir.Name, status.Ports)
	if err != nil {
		return err
	}
	_, err = os.Stdout.Write(safe)
	return err
}

// checkStdoutIsNotShared returns an error if standard output is a file that the guest can change.
func checkStdoutIsNotShared(ctx context.Context, p *project.Project, dir state.Dir) error {
	path, _ := os.Readlink(fds.PathOf(os.Stdout))
	if !filepath.IsAbs(path) { // a pipe or a socket
		return nil
	}
	rule := p.Rules(ctx, dir).At(path, pathrule.File)
	isInProjectOrShare := rule.Covered()
	guestCanWrite := isInProjectOrShare && rule.Class() == pathrule.Shared
	if guestCanWrite {
		return hint.Wrap(fmt.Errorf("the guest could change %s, and so make kubectl run a command on the host", path),
			"write it outside the project, for example to ~/.kube/dev")
	}
	return nil
}

func readGuestKubeconfig(ctx context.Context, dir state.Dir) ([]byte, error) {
	const printFirstKubeconfig = `files=${KUBECONFIG:-$HOME/.kube/config}; cat "${files%%:*}"`

	var content []byte
	read := func(output io.Reader) error {
		var err error
		content, err = io.ReadAll(io.LimitReader(output, kubeconfig.MaxSize))
		return err
	}
	const noJail = "" // Run the script in the guest itself, and not in a task's jail.
	var noStdin io.Reader
	err := keeperclient.For(dir).Scripts(noJail).Receive(ctx, noStdin, read, printFirstKubeconfig)
	return content, err
}
