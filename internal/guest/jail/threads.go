package jail

import (
	"runtime"
	"sync"
)

// spareThreads is how many threads a jail's init starts ahead of need. The init uses about half of them at rest. The
// others are for moments when several of its goroutines are in system calls at once.
const spareThreads = 16

// reserveThreads makes the Go runtime start count threads now. The runtime keeps idle threads, and reuses them before
// it starts any more.
//
// The threads of a jail's init count towards the jail's limit of processes, and the runtime crashes if it cannot start
// a thread. Without a reserve, a task that reached the limit could lose its whole jail, and not just fail to fork.
func reserveThreads(count int) {
	var locked, unlocked sync.WaitGroup
	locked.Add(count)
	for range count {
		unlocked.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait() // Each goroutine holds its thread until every goroutine has a thread.
		})
	}
	unlocked.Wait()
}
