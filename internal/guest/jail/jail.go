package jail

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A jail is the supervisor's record of one open jail.
type jail struct {
	*proto.Jail
	launcher  *pid1.Launcher
	processes processSet

	mu sync.Mutex
	// initSession leads to the jail's init. It is nil until a command needs the init.
	initSession *proto.Session
	// idleCount is how many processes the jail has when no command is running: the init, and bubblewrap if it is used. It
	// is -1 if the processes cannot be counted.
	idleCount int
	closed    bool

	syscallsMu sync.Mutex
	// syscalls holds the system calls that the init has reported. It maps each call's number to the command that made the
	// call.
	syscalls map[int]string
}

// userID returns the user that the jail's processes run as.
func (j *jail) userID() int {
	if j.Isolation == nil {
		return proto.UserID
	}
	return j.Isolation.UserID
}

// connectToInit opens a stream to the jail's init, and first starts the init if it is not running.
func (j *jail) connectToInit() (*proto.Conn, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.closed {
		return nil, errors.New("the task has ended")
	}
	if j.initSession != nil {
		conn, err := j.initSession.Open()
		if err == nil {
			return conn, nil
		}
		// The session has ended, so the init has died and must be started again.
	}

	if err := j.startInit(); err != nil {
		return nil, errors.Join(fmt.Errorf("starting the jail: %w", err), j.killProcesses())
	}
	return j.initSession.Open()
}

// startInit starts the jail's init and waits until it is ready for commands. The caller holds j.mu.
func (j *jail) startInit() error {
	parentSocket, childSocket, err := fds.SocketPair()
	if err != nil {
		return err
	}
	j.initSession, err = proto.HostSession(parentSocket)
	if err != nil {
		return errors.Join(err, childSocket.Close())
	}

	outputReader, outputWriter, err := os.Pipe()
	if err != nil {
		return errors.Join(err, childSocket.Close())
	}
	var errorOutput termtext.Ring
	outputEnded := make(chan struct{})
	go func() {
		defer close(outputEnded)
		defer outputReader.Close()
		j.readInitOutput(outputReader, &errorOutput)
	}()

	spawnErr := j.spawnInit(childSocket, outputWriter)
	if err := errors.Join(spawnErr, childSocket.Close(), outputWriter.Close()); err != nil {
		return err
	}

	err = j.configureInit()
	_, refused := errors.AsType[proto.RemoteError](err)
	gotNoAnswer := err != nil && !refused
	if gotNoAnswer {
		// The output of the init or of bubblewrap explains the failure better than the connection's error does.
		const maxLines = 5
		_ = j.killProcesses() // The output ends only when they have exited.
		<-outputEnded
		return errors.New(cmp.Or(errorOutput.Tail(maxLines), err.Error()))
	}
	j.idleCount = j.processes.count()
	return err // nil, unless the init has refused the request
}

// configureInit sends the init its first request, which carries the jail's seccomp filter.
func (j *jail) configureInit() error {
	conn, err := j.initSession.Open()
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.Call(proto.Request{OpenJail: &proto.Jail{Isolation: j.Isolation}})
	return err
}

// spawnInit starts the init's process, under bubblewrap if the jail is isolated. The process gets channel as its
// standard input, and output as both of its output streams.
func (j *jail) spawnInit(channel, output *os.File) error {
	args := []string{proto.BinDir + "/start", InitArgument} // The script "start" runs the supervisor's binary.
	env := slices.Concat(j.launcher.Env, []string{"HOME=" + j.Home()})
	var groups []uint32
	if j.Isolation != nil {
		if pid1.InContainer {
			args = append(args, limitProcessesArgument)
		}
		args = append(j.bubblewrapArgs(), args...)
	} else {
		groups = pid1.GroupsOf(j.launcher.Account.Name)
		env = append(env, "LD_LIBRARY_PATH="+proto.BinDir)
	}

	sys := &syscall.SysProcAttr{Setsid: true}
	pid1.RunAs(sys, j.userID(), groups)
	attr := &syscall.ProcAttr{
		Dir:   "/",
		Env:   env,
		Files: []uintptr{channel.Fd(), output.Fd(), output.Fd()},
		Sys:   sys,
	}
	if err := j.processes.start(j.launcher.Reaper, args, attr); err != nil {
		return fmt.Errorf("%s: %w", args[0], err)
	}
	return nil
}

// readInitOutput reads what the init prints, until the output ends. It records each line that reports a system call
// that the seccomp filter has flagged. All other lines say why the init failed, and are copied to errorOutput.
func (j *jail) readInitOutput(output io.Reader, errorOutput io.Writer) {
	lines := bufio.NewScanner(output)
	for lines.Scan() {
		if report, ok := strings.CutPrefix(lines.Text(), pid1.SyscallReportPrefix); ok {
			j.recordSyscall(report)
		} else {
			_, _ = fmt.Fprintln(errorOutput, lines.Text())
		}
	}
}

// recordSyscall records a report of the form "NUMBER COMMAND".
func (j *jail) recordSyscall(report string) {
	const maxSyscalls = 200
	digits, command, _ := strings.Cut(report, " ")
	number, err := strconv.Atoi(digits)
	if err != nil {
		return
	}

	j.syscallsMu.Lock()
	defer j.syscallsMu.Unlock()
	if len(j.syscalls) < maxSyscalls {
		j.syscalls[number] = command
	}
}

// stop kills the jail's commands, closes the jail if the request says so, and returns the limits that the commands
// have hit. The report is valid even with an error.
func (j *jail) stop(request *proto.StopJail) (proto.LimitReport, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	limits := j.processes.limitReport()
	j.closed = j.closed || request.Close

	// Killing the processes also kills the init, which an open jail would have to start again. So spare an open jail that
	// has no command running.
	var err error
	if j.closed || j.mayHaveCommands() {
		err = j.killProcesses()
	}
	if request.Close && err == nil {
		err = j.tearDown(request.Discard)
	}

	j.syscallsMu.Lock()
	defer j.syscallsMu.Unlock()
	limits.Syscalls = maps.Clone(j.syscalls)
	return limits, err
}

// mayHaveCommands reports whether a command is running in the jail, or the processes cannot be counted. The caller
// holds j.mu.
func (j *jail) mayHaveCommands() bool { return j.idleCount < 0 || j.processes.count() != j.idleCount }

// killProcesses kills every process in the jail, including the init. The caller holds j.mu.
func (j *jail) killProcesses() error {
	if j.initSession != nil {
		_ = j.initSession.Close()
		j.initSession = nil
	}
	return j.processes.kill()
}
