package cli

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/plan"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
)

var trustCommand = command{
	name:    "trust",
	summary: "Approve what vivarium.hcl wants from outside its project",
	details: "trust shows each request and, on a terminal, asks before it approves. To see the requests without " +
		"approving them, use `vivarium plan`.\n" +
		"An approval applies to this file at this path. If the file later wants more, vivarium asks again.",
	examples: []string{
		"vivarium trust",
		"vivarium trust --revoke",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		revoke := flags.Bool("revoke", false, "forget every approval for this vivarium.hcl")
		c.configFlags(flags)
		return func(ctx context.Context, _ []string) error {
			if *revoke {
				return c.revokeApprovals()
			}
			c.trust = !canAsk() // Without a terminal, running this command is the approval, as if --trust were given.
			return c.approveAll(ctx)
		}
	},
}

func (c *cli) revokeApprovals() error {
	path, err := c.configPath()
	if err != nil {
		return err
	}
	if err := trust.Revoke(path); err != nil {
		return err
	}
	fmt.Println("Approvals revoked. A sandbox that is running keeps what it has until it stops.")
	return nil
}

func (c *cli) approveAll(ctx context.Context) error {
	p, sandboxes, err := c.sandboxes(ctx)
	if err != nil {
		return err
	}
	for _, sandbox := range sandboxes {
		change, err := p.Plan(ctx, sandbox, plan.Options{})
		if err != nil {
			return err
		}
		if err := p.Consent(change); err != nil {
			return err
		}

		grants := change.Blueprint.Grants()
		if len(grants) == 0 {
			fmt.Printf("%s: wants nothing from outside its project\n", sandbox.Name)
		}
		for _, grant := range grants {
			fmt.Printf("%s: may %s\n", sandbox.Name, grant)
		}
	}
	return nil
}
