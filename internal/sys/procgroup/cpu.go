package procgroup

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// CPUTime returns the CPU time that the group's members and their descendants have used, including the processes that
// have exited. Call CPUTime before [Group.Kill].
func (g *Group) CPUTime() time.Duration {
	const tick = 10 * time.Millisecond // USER_HZ is 100 on every architecture.

	var ticks int64
	for _, member := range g.members {
		ticks += treeTicks(strconv.Itoa(member.PID()))
	}
	return time.Duration(ticks) * tick
}

// treeTicks returns the clock ticks of CPU time that a process and all its descendants have used.
func treeTicks(pid string) int64 {
	ticks := processTicks(pid)
	childLists, _ := filepath.Glob(fmt.Sprintf("/proc/%s/task/*/children", pid))
	for _, list := range childLists {
		childPIDs, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(childPIDs)) {
			ticks += treeTicks(child)
		}
	}
	return ticks
}

// processTicks returns the clock ticks of CPU time that a process and the children it has reaped have used.
func processTicks(pid string) int64 {
	// According to proc(5), utime, stime, cutime and cstime are the twelfth to fifteenth fields after the name.
	const utimeIndex, cstimeIndex = 11, 14

	stat, _ := os.ReadFile("/proc/" + pid + "/stat")
	afterName := stat[bytes.LastIndexByte(stat, ')')+1:]
	fields := strings.Fields(string(afterName))
	if len(fields) <= cstimeIndex {
		return 0
	}

	var ticks int64
	for _, field := range fields[utimeIndex : cstimeIndex+1] {
		used, _ := strconv.ParseInt(field, 10, 64)
		ticks += used
	}
	return ticks
}
