package gateway

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"sync"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/secret"
)

const tokenPrefix = "vivarium-token-"

// A Holder is one running agent, and what it may spend.
type Holder struct {
	Agent, Task string
	Routes      []Route
	Budget      config.Budget
	// Spent is told of each call that the budget refuses.
	Spent func(BudgetError)
}

// A Route is a provider with its key.
type Route struct {
	config.Provider
	Key secret.Key
}

// A BudgetError says why a budget allows no more calls.
type BudgetError string

func (e BudgetError) Error() string { return string(e) }

// A Pass lets one holder make model calls.
type Pass struct {
	Holder
	Token string

	gateway *Gateway
	valid   context.Context
	revoke  context.CancelFunc
	// turns has a token for each call under way, which bounds how far a budget is overshot.
	turns chan struct{}
	calls sync.WaitGroup

	mu       sync.Mutex
	tokens   int64
	usd      float64
	unpriced *Call
}

// Issue returns a pass, which is good until it is revoked.
func (g *Gateway) Issue(holder Holder) *Pass {
	const mostAtOnce = 16
	p := &Pass{Holder: holder, Token: tokenPrefix + rand.Text(), gateway: g, turns: make(chan struct{}, mostAtOnce)}
	p.valid, p.revoke = context.WithCancel(context.Background())
	g.mu.Lock()
	defer g.mu.Unlock()
	g.passes[p.Token] = p
	return p
}

// Revoke cuts the calls under way, and returns once all that were made are recorded.
func (p *Pass) Revoke() {
	p.gateway.mu.Lock()
	delete(p.gateway.passes, p.Token)
	p.gateway.mu.Unlock()
	p.revoke()
	p.calls.Wait()
}

// Env returns the variables that send the providers' own clients to the gateway.
func (p *Pass) Env() (env []string) {
	for _, route := range p.Routes {
		env = append(env, apis[route.Name].urlVariable+"="+BaseURL(route.Name), route.Key.Variable+"="+p.Token)
	}
	return env
}

func (p *Pass) route(provider string) (Route, bool) {
	if i := slices.IndexFunc(p.Routes, func(r Route) bool { return r.Name == provider }); i >= 0 {
		return p.Routes[i], true
	}
	return Route{}, false
}

// charge counts what a call has used since it was last charged.
func (p *Pass) charge(before, now Call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tokens += now.Total() - before.Total()
	if p.usd += now.USD - before.USD; !now.Priced && now.Total() > 0 {
		p.unpriced = &now
	}
}

// overdrawn returns why no more calls may start, or "".
func (p *Pass) overdrawn() BudgetError {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch b := p.Budget; {
	case b.Tokens > 0 && p.tokens >= b.Tokens:
		return BudgetError(fmt.Sprintf("the budget of %d tokens is spent: %d are used", b.Tokens, p.tokens))
	case b.USD > 0 && p.usd >= b.USD:
		return BudgetError(fmt.Sprintf("the budget of $%g is spent: $%.4f are used", b.USD, p.usd))
	case b.USD > 0 && p.unpriced != nil:
		return BudgetError(fmt.Sprintf("the budget is in dollars, and provider %q has no price for the model %q", p.unpriced.Provider, p.unpriced.Model))
	}
	return ""
}
