package procgroup

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// markVariable is the environment variable that carries a group's mark: the string, given to [New], that identifies
	// the group's processes.
	markVariable = "VIVARIUM_GROUP"
	// killTimeout is how long a process may take to exit after SIGKILL.
	killTimeout = 20 * time.Second
)

// children records what this process knows about its own children. It is global, and not a field of [Group], because
// being a subreaper is a property of the whole process; see [AdoptOrphans].
var children struct {
	sync.Mutex
	// adopting is true if this process is a subreaper.
	adopting bool
	// members holds the IDs of the processes that a Group has started directly, until they are reaped. Their descendants
	// are not members.
	members []int
}

// AdoptOrphans makes this process a subreaper: when a descendant's parent exits, the descendant becomes a child of this
// process. A descendant then cannot hide from [Group.Kill], even if it leaves the process group and clears its
// environment.
//
// After this call, Kill also kills every child that is outside this process's own process group, because such a child
// looks like an escaped descendant. Kill spares only the members of other Groups. So a child that needs a process group
// of its own must be started through a [Group].
//
// AdoptOrphans does nothing in a process that already has children. For example, after the shell line
// `server & exec vivarium run`, the server is a child of this process, and Kill must not kill it.
func AdoptOrphans() error {
	children.Lock()
	defer children.Unlock()

	adopting, err := becomeSubreaper()
	if adopting {
		children.adopting = true
	}
	return err
}

// startMember starts cmd and records it as a member. It holds the lock throughout, so that a concurrent sweep cannot
// mistake the new process for an escaped descendant.
func startMember(cmd *exec.Cmd) error {
	children.Lock()
	defer children.Unlock()

	if err := cmd.Start(); err != nil {
		return err
	}
	children.members = append(children.members, cmd.Process.Pid)
	return nil
}

// forgetMember removes the record of a member that has been reaped.
func forgetMember(pid int) {
	children.Lock()
	defer children.Unlock()
	children.members = slices.DeleteFunc(children.members, func(member int) bool { return member == pid })
}

// Sweep kills a group's leftover processes after the group's owner has died. It recognizes those processes by the mark
// that was given to [New], and never by a process ID or group ID, which the kernel may have reused.
func Sweep(mark string) error { return sweep(mark, 0) }

// sweep kills every process that has the mark or belongs to the process group groupID, and repeats until no such
// process is left. A groupID of 0 matches no process. For any other groupID, the caller must leave a member unreaped,
// so that the kernel cannot reuse the ID.
func sweep(mark string, groupID int) error {
	deadline := time.Now().Add(killTimeout)
	for {
		remaining := killLeftovers(mark, groupID)
		if len(remaining) == 0 {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("processes %v survive SIGKILL", remaining)
		}
		time.Sleep(2 * time.Millisecond)
	}
}

// killLeftovers sends SIGKILL to each process that is left over from a group, other than the members themselves, and
// returns the IDs of those processes.
func killLeftovers(mark string, groupID int) []int {
	children.Lock()
	defer children.Unlock()

	var killed []int
	for _, pid := range PIDs() {
		if slices.Contains(children.members, pid) || !isLeftover(pid, mark, groupID) {
			continue
		}

		// The process may have exited since the check above, and its ID may have been reused. FindProcess opens a pidfd,
		// which always refers to the same process. Checking again with the pidfd open makes sure that the signal does not go
		// to an unrelated process.
		process, err := os.FindProcess(pid)
		if err != nil {
			continue
		}
		if isLeftover(pid, mark, groupID) {
			_ = process.Kill()
			_, _ = unix.Wait4(pid, nil, unix.WNOHANG, nil) // Reap the process if this process has adopted it.
			killed = append(killed, pid)
		}
		_ = process.Release()
	}
	return killed
}

// isLeftover reports whether a process is an adopted orphan, belongs to the process group groupID, or has the mark.
// The caller holds the lock of children.
func isLeftover(pid int, mark string, groupID int) bool {
	stat, ok := ReadStat(pid)
	if !ok || pid == os.Getpid() {
		return false
	}

	// An adopted orphan counts even as a zombie, because this process has to reap it.
	isAdoptedOrphan := children.adopting && stat.Parent == os.Getpid() && stat.Group != unix.Getpgrp()
	if isAdoptedOrphan {
		return true
	}
	if stat.Zombie {
		return false
	}
	if groupID != 0 && stat.Group == groupID {
		return true
	}

	// A process whose environment cannot be read does not belong to vivarium.
	environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	return slices.Contains(strings.Split(string(environment), "\x00"), markVariable+"="+mark)
}
