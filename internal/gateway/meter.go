package gateway

import (
	"bytes"
	"cmp"
	"io"
	"strings"
	"sync/atomic"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
)

// Tokens are counted as they are priced, so Input has none that came from a cache or went to one.
type Tokens struct {
	Input      int64 `json:"input"`
	Output     int64 `json:"output"`
	CacheRead  int64 `json:"cache_read"`
	CacheWrite int64 `json:"cache_write"`
}

// Total returns the sum, which is what a budget counts.
func (t Tokens) Total() int64 { return t.Input + t.Output + t.CacheRead + t.CacheWrite }

// A Call is one request to a model.
type Call struct {
	Agent, Task, Provider, Model string
	Tokens
	// USD means something only if it is Priced.
	USD    float64
	Priced bool
	// Estimated says that the call ended before its provider had said what it used.
	Estimated bool
}

// A meter reads the usage in a response on its way to the guest, and delays none of it. It
// charges before the guest has the bytes, so the guest's next call finds the budget up to date.
type meter struct {
	io.ReadCloser
	api      api
	provider config.Provider
	pass     *Pass
	// asked is the model that the request named.
	asked string
	sent  atomic.Int64

	call     Call
	isStream bool
	pending  []byte
	events   int64
	final    bool
}

func (m *meter) Read(p []byte) (int, error) {
	const longest = 32 << 20 // of an event, or of a response that is not a stream
	n, err := m.ReadCloser.Read(p)
	for rest := p[:n]; len(rest) > 0; {
		line, after, whole := rest, []byte(nil), false
		if m.isStream {
			line, after, whole = bytes.Cut(rest, []byte("\n"))
		}
		if rest = after; len(m.pending) < longest {
			m.pending = append(m.pending, line...)
		}
		if whole {
			m.take()
		}
	}
	if err == io.EOF {
		m.take()
	}
	return n, err
}

func (m *meter) take() {
	event, isData := bytes.CutPrefix(m.pending, []byte("data:"))
	if m.pending = m.pending[:0]; isData {
		m.events++
	}
	if !bytes.Contains(event, []byte(`"usage`)) {
		return
	}
	// Each count is the call's so far.
	seen, now := m.api.usage(gjson.ParseBytes(event)), m.call
	if seen.Input+seen.CacheRead > 0 {
		now.Input, now.CacheRead = max(0, seen.Input), cmp.Or(seen.CacheRead, now.CacheRead)
	}
	now.Output, now.CacheWrite = max(now.Output, seen.Output), max(now.CacheWrite, seen.CacheWrite)
	now.Model, m.final = cmp.Or(seen.model, now.Model), m.final || seen.final
	m.charge(now)
}

func (m *meter) charge(now Call) {
	const million, longestName = 1e6, 200
	now.Model = now.Model[:min(len(now.Model), longestName)]
	price, priced := m.provider.PriceOf(now.Model)
	// A provider answers to an alias with the full name. A guest can make a request seem to name any model.
	if !priced && strings.HasPrefix(now.Model, strings.TrimSuffix(m.asked, "-latest")) {
		price, priced = m.provider.PriceOf(m.asked)
	}
	now.Priced = priced
	now.USD = (float64(now.Input)*price.Input + float64(now.Output)*price.Output + float64(now.CacheRead)*price.CacheRead + float64(now.CacheWrite)*price.CacheWrite) / million
	m.pass.charge(m.call, now)
	m.call = now
}

// settle guesses at what the provider did not say, so that hanging up is no way round a budget.
func (m *meter) settle(generates bool) {
	const bytesPerToken, unseenOutput = 4, 8192
	if m.final {
		return
	}
	now := m.call
	if now.Estimated = true; now.Input+now.CacheRead+now.CacheWrite == 0 {
		now.Input = m.sent.Load()/bytesPerToken + 1
	}
	if now.Output = max(now.Output, m.events); generates && !m.isStream {
		now.Output = max(now.Output, unseenOutput)
	}
	m.charge(now)
}

// A countedBody is a request's, which another goroutine reads.
type countedBody struct {
	io.Reader
	count *atomic.Int64
}

func (b countedBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	b.count.Add(int64(n))
	return n, err
}
