package jail

import (
	"runtime"
	"sync"
)

const (
	// parallelGoroutines is the GOMAXPROCS of a jail's init. It is fixed, so that the init needs no more threads in a
	// guest with many CPUs. It is two, because a goroutine that starts a command cannot be preempted, and the other
	// commands' streams must keep flowing meanwhile.
	parallelGoroutines = 2
	// spareThreads is how many threads a jail's init starts ahead of need. The init uses about half of them at rest. The
	// others are for moments when several of its goroutines are in system calls at once.
	spareThreads = 16
)

// reserveThreads makes the Go runtime start count threads now. The runtime keeps idle threads, and reuses them before
// it starts any more.
//
// The threads of a jail's init count towards the jail's limit of processes, and the runtime crashes if it cannot start
// a thread. Without a reserve, a task that reached the limit could lose its whole jail, and not just fail to fork.
func reserveThreads(count int) {
	var allLocked, goroutines sync.WaitGroup
	allLocked.Add(count)
	for range count {
		goroutines.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			allLocked.Done()
			allLocked.Wait() // Each goroutine holds its thread until every goroutine has a thread.
		})
	}
	goroutines.Wait()
}
