package session

import (
	"context"
	"errors"
	"time"

	"golang.org/x/time/rate"

	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// This file connects the file server to the history from which the user can undo the guest's changes.

// connectHistory starts a recorder for the exports whose changes are to be recorded. It returns nil if there are none.
func (s *Session) connectHistory() (*checkpoint.Connection, error) {
	var roots []string
	for _, export := range s.exports {
		if export.Recorded {
			roots = append(roots, export.Path)
		}
	}
	if len(roots) == 0 {
		return nil, nil
	}

	warnings := rate.Sometimes{First: 10, Interval: 10 * time.Second}
	refused := func(path string, reason error) {
		s.opts.Audit.AddLimited("", audit.Event{Kind: audit.Undo, Action: "refused", Subject: path, Detail: reason.Error()})
		warnings.Do(func() {
			s.opts.Log.Warn("refused a change that could not be undone", "path", path, "reason", reason,
				"hint", "raise undo_limit, free some disk space, or run `vivarium history --clear`")
		})
	}
	opts := checkpoint.RecorderOptions{Roots: roots, Limit: s.opts.HistoryLimit, Refused: refused}
	recorder, err := s.opts.History.NewRecorder(opts)
	if err != nil {
		return nil, err
	}
	connection, err := recorder.Connect()
	if err != nil {
		return nil, errors.Join(err, recorder.Close())
	}
	s.recorderDone = connection.Done
	return connection, nil
}

// markBoot starts a checkpoint. Otherwise the history would attribute the changes that the setup and the services make
// to the last command before the boot.
func (s *Session) markBoot(ctx context.Context) {
	if s.recorderDone == nil { // No change is recorded.
		return
	}
	if err := s.opts.History.Mark(ctx, checkpoint.Boot, ""); err != nil {
		s.opts.Log.Warn("no checkpoint was made", "error", err)
	}
}

// awaitRecorder waits until the recorder has recorded the guest's last change. The wait is short, because the recorder
// may be waiting for another process, and a missing last record loses nothing.
func (s *Session) awaitRecorder() {
	const timeout = 5 * time.Second
	if s.recorderDone == nil {
		return
	}
	select {
	case <-s.recorderDone:
	case <-time.After(timeout):
	}
}
