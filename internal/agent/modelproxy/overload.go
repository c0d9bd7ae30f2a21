package modelproxy

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/tidwall/gjson"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// This file recognises that a provider is overloaded or rate-limiting, and decides how long to wait.

// MaxOverloadWait is how long the proxy keeps retrying the calls of an agent that has RetryOverload set.
const MaxOverloadWait = time.Hour

// statusOverloaded is the non-standard HTTP status with which Anthropic reports an overload.
const statusOverloaded = 529

var (
	overloadStatuses = []int{http.StatusTooManyRequests, http.StatusServiceUnavailable, statusOverloaded}
	overloadCodes    = []string{"rate_limit_exceeded", "server_is_overloaded"}
	// permanentLimit matches the rate-limit errors that waiting does not fix. OpenAI sends such an error if the account
	// has no credit, or if one request exceeds the whole limit. Google sends such an error for a daily quota or a quota of
	// zero.
	permanentLimit = lazy.Regexp(`insufficient_quota|Request too large|PerDay|Daily|limit: 0([^.\d]|$)`)
)

// isOverloaded reports whether a response rejects its call because of an overload or a rate limit that will pass. It
// reads the start of the response's body, but leaves the whole body readable.
func isOverloaded(response *http.Response) bool {
	body := peekBody(response)
	if slices.Contains(overloadStatuses, response.StatusCode) {
		message, _ := io.ReadAll(body) // If the body cannot be read, the status alone decides.
		return !permanentLimit().Match(message)
	}
	if response.StatusCode != http.StatusOK || !isEventStream(response) {
		return false
	}

	// A provider can also answer with status 200, and then report the overload in the stream.
	failure, failed := errorOf(firstEventAfterPreamble(body))
	if !failed || permanentLimit().MatchString(failure.Raw) {
		return false
	}
	code := failure.Get("code")
	return slices.Contains(overloadCodes, code.Str) || slices.Contains(overloadStatuses, int(code.Int()))
}

// peekBody returns a reader for looking at the start of a response's body without consuming it. It replaces
// response.Body with a reader that replays the peeked bytes, and then continues with the rest.
func peekBody(response *http.Response) io.Reader {
	const maxPeeked = 4 << 20
	var peeked bytes.Buffer
	body := response.Body
	response.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(&peeked, body), body}
	return io.TeeReader(io.LimitReader(body, maxPeeked), &peeked)
}

// firstEventAfterPreamble skips the events that open a stream, such as "message_start", and returns the next event. It
// returns an empty result if the stream ends first.
func firstEventAfterPreamble(stream io.Reader) gjson.Result {
	lines := bufio.NewReader(stream)
	for {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return gjson.Result{}
		}
		data, isEvent := eventData(line)
		if !isEvent {
			continue
		}
		event := gjson.ParseBytes(data)
		if !isPreamble(event) {
			return event
		}
	}
}

// A backoff spaces out the retries of one session.
type backoff struct {
	minDelay, maxDelay time.Duration
	// maxTotal is how long an overload may last before the proxy gives up. It covers all the session's calls together,
	// because the agent retries too. With a limit for each call, each of the agent's retries would start the wait over.
	maxTotal time.Duration

	mu sync.Mutex
	// since is when the overload began, or zero if the last call was served.
	since time.Time
}

// next returns how long to wait after an overloaded response, or false if it is time to give up.
func (b *backoff) next(now time.Time, response *http.Response) (delay time.Duration, retry bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.since.IsZero() {
		b.since = now
	}

	// The delay is as long as the overload has lasted so far, which makes it double with each retry.
	elapsed := now.Sub(b.since)
	delay = min(max(elapsed, b.minDelay), b.maxDelay)
	delay = max(delay, retryAfter(response))
	return delay, elapsed+delay <= b.maxTotal
}

// reset notes that the provider has served a call.
func (b *backoff) reset() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.since = time.Time{}
}

// retryAfter returns the delay in a response's Retry-After header, or 0 unless that header is a number of seconds.
func retryAfter(response *http.Response) time.Duration {
	seconds, err := strconv.ParseInt(response.Header.Get("Retry-After"), 10, 32)
	if err != nil {
		return 0
	}
	return time.Duration(seconds) * time.Second
}
