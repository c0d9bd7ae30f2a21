package jail

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// A cgroup is the path of a control group's directory. It is the processSet of a jail in a VM, and limits the jail's
// memory and processes.
type cgroup string

const (
	rootCgroup cgroup = pid1.CgroupRoot
	// jailsCgroup is the parent of every jail's cgroup.
	jailsCgroup = rootCgroup + "/vivarium-tasks"
	// maxProcesses limits the processes of one jail. Each thread counts as a process.
	maxProcesses = 1024
)

// prepareCgroups creates jailsCgroup on first use. That cgroup limits the memory of all jails together, so that some
// memory is always left for the rest of the guest.
var prepareCgroups = sync.OnceValue(func() error {
	const (
		controllers = "+cpu +memory +pids"
		minReserve  = 128 << 20
	)
	var info unix.Sysinfo_t
	sysinfoErr := unix.Sysinfo(&info)
	total := info.Totalram * uint64(info.Unit)
	reserve := max(minReserve, total/16)

	return errors.Join(
		sysinfoErr,
		rootCgroup.write("cgroup.subtree_control", controllers),
		os.MkdirAll(string(jailsCgroup), 0o755),
		jailsCgroup.write("cgroup.subtree_control", controllers),
		jailsCgroup.write("memory.max", fmt.Sprint(total-reserve)),
		// By default, the kernel allows the whole guest only one process for each 128 KiB of memory.
		os.WriteFile("/proc/sys/kernel/threads-max", []byte("1048576"), 0),
		os.WriteFile("/proc/sys/kernel/pid_max", []byte("1048576"), 0),
	)
})

// newCgroup creates the cgroup of a jail, with a memory limit in bytes. It returns the path even with an error, so that
// the caller can remove a half-made cgroup.
func newCgroup(name string, memory int64) (cgroup, error) {
	c := jailsCgroup + "/" + cgroup(name)
	if err := c.create(memory); err != nil {
		return c, fmt.Errorf("making the jail's cgroup: %w", err)
	}
	return c, nil
}

func (c cgroup) create(memory int64) error {
	if err := prepareCgroups(); err != nil {
		return err
	}
	err := errors.Join(
		os.MkdirAll(string(c), 0o755),
		c.write("memory.max", fmt.Sprint(memory)),
		c.write("pids.max", fmt.Sprint(maxProcesses)),
	)
	if err != nil {
		return err
	}
	_ = c.write("memory.swap.max", fmt.Sprint(memory)) // The kernel may have no swap support.
	return nil
}

// write sets one of the cgroup's control files.
func (c cgroup) write(name, value string) error {
	return os.WriteFile(string(c)+"/"+name, []byte(value), 0)
}

// read returns the content of one of the cgroup's control files, or "" if the file cannot be read.
func (c cgroup) read(name string) string {
	content, _ := os.ReadFile(string(c) + "/" + name)
	return string(content)
}

func (c cgroup) start(reaper *pid1.Reaper, args []string, attr *syscall.ProcAttr) error {
	dir, err := os.Open(string(c))
	if err != nil {
		return err
	}
	defer dir.Close()

	attr.Sys.UseCgroupFD = true
	attr.Sys.CgroupFD = int(dir.Fd())
	// The jail must not inherit the supervisor's seccomp filter, which has a listener. The jail's own filter may need a
	// listener too, and a process can have only one.
	_, err = reaper.StartUnfiltered(args, attr)
	return err
}

func (c cgroup) count() int { return len(pid1.CgroupPIDs(string(c))) }

func (c cgroup) kill() error {
	return pid1.Await("the jail's processes to end", func() error {
		if !strings.Contains(c.read("cgroup.events"), "populated 1") {
			return nil
		}
		return errors.Join(c.write("cgroup.kill", "1"), unix.EBUSY) // EBUSY makes Await check again.
	})
}

// These patterns match a counter above zero in memory.events and in pids.events.
var (
	oomKillEvent   = lazy.Regexp(`(?m)^oom_kill [1-9]`)
	pidsLimitEvent = lazy.Regexp(`(?m)^max [1-9]`)
)

func (c cgroup) limitReport() proto.LimitReport {
	return proto.LimitReport{
		OutOfMemory:    oomKillEvent().MatchString(c.read("memory.events")),
		OutOfProcesses: pidsLimitEvent().MatchString(c.read("pids.events")),
	}
}

func (c cgroup) remove() error { return os.RemoveAll(string(c)) }
