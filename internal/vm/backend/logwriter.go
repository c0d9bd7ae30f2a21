package backend

import (
	"io"
	"log/slog"
	"strings"
)

// LogWriter returns a writer for [Spec.Log] that sends all of a helper process's output to log, at warning level.
func LogWriter(log *slog.Logger) io.Writer { return logWriter{log} }

type logWriter struct{ log *slog.Logger }

func (w logWriter) Write(p []byte) (int, error) {
	w.log.Warn(strings.TrimSpace(string(p)))
	return len(p), nil
}
