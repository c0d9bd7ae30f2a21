package modelproxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
)

// An exchange is one request from the guest to a provider, together with its retries and its response.
type exchange struct {
	session *Session
	route   Route
	api     api
	// path is the request's path within the provider's API.
	path string
	body []byte
	// meter is nil for a call that is free.
	meter *meter
	// failure says why the latest attempt has failed. A call with a failure is not billed, so failure is empty whenever
	// the provider may have done the work.
	failure string
}

var discardLog = log.New(io.Discard, "", 0)

// forward sends the request to the provider, and streams the response to the guest.
func (x *exchange) forward(w http.ResponseWriter, r *http.Request) {
	reverseProxy := &httputil.ReverseProxy{
		Rewrite:        func(*httputil.ProxyRequest) {}, // [exchange.send] rewrites each attempt separately.
		Transport:      x,
		ModifyResponse: x.filterResponse,
		FlushInterval:  -1, // Flush after every write.
		ErrorLog:       discardLog,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			writeError(w, http.StatusBadGateway, err.Error())
		},
	}
	reverseProxy.ServeHTTP(w, r)
}

// RoundTrip sends the request. If the session has RetryOverload and the call is billed, it sends the request again for
// as long as the provider is overloaded.
func (x *exchange) RoundTrip(r *http.Request) (*http.Response, error) {
	isBilled := x.meter != nil
	if !x.session.RetryOverload || !isBilled {
		return x.sendWithValidKey(r)
	}
	for {
		response, err := x.sendWithValidKey(r)
		if err != nil {
			return nil, err
		}
		if !isOverloaded(response) {
			x.session.backoff.reset()
			return response, nil
		}
		delay, retry := x.session.backoff.next(time.Now(), response)
		if !retry {
			return response, nil
		}

		_ = response.Body.Close()
		x.failure = "overloaded"
		x.audit("delayed", fmt.Sprintf("overloaded or rate-limited; the next attempt is in %s", delay.Round(time.Second)))
		select {
		case <-time.After(delay):
		case <-r.Context().Done():
			return nil, r.Context().Err()
		}
	}
}

// sendWithValidKey sends the request. If the provider rejects the key and a newer key is available, it sends the
// request once more.
func (x *exchange) sendWithValidKey(r *http.Request) (*http.Response, error) {
	response, err := x.send(r)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusUnauthorized {
		return response, nil
	}

	renewed := x.renewKey(r.Context())
	if !renewed {
		return response, nil
	}
	_ = response.Body.Close()
	return x.send(r)
}

// renewKey asks for a newer key for the route, and reports whether it got a different key.
func (x *exchange) renewKey(ctx context.Context) bool {
	key, err := x.newestKey(ctx)
	if err != nil {
		x.audit("failed", "reading the key again: "+err.Error())
		return false
	}
	if bytes.Equal(key.Value, x.route.Key.Value) {
		return false
	}

	x.route.Key = key
	x.session.replaceRoute(x.route)
	return true
}

func (x *exchange) newestKey(ctx context.Context) (secret.Key, error) {
	switch {
	case x.route.Refresher != nil:
		return x.route.Refresher.Renew(ctx, x.route.Key)
	case x.session.RenewKey != nil:
		return x.session.RenewKey(ctx, x.route)
	default:
		return x.route.Key, nil
	}
}

// send makes one attempt, and sets or clears x.failure.
func (x *exchange) send(r *http.Request) (*http.Response, error) {
	x.failure = "no answer" // This stands until the attempt is known to have reached the provider.
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	out, err := x.newProviderRequest(r)
	if err != nil {
		return nil, err
	}

	response, err := x.session.proxy.transport().RoundTrip(out)
	if err != nil {
		_, networkFailed := errors.AsType[*net.OpError](err)
		guestHungUp := r.Context().Err() != nil
		if guestHungUp && !networkFailed {
			x.failure = "" // The provider may still be working on the call, so the call is billed.
		}
		return nil, fmt.Errorf("cannot reach %s: %w", out.URL.Host, err)
	}
	isRedirectOrError := response.StatusCode >= http.StatusMultipleChoices
	if isRedirectOrError {
		x.failure = response.Status
		return response, nil
	}

	x.failure = ""
	if x.meter != nil {
		labelUntypedStream(response)
		x.meter.isStream = isEventStream(response)
	}
	return response, nil
}

// newProviderRequest returns a copy of the guest's request that is addressed to the provider and has a fresh body.
func (x *exchange) newProviderRequest(r *http.Request) (*http.Request, error) {
	out := r.Clone(r.Context())
	if err := x.api.rewrite(out, x.route, x.path); err != nil {
		return nil, err
	}

	out.Body = http.NoBody
	out.ContentLength = int64(len(x.body))
	out.TransferEncoding = nil
	if len(x.body) > 0 {
		out.Body = io.NopCloser(bytes.NewReader(x.body))
		// GetBody lets the transport move the request to a new connection, if the provider is closing the old one.
		out.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(x.body)), nil }
	}
	return out, nil
}

// filterResponse prepares the provider's response for the guest. It masks the key in an error response, and passes a
// billed response through the meter.
func (x *exchange) filterResponse(response *http.Response) error {
	response.Header.Del("Set-Cookie")
	if x.failure != "" {
		return maskSecrets(response, x.route.Key.Secrets())
	}
	if x.meter != nil {
		x.meter.ReadCloser = response.Body
		response.Body = x.meter
	}
	return nil
}

// finishBilling ends a billed call. It charges the budget, and records what the call used.
func (x *exchange) finishBilling() {
	defer x.meter.reservation.commit()
	if x.failure != "" {
		x.audit("failed", x.failure)
		return
	}
	generatesText := !nonGeneratingPaths().MatchString(x.path)
	billed := x.meter.finish(int64(len(x.body)), generatesText)
	if !billed {
		x.audit("failed", "the provider ended the stream with an error")
		return
	}

	// The call is recorded in the background, because recording is slow, and the guest's next request may be waiting for
	// this connection.
	x.session.calls.Go(func() {
		call := x.meter.call
		x.audit("called", fmt.Sprintf("%d tokens in, %d out", call.allInput(), call.Output))
		x.session.proxy.record(call)
	})
}

// audit writes an event about the call to the audit log.
func (x *exchange) audit(action, detail string) {
	event := audit.Event{
		Kind:    audit.Model,
		Agent:   x.session.Agent,
		Task:    x.session.Task,
		Action:  action,
		Subject: x.route.Name,
		Detail:  detail,
	}
	if x.meter != nil {
		event.Subject += " " + x.meter.call.Model
	}
	x.session.proxy.audit.AddLimited(event.Task, event)
}

// maskSecrets replaces each secret in the headers and body of an error response. It keeps only the first MiB of the
// body, and changes nothing else.
func maskSecrets(response *http.Response, secrets []string) error {
	const (
		maxBodySize = 1 << 20
		mask        = "[the key]"
	)
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxBodySize))
	if err != nil {
		return fmt.Errorf("reading the provider's error: %w", err)
	}

	for _, value := range secrets {
		body = bytes.ReplaceAll(body, []byte(value), []byte(mask))
		for _, values := range response.Header {
			for i := range values {
				values[i] = strings.ReplaceAll(values[i], value, mask)
			}
		}
	}

	response.Body = io.NopCloser(bytes.NewReader(body))
	response.ContentLength = int64(len(body))
	response.Header.Set("Content-Length", strconv.Itoa(len(body)))
	return nil
}
