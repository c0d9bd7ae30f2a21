package qemu

import (
	"math"
	"sync"
	"time"
)

// readCounter returns the CPU's time-stamp counter. It is implemented in counter_amd64.s.
func readCounter() uint64

// counterKHz measures the frequency of the host CPU's time-stamp counter. An emulated guest reads that same counter.
var counterKHz = sync.OnceValue(func() int64 {
	startTime, startCount := sampleClocks()
	time.Sleep(2 * time.Millisecond)
	endTime, endCount := sampleClocks()
	return int64(float64(endCount-startCount) / endTime.Sub(startTime).Seconds() / 1000)
})

// sampleClocks reads the time and the time-stamp counter at nearly the same instant. It makes several attempts, and
// returns the attempt that took the fewest cycles, because that attempt was interrupted least.
func sampleClocks() (at time.Time, count uint64) {
	fewestCycles := uint64(math.MaxUint64)
	for range 8 {
		before := readCounter()
		now := time.Now()
		after := readCounter()
		if after-before < fewestCycles {
			fewestCycles = after - before
			at = now
			count = before
		}
	}
	return at, count
}
