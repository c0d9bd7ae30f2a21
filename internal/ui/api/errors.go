package api

import (
	"errors"
	"net/http"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// The API's error codes are the kinds that package errkind defines, and these.
const (
	CodeUnauthorized errkind.Kind = "unauthorized"
	CodeForbidden    errkind.Kind = "forbidden"
	CodeWrongMethod  errkind.Kind = "wrong_method"
	codeTooLarge     errkind.Kind = "too_large"
	codeBusy         errkind.Kind = "busy"
	codeNotRunning   errkind.Kind = "not_running"
	// An error that has no other code gets codeFailed if the request is a POST, and codeInternal otherwise.
	codeFailed   errkind.Kind = "failed"
	codeInternal errkind.Kind = "internal"
)

// statusOf has the HTTP status of every code.
var statusOf = map[errkind.Kind]int{
	errkind.BadRequest:     http.StatusBadRequest,
	CodeUnauthorized:       http.StatusUnauthorized,
	CodeForbidden:          http.StatusForbidden,
	errkind.NotFound:       http.StatusNotFound,
	CodeWrongMethod:        http.StatusMethodNotAllowed,
	codeTooLarge:           http.StatusRequestEntityTooLarge,
	codeBusy:               http.StatusConflict,
	codeNotRunning:         http.StatusConflict,
	errkind.WrongState:     http.StatusConflict,
	errkind.VersionChanged: http.StatusConflict,
	errkind.NewerWork:      http.StatusConflict,
	errkind.NeedsApproval:  http.StatusConflict,
	errkind.NotSucceeded:   http.StatusConflict,
	errkind.ProtectedFiles: http.StatusConflict,
	errkind.MergeConflict:  http.StatusConflict,
	codeFailed:             http.StatusUnprocessableEntity,
	codeInternal:           http.StatusInternalServerError,
}

// An Error is the body of every response that is not a success.
type Error struct {
	Code    errkind.Kind `json:"code"`
	Message string       `json:"message"`
	Hint    string       `json:"hint,omitempty"`
}

// NewError describes the failure of a request with the given method.
func NewError(err error, method string) Error {
	return Error{Code: codeOf(err, method), Message: err.Error(), Hint: hint.Of(err)}
}

func codeOf(err error, method string) errkind.Kind {
	switch {
	case errkind.Of(err) != "":
		return errkind.Of(err)
	case errors.Is(err, keeperapi.ErrBusy):
		return codeBusy
	case errors.Is(err, keeperapi.ErrNotRunning), errors.Is(err, approval.ErrNoMachine):
		return codeNotRunning
	case method == http.MethodPost:
		return codeFailed
	}
	return codeInternal
}

// Status returns the HTTP status that goes with the error.
func (e Error) Status() int { return statusOf[e.Code] }

// WriteError answers a request with an error.
func WriteError(w http.ResponseWriter, e Error) { writeJSON(w, e.Status(), e) }
