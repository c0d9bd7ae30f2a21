package keeperapi

import (
	"errors"
	"net/http"

	"github.com/vivarium-sandbox/vivarium/internal/control/pool"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// A Code says what kind of error an [Error] is.
type Code string

// These are the codes that an [Error] can have.
const (
	// CodeNotRunning means that the sandbox, or the machine that the route names, is not running.
	CodeNotRunning Code = "not_running"
	// CodeBusy means that the request would interrupt an agent, a task, or a command that has leased a machine from the
	// pool.
	CodeBusy Code = "busy"
	// CodePoolEmpty means that the pool has no machine for the request.
	CodePoolEmpty Code = "pool_empty"
	// CodeBadRequest means that the keeper cannot read the request.
	CodeBadRequest Code = "bad_request"
	// CodeFailed is for every other error.
	CodeFailed Code = "failed"
)

// With [errors.Is], each of these errors matches every [Error] that has the same code.
var (
	ErrNotRunning error = &Error{Code: CodeNotRunning, Message: "the sandbox is not running"}
	ErrBusy       error = &Error{Code: CodeBusy, Message: "the sandbox is busy"}
	ErrPoolEmpty  error = &Error{Code: CodePoolEmpty, Message: pool.ErrEmpty.Error()}
)

// An Error is the body of a response to a request that failed.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	Hint    string `json:"hint,omitempty"`
}

// NewError returns the JSON form of err, with the given code.
func NewError(code Code, err error) *Error {
	return &Error{Code: code, Message: err.Error(), Hint: hint.Of(err)}
}

// EncodeError returns the JSON form of err, or nil if err is nil. An [Error] keeps its code.
func EncodeError(err error) *Error {
	if err == nil {
		return nil
	}
	if typed, ok := errors.AsType[*Error](err); ok {
		return typed
	}
	if errors.Is(err, pool.ErrEmpty) {
		return NewError(CodePoolEmpty, err)
	}
	return NewError(CodeFailed, err)
}

// Decode undoes [EncodeError]. It returns e as an error whose hint [hint.Of] can read, or nil if e is nil.
func (e *Error) Decode() error {
	if e == nil {
		return nil
	}
	return hint.Wrap(e, e.Hint)
}

func (e *Error) Error() string { return e.Message }

// Is reports whether target is an Error with the same code.
func (e *Error) Is(target error) bool {
	other, ok := target.(*Error)
	return ok && other.Code == e.Code
}

// HTTPStatus returns the status code of a response that carries the error.
func (e *Error) HTTPStatus() int {
	switch e.Code {
	case CodeNotRunning, CodePoolEmpty:
		return http.StatusServiceUnavailable
	case CodeBusy:
		return http.StatusConflict
	case CodeBadRequest:
		return http.StatusBadRequest
	default:
		return http.StatusInternalServerError
	}
}
