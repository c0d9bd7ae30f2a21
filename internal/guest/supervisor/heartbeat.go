package supervisor

import (
	"log"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/stackdump"
)

const (
	// heartbeatTimeout is how long the supervisor waits for a heartbeat before it prints a stack dump. It is far longer
	// than the interval between heartbeats, but expires before the host gives up on the guest.
	heartbeatTimeout = time.Minute
	// clockTolerance is how far the guest's clock may be off. It allows for the delay of the message with the host's time.
	clockTolerance = 500 * time.Millisecond
)

// newWatchdog returns a timer that prints a stack dump on the console, because the host cannot ask for one over a
// control channel that hangs. The timer is stopped at first, and each heartbeat resets it to heartbeatTimeout.
func newWatchdog() *time.Timer {
	watchdog := time.AfterFunc(heartbeatTimeout, func() {
		log.Printf("no heartbeat has come for %s; the supervisor's goroutines are:\n%s", heartbeatTimeout, stackdump.Text())
	})
	watchdog.Stop()
	return watchdog
}

// answerHeartbeat corrects the guest's clock, and replies with the guest's use of memory and disk.
func (s *supervisor) answerHeartbeat(conn *proto.Conn, hostTime time.Time) error {
	s.watchdog.Reset(heartbeatTimeout)
	setClock(hostTime, clockTolerance)
	return conn.SendMessage(proto.Reply{Usage: currentUsage()})
}

// setClock steps the clock if it is off by more than tolerance, as it is after the guest was paused or the host slept.
// A container shares the host's clock, so there setClock does nothing.
func setClock(hostTime time.Time, tolerance time.Duration) {
	if pid1.InContainer || time.Since(hostTime).Abs() <= tolerance {
		return
	}
	now := unix.NsecToTimespec(hostTime.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		log.Printf("setting the clock: %v", err)
	}
}

// currentUsage returns the memory and disk space that the guest uses. A figure that cannot be read is zero.
func currentUsage() proto.Usage {
	var usage proto.Usage
	var memory unix.Sysinfo_t
	if err := unix.Sysinfo(&memory); err == nil {
		usage.Memory = (memory.Totalram - memory.Freeram) * uint64(memory.Unit)
	}
	var disk unix.Statfs_t
	if err := unix.Statfs(proto.DiskDir, &disk); err == nil {
		usage.Disk = (disk.Blocks - disk.Bfree) * uint64(disk.Bsize)
	}
	return usage
}
