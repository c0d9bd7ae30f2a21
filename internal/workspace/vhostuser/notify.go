package vhostuser

import (
	"os"
	"time"
)

// This file decides when the guest and the server notify each other. The guest adds a request to the available ring,
// and notifies the server through the eventfd "kick". The server adds the answered request to the used ring, and
// interrupts the guest through the eventfd "call".
//
// Notifications are slow, so a side that is busy with earlier entries asks not to get any. With virtio's feature "event
// index", each side publishes the index of the entry for which it next wants a notification. Each side may write only
// its own ring, so the index is at the end of that ring, although it refers to the other ring:
//
//   - The end of the used ring says for which request the server wants a kick.
//   - The end of the available ring says for which answer the guest wants an interrupt.

// recheckDelay is how long a queue must be quiet before both sides are notified again.
//
// Skipping a notification is safe only if both sides use memory barriers. But when QEMU emulates in a single thread, a
// guest's barriers have no effect on other processes, so a notification can be lost. Notifying again turns what would
// be a hang into a short delay. The timer runs on KVM too, where it costs one needless interrupt after each burst.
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
	eventIndexField := q.used[len(q.used)-eventIndexSize:]
	if !q.hasEventIndex || le.Uint16(eventIndexField) == q.nextAvail {
		return // Either the guest always kicks, or it has been asked already.
	}
	le.PutUint16(eventIndexField, q.nextAvail)
	ringHeader(q.used).Add(0) // This changes nothing, but is a memory barrier.
	q.recheck.Reset(recheckDelay)
}

// interruptIfWanted tells the guest that the entry with the given index has been added to the used ring, unless the
// guest has asked not to be interrupted.
func (q *queue) interruptIfWanted(index uint16) {
	flags := ringHeader(q.avail).Load()
	wanted := flags&availNoInterrupt == 0
	if q.hasEventIndex {
		wantedIndex := le.Uint16(q.avail[len(q.avail)-eventIndexSize:])
		wanted = wantedIndex == index
	}
	if !wanted {
		q.recheck.Reset(recheckDelay) // The guest's wish may be out of date, so interrupt it later all the same.
		return
	}
	signal(q.call)
}

// signal adds one to an eventfd. It ignores errors, which occur only if the file is nil or closed, or if nobody reads
// the eventfd.
func signal(eventFD *os.File) { _, _ = eventFD.Write([]byte{1, 0, 0, 0, 0, 0, 0, 0}) }
