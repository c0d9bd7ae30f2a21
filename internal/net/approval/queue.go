// Package approval lets the user allow or deny a guest's connection to a DNS name that is not on the allowlist. A
// [Queue] holds the connections that wait for a decision.
//
// A sandbox can have several running machines (VMs or containers). For each, the host listens on a socket in the
// sandbox's state directory, which no guest can see. A [Client] sends the user's decision to all of those sockets.
package approval

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/publicsuffix"
	"golang.org/x/time/rate"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// These limits keep a guest from flooding the user.
const (
	maxPending = 10
	// A guest can make requestBurst new requests at once, and after that one for each requestInterval.
	requestBurst    = 20
	requestInterval = 15 * time.Second
	// The user gets up to noticeBurst notifications at once, and after that one for each noticeInterval.
	noticeBurst    = 3
	noticeInterval = 30 * time.Second
)

// A Request asks the user whether the guest may reach a server. Its fields appear in --json output.
//
// The public package runner exports this type as runner.HostRequest, so its fields must stay compatible.
type Request struct {
	// Host is in lower-case ASCII. An international name is in its Punycode form, so it cannot pass for another name.
	Host string `json:"host"`
	Port uint16 `json:"port"`
	// Site is the part of Host that somebody has registered: "evil.example" for "github.com.evil.example".
	Site string `json:"site"`
	// Rule is the entry of an allow list that would let the waiting connections go on.
	Rule string `json:"rule"`
	// Since is when the first connection began to wait, and Until is when the last connection will be refused.
	Since time.Time `json:"since"`
	Until time.Time `json:"until"`
	// Tasks are the IDs of the tasks that wait. The guest reports them, and may lie.
	Tasks []string `json:"tasks,omitempty"`
}

// An Outcome says how a wait has ended.
type Outcome int

// The outcomes.
const (
	// Decided means that the policy has changed, and now either allows or denies the destination.
	Decided Outcome = iota
	TimedOut
	// TooMany means that the user was not asked, because the guest has asked for too many names.
	TooMany
)

// A Queue holds the requests of one guest.
type Queue struct {
	notify            func(Request)
	requests, notices *rate.Limiter

	mu      sync.Mutex
	pending []*pendingRequest
	// changed is closed and replaced whenever the policy has changed.
	changed chan struct{}
}

// A pendingRequest is a Request that at least one connection is waiting on.
type pendingRequest struct {
	Request
	waiters int
	// undecided comes from the first waiter. A decided request stays in the queue until its waiters have woken up, so
	// Pending calls undecided to leave such a request out.
	undecided func() bool
}

// NewQueue returns an empty queue. The queue calls notify, in a new goroutine, to tell the user of a new request. Those
// calls are rate-limited.
func NewQueue(notify func(Request)) *Queue {
	return &Queue{
		notify:   notify,
		requests: rate.NewLimiter(rate.Every(requestInterval), requestBurst),
		notices:  rate.NewLimiter(rate.Every(noticeInterval), noticeBurst),
		changed:  make(chan struct{}),
	}
}

// Wait adds a request for a named destination to the queue, and blocks until undecided returns false or the timeout has
// passed. undecided is called again after each [Queue.PolicyChanged].
func (q *Queue) Wait(
	ctx context.Context, to netrule.Destination, timeout time.Duration, undecided func() bool,
) Outcome {
	request := q.join(to, timeout, undecided)
	if request == nil {
		return TooMany
	}
	defer q.leave(request)

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		// Get the channel before calling undecided, so that a change of policy just after the call is not missed.
		q.mu.Lock()
		changed := q.changed
		q.mu.Unlock()
		if !undecided() {
			return Decided
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return TimedOut
		}
	}
}

// join adds a waiter to the request for a destination, and creates the request if there is none. It returns nil if a
// limit forbids a new request.
func (q *Queue) join(to netrule.Destination, timeout time.Duration, undecided func() bool) *pendingRequest {
	q.mu.Lock()
	defer q.mu.Unlock()
	now := time.Now()
	rule := to.Rule().String()
	for _, request := range q.pending {
		if request.Rule == rule {
			request.waiters++
			request.Until = now.Add(timeout)
			return request
		}
	}
	if len(q.pending) >= maxPending || !q.requests.Allow() {
		return nil
	}

	request := &pendingRequest{
		Request: Request{
			Host:  to.Name,
			Port:  to.Port,
			Site:  siteOf(to.Name),
			Rule:  rule,
			Since: now,
			Until: now.Add(timeout),
		},
		waiters:   1,
		undecided: undecided,
	}
	q.pending = append(q.pending, request)
	if q.notices.Allow() {
		go q.notify(request.Request)
	}
	return request
}

func (q *Queue) leave(request *pendingRequest) {
	q.mu.Lock()
	defer q.mu.Unlock()
	request.waiters--
	q.pending = slices.DeleteFunc(q.pending, func(r *pendingRequest) bool { return r.waiters == 0 })
}

func siteOf(host string) string {
	site, err := publicsuffix.EffectiveTLDPlusOne(host)
	if err != nil { // The name is itself a public suffix.
		return host
	}
	return site
}

// PolicyChanged makes every waiter check whether its destination is still undecided.
func (q *Queue) PolicyChanged() {
	q.mu.Lock()
	defer q.mu.Unlock()
	close(q.changed)
	q.changed = make(chan struct{})
}

// Pending returns the requests that wait for a decision, oldest first.
func (q *Queue) Pending() []Request {
	q.mu.Lock()
	defer q.mu.Unlock()
	var requests []Request
	for _, request := range q.pending {
		if request.undecided() {
			requests = append(requests, request.Request)
		}
	}
	return requests
}

// Caution returns what the user should notice about the request's name before deciding, or "".
func (r Request) Caution() string {
	var notes []string
	if r.Site != r.Host {
		notes = append(notes, "part of "+r.Site)
	}
	hasPunycodeLabel := strings.Contains("."+r.Host, ".xn--")
	if hasPunycodeLabel {
		notes = append(notes, "an international name, which may imitate another name")
	}
	return strings.Join(notes, "; ")
}
