package egress

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// An Entry counts the allowed, or the refused, attempts to reach one destination. Its fields appear in --json output,
// and are stored.
//
// The public package runner exports this type as runner.Destination, so its fields must stay compatible.
type Entry struct {
	// Protocol is "tcp", "udp", "icmp" for a ping, "dns" for a lookup, or "http" for a request that a rule has judged.
	Protocol string `json:"protocol"`
	To       string `json:"to"`
	// Method and Path are set for a request. The requests that one rule has allowed share an entry, which has the path of
	// the latest request. The query is left out, because it may hold a token.
	Method  string `json:"method,omitempty"`
	Path    string `json:"path,omitempty"`
	Allowed bool   `json:"allowed"`
	Reason  string `json:"reason"`
	// Setting and Rule say how to allow a refused destination: by adding Rule to the list that Setting names.
	Setting string    `json:"setting,omitempty"`
	Rule    string    `json:"rule,omitempty"`
	Count   int       `json:"count"`
	Last    time.Time `json:"last,omitzero"`
}

// newEntry describes one verdict. A destination that has a name and no port is a DNS lookup, unless it is a ping.
func newEntry(d netrule.Destination, verdict netrule.Verdict) Entry {
	entry := Entry{
		Protocol: "tcp",
		To:       cmp.Or(d.Name, d.Addr.String()),
		Allowed:  verdict.Allowed,
		Reason:   verdict.Reason,
		Setting:  verdict.Setting,
		Last:     time.Now(),
	}
	if d.Name == "" && d.Addr == netrule.Gateway4 {
		entry.To = netrule.HostName
	}

	switch {
	case d.Ping:
		entry.Protocol = "icmp"
	case d.Port == 0 && d.Name != "":
		entry.Protocol = "dns"
		d.Port = 443 // A lookup has no port, so make entry.Rule below suggest the port of HTTPS.
	default:
		entry.To = net.JoinHostPort(entry.To, strconv.Itoa(int(d.Port)))
	}
	if d.UDP {
		entry.Protocol = "udp"
	}

	if entry.Setting != "" {
		entry.Rule = d.Rule().String()
	}
	return entry
}

// newRequestEntry describes the verdict on an HTTP request to a destination.
func newRequestEntry(d netrule.Destination, request netrule.Request, verdict netrule.Verdict) Entry {
	const maxMethodLength, maxPathLength = 20, 200
	entry := newEntry(d, verdict)
	entry.Protocol = "http"
	entry.Method = termtext.Summary(request.Method, maxMethodLength)
	entry.Path = termtext.Summary(request.Path, maxPathLength)
	if entry.Setting != "" {
		entry.Rule = netrule.RuleFor(request, d.Port)
	}
	if entry.Rule == "" { // No rule could allow the request, so there is no setting to suggest.
		entry.Setting = ""
	}
	return entry
}

// Subject names what the entry is about, as in "tcp example.com:443" or "GET example.com:443/docs".
func (e Entry) Subject() string { return cmp.Or(e.Method, e.Protocol) + " " + e.To + e.Path }

// key identifies the attempts that are counted together.
func (e Entry) key() string {
	// Installing a package can make thousands of requests. So allowed requests are grouped by their reason, which names
	// the rule, and not by their path.
	if e.Allowed && e.Method != "" {
		return e.Method + " " + e.To + " " + e.Reason
	}
	return e.Subject()
}

// maxEntries bounds the allowed entries of a [Ledger], and separately the refused entries.
const maxEntries = 1000

// A Ledger counts verdicts by destination. Its zero value is ready for use.
type Ledger struct {
	mu sync.Mutex
	// These maps are bounded separately, so that a flood of one kind of verdict cannot push out the other kind.
	allowed, refused map[string]Entry
	refusals         int64
}

// Add counts a verdict, and returns the updated entry. A full Ledger drops its oldest entry to make room. A destination
// that has a name and no port is counted as a DNS lookup, unless it is a ping.
func (l *Ledger) Add(d netrule.Destination, verdict netrule.Verdict) Entry {
	return l.count(newEntry(d, verdict))
}

func (l *Ledger) count(entry Entry) Entry {
	key := entry.key()

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.allowed == nil {
		l.allowed = map[string]Entry{}
		l.refused = map[string]Entry{}
	}
	entries := l.allowed
	if !entry.Allowed {
		entries = l.refused
		l.refusals++
	}

	entry.Count = entries[key].Count + 1
	isNew := entry.Count == 1
	if isNew && len(entries) >= maxEntries {
		oldest := slices.MinFunc(slices.Collect(maps.Values(entries)), byTime)
		delete(entries, oldest.key())
	}
	entries[key] = entry
	return entry
}

// Refusals returns the total number of refusals, including those whose entries have been dropped.
func (l *Ledger) Refusals() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.refusals
}

// Entries returns the allowed entries and then the refused entries, each from oldest to newest.
func (l *Ledger) Entries() []Entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	allowed := slices.SortedFunc(maps.Values(l.allowed), byTime)
	refused := slices.SortedFunc(maps.Values(l.refused), byTime)
	return append(allowed, refused...)
}

func byTime(a, b Entry) int { return a.Last.Compare(b.Last) }
