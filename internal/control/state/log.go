package state

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"
	"time"
)

const (
	// maxLogSize is the size at which a log is rotated. A log has two files: the current file and an older file.
	maxLogSize = 1 << 20
	// rotatedSuffix ends the name of a log's older file.
	rotatedSuffix = ".1"
	// followInterval is how often a reader that follows a log looks for new output.
	followInterval = 100 * time.Millisecond
)

// A Log is a file that keeps only its most recent output, however much a guest writes.
type Log struct {
	mu   sync.Mutex
	path string
	file *os.File
	size int64
}

// Log returns a writer that appends to the sandbox's log of that name.
func (d Dir) Log(name string) *Log { return &Log{path: d.Path(name)} }

// Write appends p to the log. It never fails, because a full disk is no reason to stop reading a guest's console.
func (l *Log) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()

	if l.file != nil && l.size >= maxLogSize {
		l.rotate()
	}
	if l.file == nil {
		// If the file cannot be opened, the calls on the nil file fail harmlessly, and the next Write tries again.
		l.file, _ = os.OpenFile(l.path, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
		l.size, _ = l.file.Seek(0, io.SeekEnd)
	}
	n, _ := l.file.Write(p)
	l.size += int64(n)
	return len(p), nil
}

// rotate closes the current file and makes it the older file. If the rename fails, it deletes the current file.
func (l *Log) rotate() {
	_ = l.file.Close()
	l.file = nil
	if err := os.Rename(l.path, l.path+rotatedSuffix); err != nil {
		_ = os.Remove(l.path)
	}
}

// ReadLog copies a log to w. With follow, it keeps copying new output for as long as the sandbox runs.
func (d Dir) ReadLog(ctx context.Context, name string, follow bool, w io.Writer) error {
	older, _ := os.ReadFile(d.Path(name) + rotatedSuffix)
	if _, err := w.Write(older); err != nil {
		return err
	}

	for {
		file, err := os.Open(d.Path(name))
		if errors.Is(err, fs.ErrNotExist) { // nothing has been written yet, or nothing since the last rotation
			if !follow || !d.KeeperAlive() {
				return nil
			}
			if err := waitForOutput(ctx); err != nil {
				return nil // cancelling is the usual way to stop following
			}
			continue
		}
		if err != nil {
			return err
		}

		rotated, copyErr := d.copyLogFile(ctx, file, follow, w)
		if err := errors.Join(copyErr, file.Close()); err != nil {
			return err
		}
		if !rotated {
			return nil
		}
	}
}

// copyLogFile copies one file of a log to w, and reports whether the log has been rotated since the file was opened.
func (d Dir) copyLogFile(ctx context.Context, file *os.File, follow bool, w io.Writer) (rotated bool, err error) {
	for {
		// Check for rotation, and for a running keeper, before the copy. If the checks came after the copy, a last line
		// written between the two would be missed.
		opened, _ := file.Stat()
		current, _ := os.Stat(file.Name())
		rotated = !os.SameFile(opened, current) // If Stat has failed, its result is nil, and SameFile reports false.
		running := d.KeeperAlive()

		if _, err := io.Copy(w, file); err != nil {
			return rotated, err
		}
		if rotated || !follow || !running {
			return rotated, nil
		}
		if err := waitForOutput(ctx); err != nil {
			return false, nil // cancelling is the usual way to stop following
		}
	}
}

// waitForOutput sleeps for followInterval. It returns an error if ctx is cancelled first.
func waitForOutput(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(followInterval):
		return nil
	}
}
