package keeperclient

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

var (
	// errHungUp means that the keeper hung up without a response. Either the keeper has just ended,
	// or it is from before the HTTP API. See legacy.go.
	errHungUp = errors.New("the sandbox's keeper hung up")

	errUnresponsive = hint.Wrap(errors.New("the sandbox's keeper does not answer"), UnresponsiveHint)
)

// A request is one use of a route.
type request struct {
	route string
	// id replaces {id} in the route. By default it is the ID of the machine.
	id    string
	query string
	// body is sent as JSON, unless it is nil.
	body    any
	upgrade bool
}

// call makes a request. It decodes the response into result, unless result is nil.
func (m Machine) call(ctx context.Context, route string, body, result any) error {
	response, err := m.send(ctx, request{route: route, body: body})
	if err != nil {
		return err
	}
	defer response.Close()
	if result == nil {
		return nil
	}
	if err := json.NewDecoder(response).Decode(result); err != nil {
		return keeperapi.ErrNotRunning // the keeper ended in the middle of its response
	}
	return nil
}

// upgrade makes a request after which the connection switches from HTTP to the frames of package proto.
func (m Machine) upgrade(ctx context.Context, route string, body any) (*proto.Conn, error) {
	response, err := m.send(ctx, request{route: route, body: body, upgrade: true})
	if err != nil {
		return nil, err
	}
	stream, ok := response.(io.ReadWriteCloser)
	if !ok {
		return nil, errors.Join(errors.New("the keeper did not upgrade the connection"), response.Close())
	}
	return proto.NewTrustedConn(stream), nil
}

// send makes a request, and returns the body of a successful response. ctx limits only the wait for the
// response's header. The connection then stays open until the caller closes the body.
func (m Machine) send(ctx context.Context, r request) (io.ReadCloser, error) {
	// Cancelling a request's context also closes its response, which must outlive ctx. So the request has a context of its
	// own, which ctx and the timeout can cancel only until send returns.
	requestCtx, abort := context.WithCancelCause(context.Background())
	stopWatching := context.AfterFunc(ctx, func() { abort(context.Cause(ctx)) })
	defer stopWatching()
	timeout := time.AfterFunc(keeperapi.ResponseTimeout, func() { abort(errUnresponsive) })
	defer timeout.Stop()
	// Any first byte stops the timeout, including that of the "102 Processing" with which a slow request begins.
	trace := &httptrace.ClientTrace{GotFirstResponseByte: func() { timeout.Stop() }}

	httpRequest, err := m.newRequest(httptrace.WithClientTrace(requestCtx, trace), r)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return dialSocket(m.dir) },
	}
	response, err := transport.RoundTrip(httpRequest)
	switch {
	case err == nil && response.StatusCode < http.StatusBadRequest:
		return response.Body, nil
	case err == nil:
		return nil, readError(response)
	case requestCtx.Err() != nil: // ctx was cancelled, or the keeper did not answer in time
		return nil, context.Cause(requestCtx)
	case errors.Is(err, keeperapi.ErrNotRunning): // dialSocket failed
		return nil, keeperapi.ErrNotRunning
	default:
		return nil, errHungUp
	}
}

func (m Machine) newRequest(ctx context.Context, r request) (*http.Request, error) {
	method, path, _ := strings.Cut(r.route, " ")
	address := url.URL{
		Scheme:   "http",
		Host:     "keeper",
		Path:     strings.Replace(path, "{id}", cmp.Or(r.id, m.id), 1),
		RawQuery: r.query,
	}

	var body bytes.Buffer
	if r.body != nil {
		if err := json.NewEncoder(&body).Encode(r.body); err != nil {
			return nil, err
		}
	}
	httpRequest, err := http.NewRequestWithContext(ctx, method, address.String(), &body)
	if err != nil {
		return nil, err
	}
	if r.upgrade {
		httpRequest.Header.Set("Connection", "Upgrade")
		httpRequest.Header.Set("Upgrade", keeperapi.FramesProtocol)
	}
	return httpRequest, nil
}

// readError returns the error in the body of a response, and closes the body.
func readError(response *http.Response) error {
	defer response.Body.Close()
	var failure keeperapi.Error
	if err := json.NewDecoder(response.Body).Decode(&failure); err != nil {
		// An error response lacks JSON only if it comes from the keeper's router, which means that the keeper does not have
		// the route.
		return hint.Wrap(
			fmt.Errorf("the sandbox was started by another version of vivarium, which answers %q", response.Status),
			"run `vivarium stop` once its tasks have ended, and start it again")
	}
	return failure.Decode()
}

// dialSocket connects to the keeper's socket. Any failure means that no keeper is listening.
func dialSocket(dir state.Dir) (*net.UnixConn, error) {
	var conn *net.UnixConn
	err := keeperapi.WithSocketAddress(dir, func(address *net.UnixAddr) (err error) {
		conn, err = net.DialUnix("unix", nil, address)
		return err
	})
	if err != nil {
		return nil, keeperapi.ErrNotRunning
	}
	return conn, nil
}
