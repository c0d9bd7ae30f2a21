package pid1

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// streams are the pipes, or the terminal, between a command and its caller.
type streams struct {
	// parentEnds and childEnds each hold standard input, output and error, in that order. With a terminal, several
	// entries are the same file.
	parentEnds, childEnds [3]*os.File
	// terminal is the master end of the terminal, or nil if the command has only pipes.
	terminal *os.File
	copying  sync.WaitGroup
}

// openStreams opens a command's standard streams. It gives them to owner, the ID of the command's user, who could not
// otherwise open /dev/stdout or /dev/tty.
func openStreams(terminal *proto.Terminal, owner int) (*streams, error) {
	s := &streams{}
	for fd := range s.parentEnds {
		if err := s.open(fd, terminal, owner); err != nil {
			closeAll(s.parentEnds)
			closeAll(s.childEnds)
			return nil, err
		}
	}
	return s, nil
}

// open opens both ends of the standard stream with the number fd. Standard input must be opened first.
func (s *streams) open(fd int, terminal *proto.Terminal, owner int) error {
	var err error
	switch {
	case terminal != nil && fd == unix.Stdin:
		s.parentEnds[fd], s.childEnds[fd], err = openTerminal()
		s.terminal = s.parentEnds[fd]
		s.resize(terminal.Size)
	case terminal != nil && (fd == unix.Stdout || terminal.Stderr): // The stream shares standard input's terminal.
		s.parentEnds[fd] = s.parentEnds[unix.Stdin]
		s.childEnds[fd] = s.childEnds[unix.Stdin]
	case fd == unix.Stdin: // The child gets the pipe's read end.
		s.childEnds[fd], s.parentEnds[fd], err = os.Pipe()
	default: // The child gets the pipe's write end.
		s.parentEnds[fd], s.childEnds[fd], err = os.Pipe()
	}
	if err != nil {
		return err
	}
	return s.childEnds[fd].Chown(owner, -1)
}

// openTerminal opens a pseudo-terminal whose master end supports deadlines. Even with an error, the caller must close
// the files that are not nil.
func openTerminal() (master, slave *os.File, err error) {
	blocking, slave, err := pty.Open()
	if err != nil {
		return nil, nil, err
	}
	defer blocking.Close()

	// An os.File supports deadlines only if its descriptor is non-blocking when the File is made. So make a new File from
	// a duplicate.
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, slave, err
	}
	err = unix.SetNonblock(fd, true)
	return os.NewFile(uintptr(fd), "terminal"), slave, err
}

func closeAll(files [3]*os.File) {
	for _, file := range files {
		_ = file.Close() // The file may be nil, or already closed under another index.
	}
}

func (s *streams) childFDs() []uintptr {
	return []uintptr{s.childEnds[unix.Stdin].Fd(), s.childEnds[unix.Stdout].Fd(), s.childEnds[unix.Stderr].Fd()}
}

func (s *streams) stderrIsTerminal() bool { return s.parentEnds[unix.Stderr] == s.terminal }

// newline returns the line ending for messages on the caller's standard error.
func (s *streams) newline() string {
	if s.stderrIsTerminal() {
		return "\r\n"
	}
	return "\n"
}

// resize sets the size of the terminal. It does nothing if there is no terminal.
func (s *streams) resize(size proto.WindowSize) {
	raw, err := s.terminal.SyscallConn() // For a nil file, this returns an error.
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		_ = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Columns})
	})
}

// connect closes the child's ends and starts copying to and from stdio. Call it after starting the command.
func (s *streams) connect(stdio proto.Stdio) {
	closeAll(s.childEnds)
	go func() {
		_, _ = io.Copy(s.parentEnds[unix.Stdin], stdio.Stdin) // A command need not read its input.
		// A terminal must stay open, because it also carries the output.
		if s.terminal == nil {
			_ = s.parentEnds[unix.Stdin].Close()
		}
	}()
	s.copying.Go(func() { copyOutput(stdio.Stdout, s.parentEnds[unix.Stdout]) })
	if !s.stderrIsTerminal() {
		s.copying.Go(func() { copyOutput(stdio.Stderr, s.parentEnds[unix.Stderr]) })
	}
}

// finish returns once the caller has everything that the command wrote. Like a shell, it does not wait for processes
// that the command left running in the background.
func (s *streams) finish() {
	for _, file := range s.parentEnds {
		_ = file.SetReadDeadline(time.Unix(1, 0)) // A deadline in the past interrupts copyOutput.
	}
	s.copying.Wait()
	_ = s.parentEnds[unix.Stdin].Close()
}

// copyOutput copies one output stream until it ends, or until [streams.finish] interrupts it with a deadline.
func copyOutput(dst io.Writer, src *os.File) {
	_, err := io.Copy(dst, src)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		_ = src.Close()
		return
	}

	// Copy what the ended command has left in the pipe, without waiting for more. The limit keeps a background process
	// from prolonging the copy.
	const maxPipeSize = 1 << 20
	_ = src.SetReadDeadline(time.Time{})
	raw, err := src.SyscallConn()
	if err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, _ = io.CopyN(dst, nonblockingReader(fd), maxPipeSize)
		})
	}

	// A background process may still be writing to the stream, and would get SIGPIPE if the stream were closed now.
	// Discard its output instead.
	go func() {
		_, _ = io.Copy(io.Discard, src)
		_ = src.Close()
	}()
}

// A nonblockingReader reads a non-blocking descriptor, and reports io.EOF as soon as no data is ready.
type nonblockingReader uintptr

func (fd nonblockingReader) Read(p []byte) (int, error) {
	n, _ := unix.Read(int(fd), p)
	if n <= 0 {
		return 0, io.EOF
	}
	return n, nil
}
