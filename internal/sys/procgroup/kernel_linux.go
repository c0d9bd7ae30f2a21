package procgroup

import (
	"os"

	"golang.org/x/sys/unix"
)

// killGroupOnClose makes the kernel send SIGKILL to a process group when the write end of a pipe closes.
func killGroupOnClose(pipeRead *os.File, groupID int) error {
	settings := []struct{ command, value int }{
		{unix.F_SETOWN, -groupID},          // Signal the whole process group.
		{unix.F_SETSIG, int(unix.SIGKILL)}, // Send SIGKILL in place of SIGIO.
		{unix.F_SETFL, unix.O_ASYNC},       // Send it when the pipe becomes readable, as it does when the write end closes.
	}
	for _, setting := range settings {
		if _, err := unix.FcntlInt(pipeRead.Fd(), setting.command, setting.value); err != nil {
			return err
		}
	}
	return nil
}

// pipe returns the read end and the write end of a new pipe.
func pipe() ([2]int, error) {
	var ends [2]int
	err := unix.Pipe2(ends[:], unix.O_CLOEXEC)
	return ends, err
}

// awaitExit waits for a child to exit, without reaping the child.
func awaitExit(pid int) {
	for {
		err := unix.Waitid(unix.P_PID, pid, &unix.Siginfo{}, unix.WEXITED|unix.WNOWAIT, nil)
		if err != unix.EINTR {
			return
		}
	}
}

// becomeSubreaper makes this process adopt its orphaned descendants. If this process already has children,
// becomeSubreaper does nothing and returns false.
func becomeSubreaper() (bool, error) {
	err := unix.Waitid(unix.P_ALL, 0, &unix.Siginfo{}, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil)
	hasChildren := err != unix.ECHILD
	if hasChildren {
		return false, nil
	}
	return true, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
}
