package fleet

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/manager"
	"github.com/vivarium-sandbox/vivarium/internal/agent/subscription"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// loginsGrant is a kind of grant that exists only in a worker's policy. Its subject is the directory of a project on
// the worker's machine. Tasks may use that project's subscription logins.
const loginsGrant trust.Kind = "logins"

// findLogin finds the subscription login for an agent with auth = "login", and returns the state directory that holds
// it. It looks in each project that a loginsGrant in accepted names. The login must belong to an agent with the same
// name and kind.
func findLogin(accepted []trust.Grant, agent config.Agent, remote string) (*state.Dir, error) {
	issuer, ok := subscription.IssuerFor(agent)
	if !ok {
		return nil, PermanentError{fmt.Errorf(
			"the login of agent %q would have to be inside the guest, so a worker cannot lend it; use an API key", agent.Name)}
	}
	stateDirs, err := state.All()
	if err != nil {
		return nil, err
	}

	hasGrant := false
	for _, grant := range accepted {
		if grant.Kind != loginsGrant {
			continue
		}
		hasGrant = true
		projectDir := hostfs.Resolve(grant.Subject)
		for _, dir := range stateDirs {
			if filepath.Dir(dir.Config) == projectDir && dir.Has(manager.SubscriptionFile(issuer, agent)) {
				return &dir, nil
			}
		}
	}

	if hasGrant { // Another worker may have the login.
		reason := fmt.Sprintf("agent %q has not logged in, in any project that its policy names", agent.Name)
		return nil, RetryableError{errors.New(reason), reason}
	}
	return nil, PermanentError{fmt.Errorf("agent %[1]q needs a login. On the worker, run `vivarium agent %[1]s` in a "+
		"project of the worker's own, and add that project to the policy:\nremote %[2]s\ngrant %[3]s DIRECTORY",
		agent.Name, remote, loginsGrant)}
}
