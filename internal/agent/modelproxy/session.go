package modelproxy

import (
	"context"
	"crypto/rand"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
)

const (
	tokenPrefix = "vivarium-token-"
	// maxConcurrentCalls bounds the calls that one session has in progress.
	maxConcurrentCalls = 16
)

// A Client describes one running agent: the providers that it may call, and what it may spend.
type Client struct {
	Agent, Task string
	Routes      []Route
	Budget      config.Budget
	// Allowance, if it is not nil, takes the place of Budget, so that several sessions can share one budget.
	Allowance *Allowance
	// Spent is called each time the budget refuses a call.
	Spent func(BudgetError)
	// Prompted, if it is set, is called with each new prompt of the user's, before the model gets that prompt.
	Prompted func(prompt string)
	// RetryOverload makes the proxy retry a call that an overloaded or rate-limiting provider rejects, for up to
	// [MaxOverloadWait]. It is for agents that would give up too soon.
	RetryOverload bool
	// RenewKey, if it is set, is called when a provider rejects the key of a route that has no Refresher. It returns a
	// newer key if there is one.
	RenewKey func(context.Context, Route) (secret.Key, error)
}

// An Allowance is a budget together with what has been spent of it.
type Allowance struct{ budget *budget }

// NewAllowance returns an allowance of which nothing is spent.
func NewAllowance(limit config.Budget) *Allowance { return &Allowance{budget: newBudget(limit)} }

// A Route is a provider together with the key for calling it.
type Route struct {
	config.Provider
	Key secret.Key
	// Refresher, if it is set, is asked for the current key before each call.
	Refresher KeyRefresher
}

// A KeyRefresher supplies a key that expires.
type KeyRefresher interface {
	// Key returns the key for a call. If Key fails, the error's text is sent to the guest.
	Key(context.Context) (secret.Key, error)
	// Renew returns a newer key than the one that the provider has rejected, or the same key if there is none.
	Renew(ctx context.Context, rejected secret.Key) (secret.Key, error)
}

// A Session lets one running agent make model calls with a token, until it is revoked.
type Session struct {
	Client
	// Token is what the agent sends in place of a provider's key.
	Token string

	proxy *Proxy
	// ctx is cancelled when the session is revoked.
	ctx    context.Context
	cancel context.CancelFunc
	// slots bounds the number of calls in progress.
	slots *semaphore.Weighted
	// memory bounds the bytes of the request bodies of the session's calls.
	memory *semaphore.Weighted
	// calls counts the calls that are in progress or not yet recorded.
	calls   sync.WaitGroup
	budget  *budget
	backoff backoff

	mu sync.Mutex
	// routes holds the agent's routes by API, each with its newest key.
	routes map[string]Route
}

// Issue starts a session with a new token for an agent. The token is valid until the session is revoked.
func (p *Proxy) Issue(client Client) *Session {
	ctx, cancel := context.WithCancel(context.Background())
	session := &Session{
		Client:  client,
		Token:   tokenPrefix + rand.Text(),
		proxy:   p,
		ctx:     ctx,
		cancel:  cancel,
		slots:   semaphore.NewWeighted(maxConcurrentCalls),
		memory:  semaphore.NewWeighted(maxRequestSize),
		budget:  newBudget(client.Budget),
		backoff: backoff{minDelay: time.Second, maxDelay: time.Minute, maxTotal: MaxOverloadWait},
		routes:  map[string]Route{},
	}
	if client.Allowance != nil {
		session.budget = client.Allowance.budget
	}
	for _, route := range client.Routes {
		session.routes[route.APIName()] = route
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	p.sessions[session.Token] = session
	return session
}

// Revoke invalidates the token and aborts the calls in progress. It returns once every call has been recorded.
func (s *Session) Revoke() {
	s.proxy.mu.Lock()
	delete(s.proxy.sessions, s.Token)
	s.proxy.mu.Unlock()

	s.cancel()
	s.calls.Wait()
}

// Env returns the environment variables that make the providers' own client libraries call the proxy with the token.
func (s *Session) Env() []string {
	var env []string
	for _, route := range s.Routes {
		env = append(env,
			apis[route.APIName()].urlVariable+"="+BaseURL(route.APIName()),
			route.Key.Variable+"="+s.Token,
		)
	}
	return env
}

func (s *Session) route(provider string) (Route, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	route, ok := s.routes[provider]
	return route, ok
}

func (s *Session) replaceRoute(route Route) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.routes[route.APIName()] = route
}
