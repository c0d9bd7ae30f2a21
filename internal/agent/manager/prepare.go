package manager

import (
	"context"
	"errors"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/agent/subscription"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// prepare does all that has to happen before an agent starts: it issues a token for the model proxy, and sets up the
// agent's home directory and login. It returns a copy of cmd with the agent's arguments and variables added.
//
// The caller sets the Agent, Headless, Resume and Root of launch, and prepare fills in the rest. When the agent has
// ended, the caller must call cleanup, which revokes the token and stores the agent's login.
func (m *Manager) prepare(
	ctx context.Context, launch driver.Launch, cmd runner.Command, client modelproxy.Client,
) (agentCmd runner.Command, cleanup func(), err error) {
	agent := launch.Agent
	agentDriver := driver.For(agent.Kind)

	routes, err := m.routesOf(agent)
	if err != nil {
		return runner.Command{}, nil, err
	}
	route, subscriptionPlan, err := m.subscriptionRoute(ctx, agent)
	switch {
	case errors.Is(err, subscription.ErrLoggedOut): // This includes every agent that uses an API key.
		if m.needsSubscription(agent, launch.Headless) {
			return runner.Command{}, nil, loggedOutError(agent)
		}
	case err != nil:
		return runner.Command{}, nil, err
	default: // The subscription's route replaces all others.
		routes = []modelproxy.Route{route}
		launch.SubscriptionPlan = subscriptionPlan
	}

	client.Routes = routes
	client.RenewKey = m.renewKey
	client.RetryOverload = launch.Headless && agentDriver.GivesUpInOverload
	proxySession := m.proxy.Issue(client)

	sandbox := m.Sandbox()
	launch.Env = proxySession.Env()
	launch.Routes = routes
	launch.Token = proxySession.Token
	launch.Sandbox = *sandbox
	plan := agentDriver.Plan(launch)

	agentHome := home{exec: m.execLike(cmd)}
	if err := agentHome.setUp(ctx, sandbox, agent, plan); err != nil {
		proxySession.Revoke()
		return runner.Command{}, nil, err
	}
	mayLogOut := !launch.Headless
	stopLoginSync, err := m.startLoginSync(ctx, agentHome, agent, mayLogOut)
	if err != nil {
		proxySession.Revoke()
		return runner.Command{}, nil, err
	}

	cmd.Args = slices.Concat(plan.Args, cmd.Args)
	cmd.Env = slices.Concat(cmd.Env, []string{"VIVARIUM_AGENT=" + agent.Name}, plan.Environment(sandbox.Env))
	cmd.Unrecorded = true // The caller records the agent's start in the audit log.
	cleanup = func() {
		proxySession.Revoke()
		stopLoginSync()
	}
	return cmd, cleanup, nil
}

// InJail returns a function that runs vivarium's own commands in a task's jail.
func (m *Manager) InJail(taskID string) transfer.ExecFunc {
	return m.execLike(runner.Command{Jail: taskID})
}

// execLike returns a function that runs vivarium's own commands in the same jail and directory as cmd.
// Those commands are left out of the audit log.
func (m *Manager) execLike(cmd runner.Command) transfer.ExecFunc {
	return func(ctx context.Context, args []string, stdio runner.Stdio) (int, error) {
		helper := runner.Command{Args: args, Jail: cmd.Jail, HostDir: cmd.HostDir, Unrecorded: true}
		return m.Machine.Exec(ctx, helper, stdio)
	}
}
