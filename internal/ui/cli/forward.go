package cli

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

var forwardCommand = command{
	name:    "forward",
	args:    "PORT",
	summary: "Open a port of the guest on this machine, and print its URL",
	details: "The host's port has the same number if that is free. It stays open until the sandbox stops. " +
		"For a port that is always open, use a forward block.",
	examples: []string{
		"vivarium forward 5173",
		"vivarium forward --host-port 8080 80",
		"vivarium forward --remove 5173",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		var request keeperapi.ForwardRequest
		flags.Uint16Var(&request.Host, "host-port", 0, "listen on `PORT` of the host")
		flags.BoolVar(&request.Remove, "remove", false, "close the port again")
		c.selectFlags(flags)
		c.jsonFlag(flags)
		return func(ctx context.Context, args []string) error {
			// With no argument or several, the joined text is not a number, so one check covers every mistake.
			port, err := strconv.ParseUint(strings.TrimSpace(strings.Join(args, " ")), 10, 16)
			if err != nil || port == 0 {
				return hint.Wrap(errors.New("forward needs one port of the guest, from 1 to 65535"),
					"`vivarium status` lists the ports on which the guest listens")
			}
			request.Guest = uint16(port)
			return c.forward(ctx, request)
		}
	},
}

func (c *cli) forward(ctx context.Context, request keeperapi.ForwardRequest) error {
	_, dir, err := c.stateDir(ctx)
	if err != nil {
		return err
	}
	opened, err := keeperclient.For(dir).Forward(ctx, request)
	if errors.Is(err, keeperapi.ErrNotRunning) {
		return hint.Wrap(fmt.Errorf("sandbox %q is not running", dir.Name), "start it with `vivarium apply`")
	}
	if err != nil {
		return err
	}

	result := view.Forward{Guest: request.Guest, Removed: request.Remove}
	if !request.Remove {
		result.Host = opened.Host
		result.URL = view.URLOf(opened)
	}
	switch {
	case c.json:
		return printJSON(result)
	case request.Remove:
		progressf("Closed the forward to port %d.", request.Guest)
		return nil
	}
	_, err = fmt.Println(result.URL)
	return err
}
