package manager

// This file connects an agent to the subscription login that the host keeps for it. See package subscription.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/agent/modelproxy"
	"github.com/vivarium-sandbox/vivarium/internal/agent/subscription"
	"github.com/vivarium-sandbox/vivarium/internal/policy/agentkind"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// subscriptionOf returns the store for an agent's subscription. ok is false if the agent can have no such store.
func (m *Manager) subscriptionOf(agent config.Agent) (store subscription.Store, ok bool) {
	issuer, ok := subscription.IssuerFor(agent)
	if !ok {
		return subscription.Store{}, false
	}
	path := m.SubscriptionDir.Path(SubscriptionFile(issuer, agent))
	return subscription.Store{Issuer: issuer, Path: path, Transport: m.proxy.Transport()}, true
}

// SubscriptionFile returns the name of the file, in a state directory, that holds an agent's subscription. The name
// includes the API, so that one provider's token never goes to another after a change of the agent's kind.
func SubscriptionFile(issuer subscription.Issuer, agent config.Agent) string {
	return "subscription-" + issuer.API + "-" + agent.Name + ".json"
}

// hasSubscription reports whether the host has a working subscription for an agent.
func (m *Manager) hasSubscription(agent config.Agent) bool {
	store, ok := m.subscriptionOf(agent)
	if !ok {
		return false
	}
	_, _, err := store.Peek()
	return err == nil
}

// subscriptionRoute returns the route for an agent's subscription, and the subscription's plan. It returns
// [subscription.ErrLoggedOut] if the host has no working subscription for the agent.
func (m *Manager) subscriptionRoute(
	ctx context.Context, agent config.Agent,
) (route modelproxy.Route, plan string, err error) {
	store, ok := m.subscriptionOf(agent)
	if !ok {
		return modelproxy.Route{}, "", subscription.ErrLoggedOut
	}
	if err := m.adoptStoredTokens(ctx, agent, store); err != nil {
		return modelproxy.Route{}, "", err
	}
	key, plan, err := store.Peek()
	if err != nil {
		return modelproxy.Route{}, "", err
	}

	route = modelproxy.Route{
		Provider:  m.Sandbox().SubscriptionProvider(store.Issuer.API),
		Key:       key,
		Refresher: refresher{store: store, agent: agent.Name},
	}
	return route, plan, nil
}

// A refresher is the [modelproxy.KeyRefresher] of a subscription.
type refresher struct {
	store subscription.Store
	agent string
}

func (r refresher) Key(ctx context.Context) (secret.Key, error) {
	key, err := r.store.Key(ctx)
	if errors.Is(err, subscription.ErrLoggedOut) { // The user reads this error in the agent's output.
		return secret.Key{}, fmt.Errorf("%w; quit the agent, and log in again with `vivarium agent %s`", err, r.agent)
	}
	return key, err
}

func (r refresher) Renew(ctx context.Context, rejected secret.Key) (secret.Key, error) {
	return r.store.Renew(ctx, rejected)
}

// adoptStoredTokens migrates the state of older versions of vivarium, which kept a subscription's tokens in the host's
// copy of the agent's login files. It moves those tokens to the store. No new tokens get into that copy, because a
// [loginSyncer] drops any that it finds in a guest.
func (m *Manager) adoptStoredTokens(ctx context.Context, agent config.Agent, store subscription.Store) error {
	return changeLogin(ctx, m.stateDir.Path(LoginFile(agent.Name)), func(stored login) (changed bool, err error) {
		for _, name := range driver.For(agent.Kind).LoginFiles {
			rest := store.Issuer.WithoutTokens(stored[name])
			if slices.Equal(rest, stored[name]) {
				continue
			}
			if err := store.Adopt(ctx, stored[name]); err != nil {
				return false, err
			}
			stored.set(name, rest)
			changed = true
		}
		return changed, nil
	})
}

// checkLogin returns an error unless an agent with the "login" setting has a credential with which it may run a task.
func (m *Manager) checkLogin(agent config.Agent) error {
	_, _, err := m.subscriptionRoute(context.Background(), agent)
	if err == nil {
		return nil
	}
	if !errors.Is(err, subscription.ErrLoggedOut) {
		return err
	}

	// Without a subscription, the agent may still have a credential in its own login files.
	store, canSubscribe := m.subscriptionOf(agent)
	wasRevoked := canSubscribe && store.Exists() // A login is stored, and yet the agent is logged out.
	hasOwnCredential := m.stateDir.Has(LoginFile(agent.Name)) && !wasRevoked
	const forTask = true
	if hasOwnCredential && !m.needsSubscription(agent, forTask) {
		return nil
	}
	return loggedOutError(agent)
}

// needsSubscription reports whether an agent that logs in has a setting that only the gateway can enforce. Such an
// agent must not start without a subscription on the host: with a credential of its own, it would call its provider
// directly.
func (m *Manager) needsSubscription(agent config.Agent, forTask bool) bool {
	issuer, ok := subscription.IssuerFor(agent)
	if !ok {
		return false
	}
	hasBudget := forTask && agent.Budget != config.Budget{}
	return hasBudget || m.Sandbox().SubscriptionProvider(issuer.API).NoHostedTools
}

func loggedOutError(agent config.Agent) error {
	return hint.Wrap(errors.New("it has not logged in, or its login has ended"),
		"log in once, in `vivarium agent "+agent.Name+"`")
}

// handleLogin logs an agent in to its subscription, or out of it, before the agent starts with cmd.Args. It runs the
// agent's login if the arguments ask for that, or if a user opens an agent that has no credential. onlyLogin means that
// the arguments asked only for a login, so the caller must not start the agent.
func (m *Manager) handleLogin(
	ctx context.Context, agent config.Agent, cmd runner.Command, stdio runner.Stdio,
) (onlyLogin bool, err error) {
	store, ok := m.subscriptionOf(agent)
	if !ok {
		return false, nil
	}
	_, _, err = m.subscriptionRoute(ctx, agent)
	isLoggedOut := errors.Is(err, subscription.ErrLoggedOut)
	startsWith := func(args []string) bool {
		return len(cmd.Args) >= len(args) && slices.Equal(cmd.Args[:len(args)], args)
	}

	switch {
	case startsWith(store.Issuer.LoginArgs):
		return true, m.logIn(ctx, agent, store, cmd, stdio)
	case slices.Equal(cmd.Args, store.Issuer.LogoutArgs):
		return false, store.Remove(ctx) // The agent's own command then deletes its other credentials.
	case err == nil: // The agent is logged in already.
		return false, nil
	case !isLoggedOut:
		return false, err
	case cmd.Terminal == nil: // Without a terminal, a login runs only if the arguments ask for it.
		return false, nil
	}

	hasCredential, err := m.hasOwnCredential(ctx, agent, store.Issuer, cmd)
	if err != nil {
		return false, err
	}
	const forTask = false
	if hasCredential && !m.needsSubscription(agent, forTask) {
		return false, nil
	}
	cmd.Args = store.Issuer.LoginArgs
	return false, m.logIn(ctx, agent, store, cmd, stdio)
}

// hasOwnCredential reports whether an agent finds a credential in the guest, such as an API key.
func (m *Manager) hasOwnCredential(
	ctx context.Context, agent config.Agent, issuer subscription.Issuer, cmd runner.Command,
) (bool, error) {
	exec := m.execLike(cmd)
	const mayLogOut = false
	stopLoginSync, err := m.startLoginSync(ctx, home{exec: exec}, agent, mayLogOut)
	if err != nil {
		return false, err
	}
	defer stopLoginSync()

	args := append([]string{agentkind.Named(agent.Kind).Command}, issuer.StatusArgs...)
	status, err := exec(ctx, args, runner.Stdio{})
	return status == 0, err
}

// logIn runs an agent's login command, whose arguments are cmd.Args, with the host as its proxy.
func (m *Manager) logIn(
	ctx context.Context, agent config.Agent, store subscription.Store, cmd runner.Command, stdio runner.Stdio,
) error {
	const (
		caFile = ".cache/vivarium/login-ca.pem"
		// script runs the command in its arguments, and makes that command trust the proxy's certificate. $0 is caFile.
		script = `ca=$HOME/$0; NODE_EXTRA_CA_CERTS=$ca SSL_CERT_FILE=$ca CODEX_CA_CERTIFICATE=$ca exec "$@"`
	)
	login, stopLogin, err := m.logins.Start(store)
	if err != nil {
		return err
	}
	defer stopLogin()

	agentHome := home{exec: m.execLike(cmd)}
	if err := agentHome.write(ctx, caFile, login.CA()); err != nil {
		return err
	}
	// The login command gets placeholders for tokens, and stores them in its files. stopLoginSync removes them again.
	const mayLogOut = false
	stopLoginSync, err := m.startLoginSync(ctx, agentHome, agent, mayLogOut)
	if err != nil {
		return err
	}
	defer stopLoginSync()

	cmd.Args = slices.Concat([]string{"sh", "-c", script, caFile, agentkind.Named(agent.Kind).Command}, cmd.Args)
	cmd.Env = slices.Concat(cmd.Env, login.Env())
	cmd.Unrecorded = true
	_, execErr := m.Machine.Exec(ctx, cmd, stdio)
	stopLogin() // Refuse further requests now, so that the result below is final.
	email, err := login.Result()
	if err != nil {
		return errors.Join(execErr, fmt.Errorf("agent %q: %w", agent.Name, err))
	}

	email = termtext.Line(email)
	m.Audit.Add(audit.Event{Kind: audit.Model, Agent: agent.Name, Action: "logged in", Subject: email})
	if stdio.Stderr != nil {
		_, _ = fmt.Fprintf(stdio.Stderr, "vivarium: the host keeps the login of %s\r\n", email)
	}
	return execErr
}
