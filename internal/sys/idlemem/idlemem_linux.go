package idlemem

import (
	"fmt"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	checkInterval = 5 * time.Second
	// maxIdleCPU is how much CPU time an idle process may use between two checks, for example for heartbeats.
	maxIdleCPU = 25 * time.Millisecond
)

// Start makes this process shrink whenever it is idle. It reads /proc, so call it before the process is confined.
func Start() {
	smaps, _ := os.ReadFile("/proc/self/smaps") // Without the file, only the heap shrinks.
	go shrinkWhenIdle(unchangedFileMappings(string(smaps)))
}

func shrinkWhenIdle(mappings []mapping) {
	heapMayHaveGrown := true
	for {
		before := cpuTime()
		time.Sleep(checkInterval)
		if isBusy := cpuTime()-before > maxIdleCPU; isBusy {
			heapMayHaveGrown = true
			continue
		}

		if heapMayHaveGrown {
			debug.FreeOSMemory()
			heapMayHaveGrown = false
		}
		// Unmapping is cheap, and must be repeated, because Go collects garbage now and then even in an idle process.
		dropPages(mappings)
	}
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // Every process has this clock.
	return time.Duration(used.Nano())
}

// A mapping is a range of addresses.
type mapping struct{ start, end uintptr }

// unchangedFileMappings returns the mappings in the text of /proc/PID/smaps that the kernel can fill again from their
// files. Being read-only is not enough for that: the loader writes to some pages before it makes them read-only, and
// smaps counts such pages as anonymous.
func unchangedFileMappings(smaps string) []mapping {
	var mappings []mapping
	var current mapping
	var isReadOnlyFile bool
	for line := range strings.Lines(smaps) {
		// A mapping starts with "START-END PERMISSIONS OFFSET DEVICE INODE PATH". Lines like "Anonymous: 8 kB" follow.
		fields := strings.Fields(line)
		if startsMapping := !strings.HasSuffix(fields[0], ":"); startsMapping {
			_, err := fmt.Sscanf(fields[0], "%x-%x", &current.start, &current.end)
			isReadOnlyFile = err == nil && !strings.Contains(fields[1], "w") && fields[4] != "0"
			continue
		}
		if isReadOnlyFile && fields[0] == "Anonymous:" && fields[1] == "0" {
			mappings = append(mappings, current)
		}
	}
	return mappings
}

// dropPages unmaps the pages of some mappings. The mappings themselves stay.
func dropPages(mappings []mapping) {
	for _, m := range mappings {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.start, m.end-m.start, unix.MADV_DONTNEED) // A failure does no harm.
	}
}
