package ondemand

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A helper is a command that vivarium runs in a guest for its own purposes: to access files, or to run a Jupyter
// kernel. Its output should start with lines of JSON, but the guest is hostile, so the output may be anything.
type helper struct {
	output *bufio.Reader
	// ctx is cancelled when the command ends, and stop ends the command.
	ctx  context.Context
	stop func()
}

// startHelper starts a command, which is killed if ctx is cancelled. stdin may be nil. If the command fails, reading
// its output returns an error that quotes the last line of its standard error.
func (s *Sandbox) startHelper(ctx context.Context, cmd Command, stdin io.Reader) *helper {
	ctx, cancel := context.WithCancel(ctx)
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() {
		cause := cmp.Or(context.Cause(s.ctx), context.Cause(ctx)) // If the sandbox has ended, ErrGone is the real cause.
		_ = writer.CloseWithError(cause)
	})

	go func() {
		defer cancel()
		var stderr termtext.Ring
		hasStarted := false
		stdio := runner.Stdio{Stdin: stdin, Stdout: writer, Stderr: &stderr, Started: func(int) { hasStarted = true }}
		status, err := s.Exec(ctx, cmd, stdio)
		if err == nil && status != 0 {
			err = fmt.Errorf("it has ended with status %d: %s", status, stderr.Tail(1))
		}
		wasInterrupted := ctx.Err() != nil || errors.Is(err, ErrGone)
		if !hasStarted && !wasInterrupted { // The request has named a user or a directory that does not exist.
			err = errkind.BadRequest.Mark(err)
		}
		_ = writer.CloseWithError(err)
	}()
	return &helper{output: bufio.NewReader(reader), ctx: ctx, stop: cancel}
}

// next decodes the next line into value. It returns [io.EOF] if the command has ended without an error.
func (h *helper) next(value any, maxSize int) error {
	var line []byte
	for {
		part, err := h.output.ReadSlice('\n')
		line = append(line, part...)
		switch {
		case len(line) > maxSize:
			return fmt.Errorf("the guest has sent a message of over %d MiB", maxSize>>20)
		case err == nil:
			return json.Unmarshal(line, value)
		case !errors.Is(err, bufio.ErrBufferFull): // A full buffer only means that the line goes on.
			return err
		}
	}
}
