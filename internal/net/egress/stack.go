// Package egress is the host's end of a guest's network interface. It terminates the guest's connections in a
// user-space network stack, checks each against the policy, and makes the allowed connections again from the host. No
// packet from the guest ever reaches a real network.
package egress

import (
	"crypto/x509"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
)

// These limits bound the resources that a guest can make the host hold.
const (
	maxQueuedFrames = 256
	maxHandshakes   = 1024
	maxTCPFlows     = 4096
	maxWaiting      = 1024
	maxUDPFlows     = 1024
	maxPings        = 256
	maxTCPBuffer    = 256 << 10
	maxRequests     = 1024
	maxHTTP2Streams = 100
	maxHeaderBytes  = 64 << 10
)

// Settings are the part of a [Stack]'s configuration that can change while the guest runs.
type Settings struct {
	Policy netrule.Policy
	// Swaps say which secrets replace the guest's placeholders in requests to which servers.
	Swaps secret.Swaps
	// AskTimeout is how long a connection to an unlisted name waits for the user. If it is zero, the user is not asked.
	AskTimeout time.Duration
}

// Options are the part of a [Stack]'s configuration that is fixed when the Stack is created.
type Options struct {
	Log   *slog.Logger
	Audit *audit.Log
	// Authority signs the certificates with which the Stack intercepts TLS. Without it, no secret is put into a request,
	// and HTTPS is refused to a name that the policy allows only through request rules.
	Authority *certs.Authority
	// Approvals holds the connections that wait for the user. If it is nil, the user is never asked.
	Approvals *approval.Queue
	// ExtraCAs are PEM certificates that the Stack trusts, besides the system's, for its own TLS connections.
	ExtraCAs []byte
}

// A Stack serves the network of one guest.
type Stack struct {
	Options
	// Ledger records each verdict.
	Ledger Ledger

	settings atomic.Pointer[Settings]
	roots    func() *x509.CertPool
	proxy    proxyFunc
	local    localNetworks
	resolver resolver
	aliases  aliasTable

	// Each of these semaphores holds a token for every open flow or request of its kind. DNS has its own semaphore, so
	// that a flood of other flows cannot stop lookups. waitingSlots is for connections that await the user's approval.
	tcpSlots, udpSlots, dnsSlots, pingSlots, requestSlots, waitingSlots chan struct{}

	// mu guards flows, and also the fields of each flow that [Stack.Update] checks.
	mu    sync.Mutex
	flows map[*flow]bool
}

// New returns a Stack. If this process's environment names a proxy, the Stack uses that proxy.
func New(settings Settings, opts Options) (*Stack, error) {
	proxy, err := proxyFromEnvironment()
	if err != nil {
		return nil, err
	}
	s := &Stack{
		Options:      opts,
		roots:        sync.OnceValue(func() *x509.CertPool { return certs.Pool(opts.ExtraCAs) }),
		proxy:        proxy,
		tcpSlots:     make(chan struct{}, maxTCPFlows),
		udpSlots:     make(chan struct{}, maxUDPFlows),
		dnsSlots:     make(chan struct{}, maxTCPFlows),
		pingSlots:    make(chan struct{}, maxPings),
		requestSlots: make(chan struct{}, maxRequests),
		waitingSlots: make(chan struct{}, maxWaiting),
		flows:        map[*flow]bool{},
	}
	s.settings.Store(&settings)
	return s, nil
}

// Update applies new settings, and cuts off the open connections that the new settings do not allow.
func (s *Stack) Update(settings Settings) {
	s.settings.Store(&settings)
	if s.Approvals != nil {
		s.Approvals.PolicyChanged()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for f := range s.flows {
		if verdict, refused := f.findRefusal(); refused {
			verdict.Reason = "cut, as the list has changed"
			s.record(f.Destination, verdict)
			f.cancel()
		}
	}
}

// decide returns the current policy's verdict on a destination. The Stack's own DNS server is always allowed.
func (s *Stack) decide(d netrule.Destination) netrule.Verdict {
	if netip.AddrPortFrom(d.Addr, d.Port) == netrule.Resolver && d.Name == "" {
		return netrule.Verdict{Allowed: true, Private: true}
	}
	local, err := s.local.current()
	if err != nil {
		return netrule.Verdict{Reason: "the host's own addresses are unknown: " + err.Error()}
	}
	return s.settings.Load().Policy.Decide(d, local)
}

// record writes a verdict to the ledger and the audit log. If the verdict is a refusal, record also writes it to s.Log.
func (s *Stack) record(d netrule.Destination, verdict netrule.Verdict) {
	s.log(s.Ledger.Add(d, verdict))
}

// recordRequest is like record, for one HTTP request to a destination. It returns the request's entry in the ledger.
func (s *Stack) recordRequest(d netrule.Destination, request netrule.Request, verdict netrule.Verdict) Entry {
	entry := s.Ledger.count(newRequestEntry(d, request, verdict))
	s.log(entry)
	return entry
}

func (s *Stack) log(entry Entry) {
	event := audit.Event{
		Kind:    audit.Network,
		Action:  "allowed",
		Subject: entry.Subject(),
		Detail:  entry.Reason,
	}
	if !entry.Allowed {
		event.Action = "refused"
		s.Log.Info("refused", "to", event.Subject, "why", entry.Reason)
	}

	// New destinations have their own rate limit, so that repeats cannot crowd them out of the audit log.
	rateLimitKey := "again"
	if entry.Count == 1 {
		rateLimitKey = "first"
	}
	s.Audit.AddLimited(rateLimitKey, event)
}
