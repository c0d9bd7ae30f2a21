package e2b

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"connectrpc.com/connect"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file maps errors to HTTP statuses and to the codes of the Connect RPC protocol. An SDK uses the status or the
// code to choose which exception to raise.

// A statusError is an error whose HTTP status is already known.
type statusError struct {
	status int
	error
}

// unsupported returns the error for a feature of E2B that vivarium lacks. alternative says what to do instead.
func unsupported(feature, alternative string) error {
	return statusError{http.StatusNotImplemented, hint.Wrap(errors.New("vivarium does not support "+feature), alternative)}
}

func (e statusError) Unwrap() error { return e.error }

var fileStatuses = map[proto.FileCause]int{
	proto.FileMissing:   http.StatusNotFound,
	proto.FileExists:    http.StatusConflict,
	proto.FileDenied:    http.StatusForbidden,
	proto.FileWrongType: http.StatusBadRequest,
	proto.DiskFull:      http.StatusInsufficientStorage,
}

func statusOf(err error) int {
	if known, ok := errors.AsType[statusError](err); ok {
		return known.status
	}
	if problem, ok := errors.AsType[*proto.FileProblem](err); ok && fileStatuses[problem.Cause] != 0 {
		return fileStatuses[problem.Cause]
	}
	switch {
	case errors.Is(err, ondemand.ErrNoRoom):
		return http.StatusTooManyRequests
	case errors.Is(err, ondemand.ErrGone):
		return http.StatusBadGateway
	case errors.Is(err, ondemand.ErrPaused):
		return http.StatusConflict
	case errors.Is(err, context.DeadlineExceeded):
		return http.StatusGatewayTimeout
	case errkind.Of(err) == errkind.NotFound:
		return http.StatusNotFound
	case errkind.Of(err) == errkind.NeedsApproval:
		return http.StatusForbidden
	case errkind.Of(err) == errkind.BadRequest, errors.Is(err, runner.ErrNoRoot):
		return http.StatusBadRequest
	}
	return http.StatusInternalServerError
}

func messageOf(err error) string {
	if advice := hint.Of(err); advice != "" {
		return err.Error() + "; " + advice
	}
	return err.Error()
}

func writeError(w http.ResponseWriter, err error) {
	status := statusOf(err)
	writeJSON(w, status, map[string]any{"code": status, "message": messageOf(err)})
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // The client may have gone.
}

var connectCodes = map[int]connect.Code{
	http.StatusBadRequest:     connect.CodeInvalidArgument,
	http.StatusForbidden:      connect.CodePermissionDenied,
	http.StatusNotFound:       connect.CodeNotFound,
	http.StatusConflict:       connect.CodeAlreadyExists,
	http.StatusBadGateway:     connect.CodeUnavailable,
	http.StatusGatewayTimeout: connect.CodeDeadlineExceeded,
}

// connectError returns err with its code in the Connect protocol, or nil if err is nil.
func connectError(err error) error {
	if err == nil {
		return nil
	}
	code, isKnown := connectCodes[statusOf(err)]
	if !isKnown {
		code = connect.CodeInternal
	}
	return connect.NewError(code, errors.New(messageOf(err)))
}

// A handler is an HTTP handler whose error becomes the response. It must not return an error once it has begun to write
// its own response.
type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := h(w, r); err != nil {
		writeError(w, err)
	}
}

// maxMessageSize bounds each request's JSON. The content of files is not JSON, and has no such limit.
const maxMessageSize = 16 << 20

// readJSON decodes a request's body. An empty body leaves value as it is.
func readJSON(r *http.Request, value any) error {
	err := json.NewDecoder(http.MaxBytesReader(nil, r.Body, maxMessageSize)).Decode(value)
	if err != nil && !errors.Is(err, io.EOF) {
		return badRequest("the request's JSON is not valid: %w", err)
	}
	return nil
}

func badRequest(format string, args ...any) error {
	return errkind.BadRequest.Mark(fmt.Errorf(format, args...))
}
