package jail

import (
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// A processSet keeps track of all the processes of one jail, so that they can be counted and killed together.
type processSet interface {
	// start starts the jail's first process, from which all its other processes descend.
	start(reaper *pid1.Reaper, args []string, attr *syscall.ProcAttr) error
	// count returns the number of processes, or -1 if the set cannot count them.
	count() int
	// kill kills the processes, and returns when none is left.
	kill() error
	// limitReport says which resource limits the processes have hit.
	limitReport() proto.LimitReport
	// remove releases the set, which must be empty.
	remove() error
}

// newProcessSet returns an empty set for a jail. Even with an error, it returns a set that the caller must remove.
func newProcessSet(spec *proto.Jail) (processSet, error) {
	if pid1.InContainer {
		return &pidNamespace{}, nil
	}
	return newCgroup(spec.ID, spec.Memory)
}

// A pidNamespace is the processSet of a jail in a container, because a container cannot create cgroups.
//
// Killing bubblewrap's process group empties the jail. That group includes the jail's init, which is PID 1 of the
// jail's PID namespace, and the kernel ends all other processes of a namespace before its PID 1 is gone.
type pidNamespace struct {
	// bubblewrap is nil before start and after kill.
	bubblewrap *pid1.Child
}

func (p *pidNamespace) start(reaper *pid1.Reaper, args []string, attr *syscall.ProcAttr) error {
	child, err := reaper.StartUnfiltered(args, attr)
	if err != nil {
		return err
	}
	p.bubblewrap = &child
	return nil
}

func (p *pidNamespace) kill() error {
	if p.bubblewrap == nil {
		return nil
	}
	// Bubblewrap waits for the init, so if bubblewrap has exited, the jail is empty.
	hasExited := len(p.bubblewrap.Status) > 0 // Nothing reads this channel, so an exit status stays in its buffer.
	if hasExited {
		return nil
	}
	group := -p.bubblewrap.PID // To kill(2), a negative PID means a process group.
	p.bubblewrap = nil
	return pid1.Await("the jail's processes to end", func() error {
		if err := unix.Kill(group, unix.SIGKILL); err != unix.ESRCH {
			return unix.EBUSY // The group still exists, so Await must try again.
		}
		return nil
	})
}

// The other methods are stubs: without a cgroup, there is nothing to count with, to report or to remove.

func (*pidNamespace) count() int                     { return -1 }
func (*pidNamespace) limitReport() proto.LimitReport { return proto.LimitReport{} }
func (*pidNamespace) remove() error                  { return nil }
