package termtext

import (
	"bytes"
	"io"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// decoration matches a carriage return, or a control sequence such as a colour or a cursor movement.
var decoration = lazy.Regexp(`\x1b\[[0-9;?]*[A-Za-z]|\r`)

// Plain removes colours, cursor movements and carriage returns from a command's output, and escapes anything else that
// a terminal would act on.
func Plain(s string) string { return Block(decoration().ReplaceAllString(s, "")) }

// NewPlainWriter returns a writer that applies [Plain] to each line before it writes the line to w.
func NewPlainWriter(w io.Writer) io.WriteCloser { return &plainWriter{out: w} }

type plainWriter struct {
	out io.Writer
	// pending is the start of a line whose line feed has not arrived yet.
	pending []byte
}

func (w *plainWriter) Write(p []byte) (int, error) {
	const maxPending = 64 << 10

	w.pending = append(w.pending, p...)
	// Write the complete lines. An unfinished line waits for its line feed, unless it has grown too long.
	end := bytes.LastIndexByte(w.pending, '\n') + 1
	if len(w.pending)-end > maxPending {
		end = len(w.pending)
	}

	_, err := io.WriteString(w.out, Plain(string(w.pending[:end])))
	w.pending = w.pending[end:]
	return len(p), err
}

// Close writes the last line if that line is unfinished.
func (w *plainWriter) Close() error {
	if len(w.pending) == 0 {
		return nil
	}
	_, err := w.Write([]byte("\n"))
	return err
}
