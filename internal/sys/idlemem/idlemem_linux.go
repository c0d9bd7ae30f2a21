package idlemem

import (
	"fmt"
	"os"
	"regexp"
	"runtime/debug"
	"strings"
	"sync"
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
	// If either of these fails, no mapping is found, and only the heap shrinks.
	smaps, _ := os.ReadFile("/proc/self/smaps")
	binary, _ := os.Readlink("/proc/self/exe")
	// The parsing is put off, so that it does not delay the process's start.
	go shrinkWhenIdle(sync.OnceValue(func() []mapping { return unchangedMappings(string(smaps), binary) }))
}

func shrinkWhenIdle(binaryMappings func() []mapping) {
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
		dropPages(binaryMappings())
	}
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // Every process has this clock.
	return time.Duration(used.Nano())
}

// A mapping is a range of addresses.
type mapping struct{ start, end uintptr }

// unchangedMappings returns the mappings of the file at path that the kernel can fill again from that file. smaps is
// the text of /proc/PID/smaps. Being read-only is not enough, because the loader writes to some pages before it makes
// them read-only. smaps counts such pages as anonymous, or as swapped out.
func unchangedMappings(smaps, path string) []mapping {
	// An entry starts with "START-END PERMISSIONS OFFSET DEVICE INODE PATH", and has a line for each counter.
	entry := regexp.MustCompile(`(?m)^(\w+-\w+) (\S+) \S+ \S+ \d+ +(/.*)(?s:.*?)^Anonymous: +(\d+)(?s:.*?)^Swap: +(\d+)`)
	var mappings []mapping
	for _, match := range entry.FindAllStringSubmatch(smaps, -1) {
		addresses, permissions, mappedPath, anonymousKiB, swappedKiB := match[1], match[2], match[3], match[4], match[5]
		isUnchanged := !strings.Contains(permissions, "w") && anonymousKiB == "0" && swappedKiB == "0"
		if mappedPath != path || !isUnchanged {
			continue
		}
		var m mapping
		if _, err := fmt.Sscanf(addresses, "%x-%x", &m.start, &m.end); err == nil {
			mappings = append(mappings, m)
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
