package project

import (
	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
)

// authorize lets a change go ahead if this host can run the sandbox, and the user approves its grants. No part of a
// sandbox is built or run until its change has passed authorize.
func (p *Project) authorize(c *Change) error {
	if c.HostErr != nil {
		return c.HostErr
	}
	return p.Consent(c)
}

// Consent asks the user to approve a change's pending grants, and stores the approval.
func (p *Project) Consent(c *Change) error { return p.askApproval(c.Dir.Name, c.PendingGrants) }

// ConsentToEvaluate is like [Project.Consent], but only for the Nix code in a sandbox's flake.
func (p *Project) ConsentToEvaluate(sandbox *config.Sandbox) error {
	return p.requireGrants(sandbox.Name, trust.ForFlake(sandbox))
}

// ConsentToBootLike is like [Project.Consent], but for the test guest of `vivarium doctor --boot`. That guest copies
// only a few of the sandbox's settings, so only those settings need approval.
func (p *Project) ConsentToBootLike(sandbox *config.Sandbox, image config.Image) error {
	bare := &config.Sandbox{
		Image:      image,
		Lock:       sandbox.Lock,
		Hypervisor: sandbox.Hypervisor,
		Isolation:  sandbox.Isolation,
		Channel:    sandbox.Channel,
	}
	return p.requireGrants(sandbox.Name, trust.ForSandbox(bare, nil /* shares */))
}

// requireGrants asks the user to approve whichever of the grants are not approved yet.
func (p *Project) requireGrants(sandboxName string, grants []trust.Grant) error {
	pending, err := trust.Pending(p.Path, trust.Sort(grants))
	if err != nil {
		return err
	}
	return p.askApproval(sandboxName, pending)
}

// askApproval asks the user about the pending grants, and stores the approval if the user agrees.
func (p *Project) askApproval(sandboxName string, pending []trust.Grant) error {
	if len(pending) == 0 {
		return nil
	}
	if err := p.Approve(sandboxName, pending); err != nil {
		return err
	}
	return trust.Approve(p.Path, pending)
}
