package audit

import (
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/jsonl"
)

// A Reader follows an audit log as it grows. It resumes at the right event even after the log has been trimmed.
type Reader struct {
	Path string

	// file identifies the file that offset refers to. Trimming replaces the file.
	file   fs.FileInfo
	offset int64
	// latest is the time of the newest event that has been visited.
	latest time.Time
}

// Read calls visit for each event that the Reader has not visited yet.
func (r *Reader) Read(visit func(Event) error) error {
	file, err := os.Open(r.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer file.Close()

	info, err := file.Stat()
	if err != nil {
		return err
	}

	// If the log has been trimmed since the last call, the offset is no longer valid. In that case, read from the start,
	// and use the events' times to skip the events that were visited before. The first call starts the same way, because
	// SameFile is false while r.file is nil.
	var skipUntil time.Time
	if !os.SameFile(r.file, info) || info.Size() < r.offset {
		r.file = info
		r.offset = 0
		skipUntil = r.latest
	}

	r.offset, err = jsonl.ReadFrom(file, r.offset, func(line []byte) error {
		var e Event
		if !jsonl.Decode(line, &e) {
			return nil
		}
		if !skipUntil.IsZero() && !e.Time.After(skipUntil) {
			return nil
		}
		if e.Time.After(r.latest) {
			r.latest = e.Time
		}
		return visit(e)
	})
	return err
}
