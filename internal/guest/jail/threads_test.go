package jail

import (
	"runtime"
	"runtime/pprof"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestBlockingCallsUseTheReservedThreads(t *testing.T) {
	const calls = 32
	threads := pprof.Lookup("threadcreate")
	reserveThreads(2*calls + runtime.GOMAXPROCS(0))
	before := threads.Count()

	var sleepers sync.WaitGroup
	for range calls {
		sleepers.Go(func() {
			duration := unix.NsecToTimespec(int64(50 * time.Millisecond))
			_ = unix.Nanosleep(&duration, nil) // Unlike time.Sleep, this call occupies a thread.
		})
	}
	sleepers.Wait()

	if started := threads.Count() - before; started > 0 {
		t.Errorf("the runtime has started %d more threads", started)
	}
}
