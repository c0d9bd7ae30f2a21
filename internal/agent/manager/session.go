package manager

// This file carries an agent's session, its record of the conversation, from one turn of a task to the next. A turn is
// the task's first prompt or one follow-up. Between turns, the session is a tar archive on the host.

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/vivarium-sandbox/vivarium/internal/agent/driver"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// validSessionID matches the session IDs that may go on an agent's command line. An ID must be checked because it comes
// from the guest.
var validSessionID = lazy.Regexp(`^\w[\w-]{0,99}$`)

// CanResume reports whether a session's ID is well formed, and the session's file has been saved.
func CanResume(sessionID, file string) bool {
	_, err := os.Stat(file)
	return err == nil && validSessionID().MatchString(sessionID)
}

// SaveSession copies an agent's session out of a task's jail, into the file at path. The host never looks into the
// file. If this kind of agent has no sessions, SaveSession saves nothing.
func (m *Manager) SaveSession(ctx context.Context, taskID, kind, path string) error {
	// MakeOnce would keep an existing file, so remove any earlier session first.
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	sessionDir := driver.For(kind).SessionDir
	if sessionDir == "" {
		return nil
	}

	return hostfs.MakeOnce(ctx, path, func(scratch string) error {
		file, err := os.OpenFile(scratch, os.O_CREATE|os.O_WRONLY, 0o600)
		if err != nil {
			return err
		}
		receive := func(archive io.Reader) error { return copySession(file, archive) }
		receiveErr := m.InJail(taskID).Receive(ctx, nil, receive, `cd "$HOME"; tar -cf - "$1"`, sessionDir)
		return errors.Join(receiveErr, file.Close())
	})
}

// copySession copies a session's archive, and fails if the archive does not end within the size limit.
func copySession(file io.Writer, archive io.Reader) error {
	const maxSize = 256 << 20
	_, err := io.CopyN(file, archive, maxSize)
	if err == io.EOF { // The archive is smaller than maxSize.
		return nil
	}
	if err != nil {
		return err
	}
	return errors.New("it is over 256 MiB")
}

// restoreSession unpacks a job's saved session into the home directory of the job's jail.
func (m *Manager) restoreSession(ctx context.Context, job Job) error {
	file, err := os.Open(job.SessionFile)
	if err != nil {
		return err
	}
	defer file.Close()
	return m.InJail(job.Task).Script(ctx, file, nil, unpackInHomeScript)
}
