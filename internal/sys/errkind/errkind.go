// Package errkind sorts errors into kinds that a program can act on, without changing their messages.
package errkind

import "errors"

// A Kind says what sort of problem an error reports. The values are the error codes of the HTTP API, so they must never
// change.
type Kind string

// The kinds.
const (
	// BadRequest means that an argument is missing or invalid.
	BadRequest Kind = "bad_request"
	NotFound   Kind = "not_found"
	// WrongState means that a task, or a sandbox's undo history, is not in a state in which the action makes sense.
	WrongState Kind = "wrong_state"
	// VersionChanged means that the held file or branch that the user wants to approve has changed since it was shown.
	VersionChanged Kind = "version_changed"
	// NewerWork means that the action would replace the user's own later changes.
	NewerWork Kind = "newer_work"
	// NeedsApproval means that a sandbox has grants that the user has not approved.
	NeedsApproval Kind = "needs_approval"
	// NotSucceeded, ProtectedFiles and MergeConflict are the reasons why a task's work cannot land on the user's branch.
	NotSucceeded   Kind = "not_succeeded"
	ProtectedFiles Kind = "protected_files"
	MergeConflict  Kind = "merge_conflict"
)

type markedError struct {
	error
	kind Kind
}

func (m markedError) Unwrap() error { return m.error }

// Mark returns err with this kind attached, or nil if err is nil.
func (k Kind) Mark(err error) error {
	if err == nil {
		return nil
	}
	return markedError{error: err, kind: k}
}

// Of returns the outermost kind that is attached to err, or "" if err has none.
func Of(err error) Kind {
	marked, _ := errors.AsType[markedError](err)
	return marked.kind
}
