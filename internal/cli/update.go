package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/nix"
	"github.com/vivarium-sandbox/vivarium/internal/trust"
)

var updateCommand = command{
	name: "update", summary: "Move the pins of nixpkgs and microvm.nix",
	details:  "It writes them to vivarium.lock, which you check in. `vivarium plan` then shows the move.",
	examples: []string{"vivarium update", "vivarium update --override-input nixpkgs github:NixOS/nixpkgs/nixos-26.11"},
	define: func(c *cli, flags *pflag.FlagSet) action {
		c.fileFlag(flags)
		c.inputFlag(flags)
		return func(ctx context.Context, _ []string) error { return c.update(ctx) }
	},
}

func (c *cli) update(ctx context.Context) error {
	p, err := c.project(ctx)
	if err != nil {
		return err
	}
	dir, pins := filepath.Dir(p.Path), config.BuiltinPins()
	if locked, err := config.ReadLock(dir); errors.Is(err, config.ErrLaterLock) {
		return err
	} else if locked != nil { // a damaged one is replaced
		pins = *locked
	}
	var moves strings.Builder
	for _, input := range []struct {
		name string
		pin  *config.Pin
	}{{"microvm", &pins.Microvm}, {"nixpkgs", &pins.Nixpkgs}} {
		latest, err := nix.Latest(ctx, cmp.Or(p.Inputs[input.name], nix.Upstream[input.name]), progress)
		if err != nil {
			return err
		}
		if latest == *input.pin {
			fmt.Fprintf(&moves, "%s: up to date\n", input.name)
		} else {
			fmt.Fprintf(&moves, "%s: %s -> %s\n", input.name, shortID(input.pin.Rev), latest.URL())
		}
		*input.pin = latest
	}
	// The user has just chosen these, and need not be asked again.
	if err := trust.Approve(p.Path, trust.OfPins(pins)); err != nil {
		return err
	}
	folder, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer folder.Close()
	if err := host.Replace(folder, config.LockFileName, 0o666, bytes.NewReader(pins.LockText())); err != nil {
		return err
	}
	fmt.Print(moves.String())
	return nil
}
