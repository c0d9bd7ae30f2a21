package instance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// A guestError is an error that the guest's console may explain.
type guestError struct{ error }

func (e guestError) Unwrap() error { return e.error }

// ConnectionLost ends the instance because a connection to the guest broke, and returns err.
//
// A connection most often breaks because a process has died, and that process's exit would make a better error message.
// But an instance keeps only the first cause of its end. So ConnectionLost waits a moment, and gives err as the cause
// only if nothing else has ended the instance by then.
func (i *Instance) ConnectionLost(err error) error {
	select {
	case <-i.ctx.Done():
	case <-time.After(time.Second):
		i.End(guestError{err})
	}
	return err
}

// ExplainLostCommand returns why the guest ended, for a command that failed with [proto.ErrLost]. It returns commandErr
// unchanged if the guest is still running, or if the launch is still under way.
func (i *Instance) ExplainLostCommand(commandErr error) error {
	const noticeTimeout = 2 * time.Second
	select {
	case <-i.ctx.Done():
	case <-time.After(noticeTimeout):
		return commandErr
	}

	select {
	case <-i.ready:
	default:
		// The launch is still under way, so the launch itself ran this command. It tears the guest down only after the
		// command has returned, so waiting for the teardown here would deadlock.
		return commandErr
	}
	if err := i.Wait(); err != nil {
		return err
	}
	return ErrStopped
}

// Failure returns the error that tells the user why the instance ended, or nil if it was stopped on purpose.
// exited are the processes that ended by themselves. Call Failure after [Instance.Close].
func (i *Instance) Failure(exited []*procgroup.Member) error {
	cause := context.Cause(i.ctx)
	if cause == ErrStopped {
		return nil
	}
	if cause == ErrProcessExited {
		cause = describeExit(exited)
	}

	if _, ok := errors.AsType[guestError](cause); !ok {
		return cause
	}
	tail := i.consoleTail()
	if tail == "" {
		return cause
	}
	return fmt.Errorf("%w\nthe end of its console:\n%s", cause, tail)
}

// describeExit returns the error of the first process that failed. If every process exited cleanly, the guest itself
// must have powered off or crashed, and the error says so.
func describeExit(exited []*procgroup.Member) error {
	for _, process := range exited {
		if err := process.Err(); err != nil {
			return err
		}
	}
	return guestError{errors.New("the guest powered off or crashed")}
}

// consoleTail returns the last lines of the console. After a kernel panic, it ends with the line that
// names the panic, and leaves out the long trace that follows.
func (i *Instance) consoleTail() string {
	const searchedLines, shownLines = 200, 10
	lines := strings.Split(i.console.Tail(searchedLines), "\n")
	panicLine := slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, "Kernel panic") })
	if panicLine >= 0 {
		lines = lines[:panicLine+1]
	}
	return strings.Join(lines[max(0, len(lines)-shownLines):], "\n")
}

// SuggestDoctor adds `vivarium doctor` to the hint of a failed boot. It returns nil if err is nil.
func SuggestDoctor(err error) error {
	if advice := hint.Of(err); advice != "" {
		return hint.Wrap(err, advice+"; "+backend.FailedBootHint)
	}
	return hint.Wrap(err, backend.FailedBootHint)
}
