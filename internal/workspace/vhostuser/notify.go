package vhostuser

import (
	"os"
	"time"
)

// This file decides when the guest and the server notify each other. The guest notifies the server with a kick, and the
// server notifies the guest with an interrupt. Both are slow, so each side asks not to be notified while it is working
// through its ring anyway. With the feature "event index", each side writes, at the end of its own ring, the index of
// the entry for which it next wants a notification.

// recheckDelay is how long a queue must be quiet before both sides are notified again.
//
// Skipping a notification is safe only if both sides use memory barriers. But when QEMU emulates in a single thread, a
// guest's barriers have no effect on other processes, so a notification can be lost. Notifying again turns what would
// be a hang into a short delay.
const recheckDelay = 10 * time.Millisecond

// newRecheckTimer returns a stopped timer that notifies both sides of a queue. A side that has nothing to do ignores
// the notification.
func newRecheckTimer(kick, call *os.File) *time.Timer {
	timer := time.AfterFunc(recheckDelay, func() {
		signal(kick)
		signal(call)
	})
	timer.Stop()
	return timer
}

// requestKick asks the guest for a kick when it adds the next request. The caller must hold availMu, and must check the
// available ring again afterwards, because the guest may just have added that request without a kick.
func (q *queue) requestKick() {
	wantedIndex := q.used[len(q.used)-eventIndexSize:]
	if !q.hasEventIndex || le.Uint16(wantedIndex) == q.nextAvail {
		return
	}
	le.PutUint16(wantedIndex, q.nextAvail)
	ringHeader(q.used).Add(0) // This changes nothing, but is a memory barrier.
	q.recheck.Reset(recheckDelay)
}

// interruptIfWanted tells the guest that the entry with the given index has been added to the used ring, unless the
// guest has asked not to be interrupted.
func (q *queue) interruptIfWanted(index uint16) {
	wanted := ringHeader(q.avail).Load()&availNoInterrupt == 0
	if q.hasEventIndex {
		wanted = le.Uint16(q.avail[len(q.avail)-eventIndexSize:]) == index
	}
	if !wanted {
		q.recheck.Reset(recheckDelay)
		return
	}
	signal(q.call)
}

// signal adds one to an eventfd. The write fails only if the file is nil or closed, or if nobody reads the eventfd.
func signal(eventFD *os.File) { _, _ = eventFD.Write([]byte{1, 0, 0, 0, 0, 0, 0, 0}) }
