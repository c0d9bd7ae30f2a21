package runner

import (
	"context"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/imagebuild"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
)

// startBuilder boots a guest that builds an image or installs an agent, and keeps its disk in dir. It asks for no
// approval: the user has approved the guest's grants already, or has chosen the registry in their own npm settings.
func (o Options) startBuilder(ctx context.Context, sandbox *config.Sandbox, dir string) (imagebuild.Guest, error) {
	opts := Options{Dir: dir, Cold: o.Cold, Audit: o.Audit, Progress: o.Progress, Approvals: o.Approvals, Asked: o.Asked}
	opts.Approve = func([]Grant) error { return nil }
	m, err := Start(ctx, sandbox, opts)
	if err != nil {
		return imagebuild.Guest{}, err
	}
	refused := func(ctx context.Context) []string { return m.network.RefusedRules(ctx, m.executor.AsRoot()) }
	guest := imagebuild.Guest{AsRoot: m.executor.AsRoot(), AsUser: m.executor.AsUser(), Refused: refused, Stop: m.Stop}
	if sandbox.InspectsRequests() {
		guest.CABundle = guestconfig.CABundlePath
	}
	return guest, nil
}

// approver returns the function that is called if pulling an image needs a grant. The blueprint's own grants were
// approved before the build, so the function asks opts.Approve only about a grant that they do not cover.
func (b *Blueprint) approver(opts Options) func(Grant) error {
	return func(grant Grant) error {
		if trust.Covered(b.spec.Grants, grant) {
			return nil
		}
		return opts.approve([]Grant{grant})
	}
}

// approve asks o.Approve about grants, which must not be empty.
func (o Options) approve(grants []Grant) error {
	if o.Approve == nil {
		return fmt.Errorf("the sandbox wants to %s, and nothing approves that", grants[0])
	}
	return o.Approve(grants)
}
