package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/e2b"
	"github.com/vivarium-sandbox/vivarium/internal/ui/httpserver"
)

const e2bKeyVariable = "E2B_API_KEY"

// serveE2B serves E2B's protocols for the current project, and also the dashboard, which has a token of its own.
func (c *cli) serveE2B(ctx context.Context, address, maxMemory string) error {
	memoryLimit, err := parseMemoryLimit(maxMemory)
	if err != nil {
		return err
	}
	key, err := takeToken(e2bKeyVariable, e2b.NewKey())
	if err != nil {
		return err
	}
	interactive, err := c.project(ctx)
	if err != nil {
		return err
	}
	dashboard, err := c.openDashboard(ctx, address)
	if err != nil {
		return err
	}
	defer dashboard.listener.Close()
	if key == dashboard.token {
		return hint.Wrap(errors.New(e2bKeyVariable+" must not also open the dashboard"), "unset "+uiTokenVariable)
	}

	// Only the startup may ask the user for approval. Requests are served with a copy of the project that never asks,
	// because a client could otherwise trigger a prompt that the user approves out of habit.
	unattended := *interactive
	unattended.Approve = overview.RefuseGrants
	unattended.Proceed = nil
	manager := ondemand.NewManager(&unattended, memoryLimit)
	defer manager.Close()
	if err := manager.Prepare(ctx, interactive); err != nil {
		return err
	}

	url := fmt.Sprint("http://", dashboard.listener.Addr())
	quote := func(word string) string { return termtext.Command([]string{word}) }
	fmt.Printf("export E2B_API_URL=%s E2B_SANDBOX_URL=%s E2B_API_KEY=%s\n", quote(url), quote(url), quote(key))
	progressf("Sandboxes may use %s of memory together. Ctrl-C ends them all.\nThe dashboard is at %s",
		memoryLimit, dashboard.loginURL(dashboard.token))
	return httpserver.Serve(ctx, dashboard.listener, e2b.NewServer(manager, key, dashboard.server))
}

// parseMemoryLimit parses --max-memory. The default leaves a tenth of the host's memory for everything else.
func parseMemoryLimit(written string) (config.Size, error) {
	if written == "" {
		total, _ := hostinfo.Resources()
		nineTenths := config.Size(total / 10 * 9)
		return nineTenths / config.MiB * config.MiB, nil // rounded down to whole MiB
	}
	limit, err := config.ParseSize(written)
	if err != nil {
		return 0, fmt.Errorf("--max-memory %s: %w", written, err)
	}
	return limit, nil
}
