package supervisor

import (
	"bytes"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// exitWhenSystemdStops lets systemd stop the supervisor, as it does at `sudo poweroff`. The supervisor ignores SIGTERM,
// so its unit in nixlib/supervisor.nix names SIGPWR as the stop signal.
func (s *supervisor) exitWhenSystemdStops() {
	stopped := make(chan os.Signal, 1)
	signal.Notify(stopped, unix.SIGPWR)
	go func() {
		<-stopped
		log.Print("systemd is stopping the sandbox")
		s.terminateProcesses()
		syncAll()
		os.Exit(0)
	}()
}

// terminateProcesses ends the guest's processes. It kills the jails at once, and gives all other processes some time to
// save their work.
func (s *supervisor) terminateProcesses() {
	const gracePeriod = 10 * time.Second
	s.markStopping()
	s.jails.KillAll()
	found := s.signalProcesses(unix.SIGTERM)
	if !found {
		return
	}
	hangUpTerminals()

	// Signal 0 only checks whether any process is left.
	deadline := time.Now().Add(gracePeriod)
	for s.signalProcesses(0) && time.Now().Before(deadline) {
		time.Sleep(10 * time.Millisecond)
	}
	s.signalProcesses(unix.SIGKILL)
}

// signalProcesses signals the guest's processes, and reports whether it found any. If the supervisor is PID 1, it
// signals every other process. Under systemd, it signals only the processes in the supervisor's own unit, and leaves
// the system's services alone.
//
// The process that relays file requests to the host (filerelay.go) is spared, because the host may still run commands
// after the other processes have ended, and those commands read their files through the relay.
func (s *supervisor) signalProcesses(sig syscall.Signal) bool {
	if signalsEveryProcess := s.isPID1 && s.fileRelayPID == 0; signalsEveryProcess {
		_ = unix.Kill(-1, sig) // -1 stands for every other process.
		// Every other process descends from PID 1, so no process is left once the supervisor has no children. With these
		// flags, Waitid neither blocks nor reaps a child.
		err := unix.Waitid(unix.P_ALL, 0, &unix.Siginfo{}, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil)
		hasChildren := err != unix.ECHILD
		return hasChildren
	}

	found := false
	for _, pid := range s.listProcesses() {
		if pid <= 1 || pid == os.Getpid() || pid == s.fileRelayPID {
			continue
		}
		if err := unix.Kill(pid, sig); err == nil {
			found = true
		}
	}
	return found
}

// listProcesses returns every user process if the supervisor is PID 1. Otherwise it returns the processes of the
// supervisor's systemd unit.
func (s *supervisor) listProcesses() []int {
	if !s.isPID1 {
		membership, _ := os.ReadFile("/proc/self/cgroup") // The content is "0::PATH".
		_, unitPath, _ := strings.Cut(strings.TrimSpace(string(membership)), "0::")
		return pid1.CgroupPIDs(pid1.CgroupRoot + unitPath)
	}

	var pids []int
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		if _, err := os.Readlink(dir + "/exe"); err != nil { // A kernel thread has no executable.
			continue
		}
		pid, _ := strconv.Atoi(filepath.Base(dir))
		pids = append(pids, pid)
	}
	return pids
}

// hangUpTerminals sends SIGHUP to each process that has a terminal, to end interactive shells, which ignore SIGTERM.
// Other processes are spared, because SIGHUP would cut short the cleanup of a server that handles only SIGTERM.
func hangUpTerminals() {
	paths, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range paths {
		stat, _ := os.ReadFile(path)
		pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
		if hasTerminal(stat) && pid > 1 && pid != os.Getpid() {
			_ = unix.Kill(pid, unix.SIGHUP)
		}
	}
}

// hasTerminal reports whether the content of a /proc/PID/stat file shows a controlling terminal.
func hasTerminal(stat []byte) bool {
	// After the name in parentheses come the state, parent, group, session and terminal.
	const terminalField = 4
	afterName := stat[bytes.LastIndexByte(stat, ')')+1:]
	fields := strings.Fields(string(afterName))
	return len(fields) > terminalField && fields[terminalField] != "0"
}

// syncAll flushes the guest's file systems. In a container, sync(2) would flush all of the host's file systems too, so
// syncAll flushes only the shares and the guest's disk.
func syncAll() {
	if !pid1.InContainer {
		unix.Sync()
		return
	}
	syncShares()
	syncFileSystem(proto.DiskDir)
}

// syncShares flushes what was written to the shares. It does nothing in a guest that has no shares.
func syncShares() { syncFileSystem(proto.FilesDir) }

// syncFileSystem flushes the file system that contains dir, if dir exists.
func syncFileSystem(dir string) {
	root, err := os.Open(dir)
	if err != nil {
		return
	}
	defer root.Close()
	_ = unix.Syncfs(int(root.Fd()))
}
