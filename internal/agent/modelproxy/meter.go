package modelproxy

import (
	"bytes"
	"cmp"
	"io"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/config"
)

// Tokens holds token counts in the categories by which they are priced. Input therefore excludes the tokens that were
// read from a cache or written to a cache.
type Tokens struct {
	Input      int64 `json:"input"`
	Output     int64 `json:"output"`
	CacheRead  int64 `json:"cache_read"`
	CacheWrite int64 `json:"cache_write"`
}

// Total returns the sum of all categories, which is what a budget counts.
func (t Tokens) Total() int64 { return t.allInput() + t.Output }

// allInput returns the number of input tokens, whether or not they involved a cache.
func (t Tokens) allInput() int64 { return t.Input + t.CacheRead + t.CacheWrite }

func (t Tokens) plus(other Tokens) Tokens {
	return Tokens{
		Input:      t.Input + other.Input,
		Output:     t.Output + other.Output,
		CacheRead:  t.CacheRead + other.CacheRead,
		CacheWrite: t.CacheWrite + other.CacheWrite,
	}
}

// dollars returns the cost of the tokens. A price is in dollars for a million tokens.
func (t Tokens) dollars(price config.Price) float64 {
	const million = 1e6
	input := float64(t.Input)*price.Input +
		float64(t.CacheRead)*price.CacheRead +
		float64(t.CacheWrite)*price.CacheWrite
	return (input + float64(t.Output)*price.Output) / million
}

// A Call records one request to a model, and what the request cost.
type Call struct {
	Agent, Task, Provider, Model string
	Tokens
	// USD is the cost in dollars. It is meaningful only if Priced is true.
	USD float64
	// Priced says that every model that the call used has a price.
	Priced bool
	// Estimated says that the call ended before the provider had reported its final usage.
	Estimated bool
}

// A meter reads the usage from a response on its way to the guest, without delaying the response. It updates the call's
// reservation in the budget before the guest receives the bytes. That way, the guest's next call finds the budget up to
// date.
type meter struct {
	// ReadCloser is the body of the response. It is nil until the response arrives.
	io.ReadCloser
	isStream bool

	api         api
	provider    config.Provider
	reservation *reservation
	// requestedModel is the model that the request named.
	requestedModel string

	call Call
	// usage merges all the usage reports that the provider has sent so far.
	usage usageReport
	// line holds the current, incomplete line of a stream. If the response is not a stream, line holds the body so far.
	line       []byte
	eventCount int64
	// hasOutput says that the model has produced something.
	hasOutput bool
	// failedEarly says that the provider reported an error before the model produced anything.
	failedEarly bool
}

func (m *meter) Read(p []byte) (int, error) {
	const maxLineSize = 32 << 20
	n, err := m.ReadCloser.Read(p)
	for part := range bytes.Lines(p[:n]) {
		if len(m.line) < maxLineSize { // The rest of a longer line reaches the guest, but is not parsed.
			m.line = append(m.line, part...)
		}
		if m.isStream && bytes.HasSuffix(part, []byte("\n")) {
			m.consumeLine()
		}
	}
	if err == io.EOF {
		m.consumeLine()
	}
	return n, err
}

// consumeLine accounts for the content of m.line, and empties it.
func (m *meter) consumeLine() {
	data, isEvent := eventData(m.line)
	m.line = m.line[:0]
	if isEvent {
		m.countEvent(data)
	}
	mayReportUsage := bytes.Contains(data, []byte(`"usage`)) // This matches Google's "usageMetadata" too.
	if mayReportUsage {
		m.addReport(m.api.parseUsage(gjson.ParseBytes(data)))
	}
}

// countEvent counts one event of a stream, and notes whether output or an error comes first.
func (m *meter) countEvent(data []byte) {
	m.eventCount++
	if m.hasOutput || m.failedEarly {
		return
	}
	event := gjson.ParseBytes(data)
	_, m.failedEarly = errorOf(event)
	m.hasOutput = !m.failedEarly && !isPreamble(event)
}

// addReport merges a report into the call's usage. Each report has the totals so far, but may leave a count out, which
// then reads as 0.
func (m *meter) addReport(report usageReport) {
	// Input can fall, when a later report says that some of the input came from a cache. So the newest split between Input
	// and CacheRead wins.
	if report.allInput() > 0 {
		m.usage.Input = max(0, report.Input)
		m.usage.CacheRead = cmp.Or(report.CacheRead, m.usage.CacheRead)
	}
	// These two counts only grow.
	m.usage.CacheWrite = max(m.usage.CacheWrite, report.CacheWrite)
	m.usage.Output = max(m.usage.Output, report.Output)

	m.usage.model = cmp.Or(report.model, m.usage.model)
	m.usage.final = m.usage.final || report.final
	if len(report.iterations) > 0 {
		m.usage.iterations = report.iterations
	}
	m.charge()
}

// charge computes the call's tokens and cost from its usage, and updates the reservation.
func (m *meter) charge() {
	model := cmp.Or(m.usage.model, m.requestedModel)
	iterations := m.usage.iterations
	if len(iterations) == 0 { // An ordinary call runs its model once.
		iterations = []iteration{{Tokens: m.usage.Tokens}}
	}

	m.call.Model = model
	m.call.Tokens = Tokens{}
	m.call.USD = 0
	m.call.Priced = true
	for _, it := range iterations {
		iterationModel := cmp.Or(it.model, model)
		price, priced := m.priceOf(iterationModel)
		if !priced {
			// The record and the budget's error should name the model that needs a price.
			m.call.Model = iterationModel
			m.call.Priced = false
		}
		m.call.Tokens = m.call.plus(it.Tokens)
		m.call.USD += it.dollars(price)
	}

	const maxNameLength = 200
	m.call.Model = m.call.Model[:min(len(m.call.Model), maxNameLength)]
	m.reservation.update(m.call)
}

// priceOf returns the price of a model that the response names, and whether the model has a price.
func (m *meter) priceOf(model string) (config.Price, bool) {
	price, priced := m.provider.PriceOf(model)

	// A request may name an alias, such as "m-latest", while the response has the full name, such as "m-2025". The
	// configuration may have a price only for the alias.
	//
	// The alias's price is used only if the full name starts like the alias, because requestedModel cannot be trusted. A
	// guest could put "model" in its request twice, so that the proxy reads a cheap model and the provider runs an
	// expensive one.
	matchesAlias := strings.HasPrefix(model, strings.TrimSuffix(m.requestedModel, "-latest"))
	if !priced && matchesAlias {
		price, priced = m.provider.PriceOf(m.requestedModel)
	}
	if !priced {
		return m.provider.ListPriceOf(model)
	}
	return price, true
}

// finish charges for a response that has ended, and reports whether the call is billed. It estimates the usage that the
// provider did not report, so that the guest cannot evade a budget by hanging up. requestBytes is the size of the
// request's body, and generatesText is false for a call such as an embedding.
func (m *meter) finish(requestBytes int64, generatesText bool) (billed bool) {
	const (
		bytesPerToken = 4
		// assumedOutputTokens is charged for a response that is not a stream, and so has no events to count.
		assumedOutputTokens = 8192
	)
	if m.usage.final {
		failedForFree := m.failedEarly && m.call.Total() <= 0
		return !failedForFree
	}
	if m.failedEarly { // Discard any preliminary counts that came before the error.
		m.usage.Tokens = Tokens{}
		m.charge()
		return false
	}

	if m.usage.allInput() == 0 {
		m.usage.Input = requestBytes/bytesPerToken + 1
	}
	m.usage.Output = max(m.usage.Output, m.eventCount) // Each event counts as one token.
	if generatesText && !m.isStream {
		m.usage.Output = max(m.usage.Output, assumedOutputTokens)
	}
	m.call.Estimated = true
	m.charge()
	return true
}
