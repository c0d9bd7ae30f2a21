// Package procgroup runs a sandbox's processes as one process group, and makes sure that no process outlives the group.
package procgroup

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A Group is a process group. The process that creates the Group is its owner, and is not a member.
//
// Each member inherits the read end of a pipe, which is set up so that the kernel sends SIGKILL to the whole group when
// the write end closes. Only the owner holds the write end. The group therefore dies with its owner however the owner
// dies, and there is no watchdog process that could be killed first.
type Group struct {
	mark      string
	pipeRead  *os.File
	pipeWrite *os.File
	// id is the process group ID, or 0 until the first member has started.
	id         int
	members    []*Member
	exited     chan struct{}
	exitedOnce sync.Once
}

// A Member is a process that was started in a [Group].
type Member struct {
	Name   string
	cmd    *exec.Cmd
	done   chan struct{}
	stderr termtext.Ring
}

// New returns an empty group. mark is a string that identifies the group. The group's processes carry it in their
// environment, so that [Sweep] can recognize them even after they have left the group.
func New(mark string) (*Group, error) {
	ends, err := pipe()
	if err != nil {
		return nil, fmt.Errorf("making a pipe for the process group: %w", err)
	}
	return &Group{
		mark:      mark,
		pipeRead:  os.NewFile(uintptr(ends[0]), "process group pipe"),
		pipeWrite: os.NewFile(uintptr(ends[1]), "process group pipe"),
		exited:    make(chan struct{}),
	}, nil
}

// Start runs cmd as a member of the group, and copies the command's standard error to log.
//
// The group's ID is the first member's process ID, so the automatic SIGKILL can be set up only after that member has
// started. If the owner died in between, nothing would end the member. The first member must therefore have a pipe of
// its own to the owner, and must exit by itself when that pipe closes.
func (g *Group) Start(name string, cmd *exec.Cmd, log io.Writer) (*Member, error) {
	member := &Member{Name: name, cmd: cmd, done: make(chan struct{})}

	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid = true
	cmd.SysProcAttr.Pgid = g.id // For the first member, this is 0, which creates a new group.
	cmd.ExtraFiles = append(cmd.ExtraFiles, g.pipeRead)
	cmd.Env = append(cmd.Env, markVariable+"="+g.mark)
	cmd.Stderr = io.MultiWriter(&member.stderr, log)
	cmd.WaitDelay = time.Second

	if err := startMember(cmd); err != nil {
		return nil, fmt.Errorf("starting %s: %w", name, err)
	}
	g.members = append(g.members, member)
	go g.watch(member)

	if g.id != 0 {
		return member, nil
	}
	g.id = cmd.Process.Pid
	if err := killGroupOnClose(g.pipeRead, g.id); err != nil {
		return nil, fmt.Errorf("making %s exit with this process: %w", name, err)
	}
	return member, nil
}

// watch waits for a member to exit, and then closes member.done and g.exited. It leaves the member for [Group.Kill] to
// reap, so that until then the kernel cannot give the member's ID or the group's ID to an unrelated process.
func (g *Group) watch(member *Member) {
	awaitExit(member.PID())
	close(member.done)
	g.exitedOnce.Do(func() { close(g.exited) })
}

// ID returns the process group ID, or 0 while the group is empty.
func (g *Group) ID() int { return g.id }

// Leader returns the first member, or nil while the group is empty.
func (g *Group) Leader() *Member {
	if len(g.members) == 0 {
		return nil
	}
	return g.members[0]
}

// Exited returns a channel that is closed when any member has exited.
func (g *Group) Exited() <-chan struct{} { return g.exited }

// Ended returns the members that have exited by themselves. It first waits a moment, because the exit of one member may
// cause other members to exit.
func (g *Group) Ended() []*Member {
	g.awaitMembers(500 * time.Millisecond)

	var ended []*Member
	for _, member := range g.members {
		select {
		case <-member.done:
			ended = append(ended, member)
		default:
		}
	}
	return ended
}

// Kill ends the group. It sends SIGTERM, waits up to grace, sends SIGKILL, and then kills any descendant that has left
// the group. With no grace period it skips SIGTERM. Kill returns an error if a process survives. Call it only once.
func (g *Group) Kill(grace time.Duration) error {
	defer g.pipeRead.Close()
	defer g.pipeWrite.Close()
	if g.id == 0 {
		return nil
	}

	if grace > 0 {
		_ = unix.Kill(-g.id, unix.SIGTERM)
		g.awaitMembers(grace)
	}
	_ = unix.Kill(-g.id, unix.SIGKILL)
	allExited := g.awaitMembers(killTimeout)
	if !allExited {
		return fmt.Errorf("process group %d survives SIGKILL: it may be stuck on a file system that does not answer", g.id)
	}

	err := sweep(g.mark, g.id)
	for _, member := range g.members {
		_ = member.cmd.Wait() // Member.Err reports the exit status.
		forgetMember(member.PID())
	}
	return err
}

// awaitMembers waits for every member to exit, and reports whether they all exited within timeout.
func (g *Group) awaitMembers(timeout time.Duration) bool {
	expired := time.After(timeout)
	for _, member := range g.members {
		select {
		case <-member.done:
		case <-expired:
			return false
		}
	}
	return true
}

// PID returns the member's process ID. No other process can get that ID until [Group.Kill] is called.
func (m *Member) PID() int { return m.cmd.Process.Pid }

// Signal sends a signal to the member, and not to the rest of the group.
func (m *Member) Signal(sig os.Signal) error { return m.cmd.Process.Signal(sig) }

// Done returns a channel that is closed when the member has exited.
func (m *Member) Done() <-chan struct{} { return m.done }

// Err describes how the member exited, including the last lines of its standard error. It returns nil after a clean
// exit. Call Err after [Group.Kill].
func (m *Member) Err() error {
	const stderrLines = 5

	state := m.cmd.ProcessState
	if state == nil { // Kill gave up before it could reap the member.
		return errors.New(m.Name + " cannot be killed")
	}
	if state.Success() {
		return nil
	}
	message := fmt.Sprintf("%s ended (%s)\n%s", m.Name, state, m.stderr.Tail(stderrLines))
	return errors.New(strings.TrimSpace(message))
}
