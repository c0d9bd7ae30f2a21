package main

import (
	"cmp"
	"context"
	"io"
	"os"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/keeper"
	"github.com/vivarium-sandbox/vivarium/internal/kube"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

var kubeconfigCommand = command{
	name: "kubeconfig", summary: "Print a kubeconfig for the guest's cluster",
	details:  "It holds the server, through its forward, and certificates: nothing that could run a program or read a file here.",
	examples: []string{"vivarium kubeconfig > dev.yaml && kubectl --kubeconfig dev.yaml get nodes"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.bootFlags(flags)
		return func(ctx context.Context, _ []string) error {
			slot, err := c.awake(ctx)
			if err != nil {
				return err
			}
			var guests []byte
			err = keeper.Guest(slot).Receive(ctx, nil, func(file io.Reader) (err error) {
				guests, err = io.ReadAll(io.LimitReader(file, kube.MaxSize))
				return err
			}, `cat "${KUBECONFIG:-$HOME/.kube/config}"`)
			status := keeper.Query(slot)
			if err != nil || !status.Running() {
				return text.Hint(cmp.Or(err, keeper.ErrNotRunning), "make a cluster in the guest, as with `kind create cluster`")
			}
			safe, err := kube.Rewrite(guests, "vivarium-"+slot.Name, status.Ports)
			if err == nil {
				_, err = os.Stdout.Write(safe)
			}
			return err
		}
	},
}
