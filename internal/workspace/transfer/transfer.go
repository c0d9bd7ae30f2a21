// Package transfer copies files between the host and a guest. The files travel as tar archives,
// which the guest packs and unpacks with its own tar command.
package transfer

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// An ExecFunc runs a command in a guest, and returns the command's exit status. The code that creates an ExecFunc
// chooses which user in the guest runs the commands.
type ExecFunc func(ctx context.Context, args []string, stdio proto.Stdio) (int, error)

// scriptName is the $0 of every script that [ExecFunc.Script] runs.
const scriptName = "vivarium"

// IsScript reports whether a command comes from [ExecFunc.Script]. If so, the script's text is args[2].
func IsScript(args []string) bool {
	return len(args) >= 4 && args[0] == "sh" && args[1] == "-ec" && args[3] == scriptName
}

// Script runs a shell script in the guest, with args as $1, $2 and so on.
// If the script fails, the error includes the last lines of its standard error.
func (exec ExecFunc) Script(
	ctx context.Context, stdin io.Reader, stdout io.Writer, script string, args ...string,
) error {
	var stderr termtext.Ring
	command := append([]string{"sh", "-ec", script, scriptName}, args...)
	status, err := exec(ctx, command, proto.Stdio{Stdin: stdin, Stdout: stdout, Stderr: &stderr})
	if err != nil {
		return err
	}
	if status != 0 {
		const maxLines = 5
		return fmt.Errorf("a command in the guest failed with status %d: %s", status, stderr.Tail(maxLines))
	}
	return nil
}

// Send runs a script in the guest. The script's standard input is the archive that fill writes.
func (exec ExecFunc) Send(ctx context.Context, fill func(Archive) error, script string, args ...string) error {
	reader, writer := io.Pipe()
	writeDone := make(chan error, 1)
	go func() {
		writeDone <- writeArchive(writer, fill)
		_ = writer.Close()
	}()

	scriptErr := exec.Script(ctx, reader, nil, script, args...)
	_ = reader.Close() // If fill is still writing, this makes it fail with io.ErrClosedPipe.

	// A closed pipe means only that the script stopped reading, and then the script's own result says more.
	writeErr := <-writeDone
	if writeErr != nil && !errors.Is(writeErr, io.ErrClosedPipe) {
		return writeErr
	}
	return scriptErr
}

// writeArchive writes a tar archive to w, with the entries that fill adds.
func writeArchive(w io.Writer, fill func(Archive) error) error {
	const bufferSize = 64 << 10
	buffered := bufio.NewWriterSize(w, bufferSize)
	archive := Archive{out: tar.NewWriter(buffered)}
	if err := fill(archive); err != nil {
		return err
	}
	closeErr := archive.out.Close()
	return errors.Join(closeErr, buffered.Flush())
}

// Receive runs a script in the guest, and passes its standard output to read. If read fails, the script is cancelled.
func (exec ExecFunc) Receive(
	ctx context.Context, stdin io.Reader, read func(io.Reader) error, script string, args ...string,
) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	reader, writer := io.Pipe()
	scriptDone := make(chan error, 1)
	go func() {
		scriptDone <- exec.Script(ctx, stdin, writer, script, args...)
		_ = writer.Close()
	}()

	readErr := read(reader)
	if readErr == nil {
		const maxPadding = 1 << 20 // a tar archive ends in zeros, which read may have left unread
		_, _ = io.CopyN(io.Discard, reader, maxPadding)
	}
	_ = reader.Close()

	select {
	case scriptErr := <-scriptDone:
		// A script that fails also cuts its output short, so its error is the cause of any error from read.
		if scriptErr != nil {
			return scriptErr
		}
		return readErr
	default:
	}
	// The script is still running. If read has failed, do not wait: returning cancels the script.
	if readErr != nil {
		return readErr
	}
	return <-scriptDone
}
