package jail

import (
	"context"
	"net"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

const (
	// InitArgument makes the supervisor's binary run as the init of a jail; see [RunInit].
	InitArgument = "--jail-init"
	// limitProcessesArgument makes the init limit the number of the jail's processes, for a jail that has no cgroup.
	limitProcessesArgument = "--limit-processes"
)

// A jailInit is the first process inside a jail. It starts the task's commands when the supervisor asks.
type jailInit struct {
	launcher *pid1.Launcher
}

// RunInit runs this process as the init of a jail. Its standard input is a socket, on which it serves the supervisor's
// requests until the supervisor closes the socket.
func RunInit() error {
	// The task runs as the same user as this process. Unless this process is marked as not dumpable, the task could open
	// its descriptors and memory.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return err
	}
	if slices.Contains(os.Args, limitProcessesArgument) {
		// The kernel counts processes for each user namespace, so this limit covers exactly one jail.
		limit := &unix.Rlimit{Cur: maxProcesses, Max: maxProcesses}
		if err := unix.Setrlimit(unix.RLIMIT_NPROC, limit); err != nil {
			return err
		}
	}

	runtime.GOMAXPROCS(parallelGoroutines)
	reserveThreads(spareThreads)

	channel, err := net.FileConn(os.Stdin)
	if err != nil {
		return err
	}
	server := jailInit{launcher: &pid1.Launcher{
		Reaper:   pid1.NewReaper(),
		Env:      os.Environ(),
		InJail:   true,
		Stopping: context.Background(),
	}}
	session, err := proto.GuestSession(channel)
	if err != nil {
		return err
	}
	return pid1.ServeRequests(session, server.handle)
}

// handle serves one request. The supervisor sends one OpenJail request first, and only Exec requests after that.
func (i jailInit) handle(conn *proto.Conn) error {
	var request proto.Request
	if err := conn.ReceiveMessage(&request); err != nil {
		return err
	}
	if request.Exec != nil {
		return i.launcher.ServeExec(conn, request.Exec)
	}

	isolation := request.OpenJail.Isolation
	if isolation == nil || isolation.Filter == nil {
		return conn.SendMessage(proto.Reply{})
	}
	err := i.launcher.Reaper.Confine(isolation.Filter)
	return conn.SendMessage(proto.ReplyTo(err))
}
