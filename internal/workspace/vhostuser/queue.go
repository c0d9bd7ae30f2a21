package vhostuser

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

const (
	maxQueueSize = 32768
	// workersPerQueue is more than one so that other requests can overtake a slow request, such as an fsync.
	workersPerQueue = 4

	// The available ring and the used ring each have a header, one entry for each descriptor, and an event index.
	ringHeaderSize = 4
	availEntrySize = 2
	usedEntrySize  = 8
	eventIndexSize = 2

	// availNoInterrupt is the flag in the available ring by which the guest declines interrupts.
	availNoInterrupt = 1
)

// A queue is one split virtqueue. The guest describes buffers in the descriptor table and offers requests in
// the available ring. The server hands the requests back in the used ring.
type queue struct {
	size uint32
	// These are the hypervisor's addresses of the descriptor table and the two rings.
	descAddr, availAddr, usedAddr uint64
	// kick is the eventfd by which the guest announces requests.
	kick *os.File
	// call is the eventfd by which the server interrupts the guest.
	call    *os.File
	enabled bool
	// hasEventIndex says that the guest uses event indexes, which notify.go explains.
	hasEventIndex bool

	// These fields are valid while the queue runs.
	memory            memory
	desc, avail, used []byte
	workers           sync.WaitGroup
	stopping          atomic.Bool
	recheck           *time.Timer // repeats a notification that may have been lost; see recheckDelay

	availMu   sync.Mutex // guards nextAvail
	nextAvail uint16
	usedMu    sync.Mutex // guards nextUsed and the used ring
	nextUsed  uint16
}

// ringHeader returns the first word of a ring, which has the flags in its low half and the index in its high half.
func ringHeader(ring []byte) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&ring[0])) }

// ringIndex returns the number of entries that have ever been added to a ring, modulo 65536.
func ringIndex(ring []byte) uint16 { return uint16(ringHeader(ring).Load() >> 16) }

// isAligned reports whether a ring's header can be accessed atomically. Every ring has a header, so ring is not empty.
func isAligned(ring []byte) bool { return uintptr(unsafe.Pointer(&ring[0]))%4 == 0 }

// locateRings finds the queue's descriptor table and rings in the guest's memory.
func (q *queue) locateRings(m memory) error {
	size := uint64(q.size)
	isPowerOfTwo := size != 0 && size&(size-1) == 0
	if !isPowerOfTwo || size > maxQueueSize {
		return fmt.Errorf("invalid size %d", size)
	}

	q.memory = m
	q.desc = m.ring(q.descAddr, descSize*size)
	q.avail = m.ring(q.availAddr, ringHeaderSize+availEntrySize*size+eventIndexSize)
	q.used = m.ring(q.usedAddr, ringHeaderSize+usedEntrySize*size+eventIndexSize)
	if q.desc == nil || q.avail == nil || q.used == nil {
		return errors.New("the rings are outside the guest's memory")
	}
	if !isAligned(q.avail) || !isAligned(q.used) {
		return errors.New("the rings are not aligned")
	}

	q.nextUsed = ringIndex(q.used)
	return nil
}

// start starts the queue's workers. A worker calls fail if the guest corrupts the queue.
func (q *queue) start(m memory, device Device, fail func(error)) error {
	if err := q.locateRings(m); err != nil {
		return err
	}
	q.stopping.Store(false)
	if err := q.kick.SetReadDeadline(time.Time{}); err != nil { // Clear the deadline that stop has set.
		return err
	}

	q.recheck = newRecheckTimer(q.kick, q.call)
	for range workersPerQueue {
		q.workers.Go(func() {
			err := q.work(device)
			if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
				fail(fmt.Errorf("the guest corrupted a queue: %w", err))
			}
		})
	}
	return nil
}

// stop stops the queue's workers. It returns once they have answered every request that they had taken.
func (q *queue) stop() {
	q.stopping.Store(true)
	if q.kick != nil {
		_ = q.kick.SetReadDeadline(time.Unix(1, 0)) // A deadline in the past wakes the workers that wait for a kick.
	}
	q.workers.Wait()
	// If the timer was pending, the guest may be owed an interrupt. Send it now, before q.call can be replaced.
	if q.recheck != nil && q.recheck.Stop() {
		signal(q.call)
	}
}

func (q *queue) closeFiles() {
	replaceFile(&q.kick, nil)
	replaceFile(&q.call, nil)
}

// work answers one request after another. When the queue is stopped, the error is [os.ErrDeadlineExceeded].
func (q *queue) work(device Device) error {
	var c chain
	var reply []byte
	for {
		head, err := q.waitForRequest()
		if err != nil {
			return err
		}
		if err := c.read(q, head, device.MaxMessage); err != nil {
			return err
		}

		reply = slices.Grow(reply[:0], c.replySize)[:c.replySize]
		written := device.Handle(c.request, reply)
		c.writeReply(reply[:written])
		q.pushUsed(head, written)
	}
}

// waitForRequest waits for a request, takes it, and returns the index of its first descriptor. The worker that is woken
// also answers the request, which saves the delay of passing the request to another goroutine.
func (q *queue) waitForRequest() (uint16, error) {
	for !q.stopping.Load() {
		head, found, err := q.popAvail()
		if err != nil {
			return 0, err
		}
		if found {
			return head, nil
		}

		var count [8]byte
		if _, err := q.kick.Read(count[:]); err != nil {
			return 0, err
		}
	}
	return 0, os.ErrDeadlineExceeded
}

// popAvail takes a request from the available ring, unless the ring is empty. It returns the index of the request's
// first descriptor.
func (q *queue) popAvail() (head uint16, found bool, err error) {
	q.availMu.Lock()
	defer q.availMu.Unlock()

	pending := q.countOrRequestKick()
	if uint32(pending) > q.size {
		return 0, false, fmt.Errorf("%d requests in a queue of %d", pending, q.size)
	}
	if pending == 0 {
		return 0, false, nil
	}

	slot := uint32(q.nextAvail) % q.size
	head = le.Uint16(q.avail[ringHeaderSize+availEntrySize*slot:])
	q.nextAvail++

	// This request may be slow, so the next request must wake another worker. If the ring is now empty, the guest is
	// asked to kick for the next request. If more requests are waiting, the guest will not kick, so the server does.
	stillPending := q.countOrRequestKick()
	if stillPending > 0 {
		signal(q.kick)
	}
	return head, true, nil
}

// countOrRequestKick returns how many requests are waiting in the available ring. If there are none, it asks the
// guest for a kick. The caller must hold availMu.
func (q *queue) countOrRequestKick() uint16 {
	if pending := ringIndex(q.avail) - q.nextAvail; pending > 0 {
		return pending
	}
	q.requestKick()
	return ringIndex(q.avail) - q.nextAvail // The guest may have added a request before it saw that a kick is wanted.
}

// pushUsed hands a request's buffers back to the guest, and interrupts the guest unless it has declined interrupts.
func (q *queue) pushUsed(head uint16, written int) {
	q.usedMu.Lock()
	index := q.nextUsed
	slot := uint32(index) % q.size
	entry := uint64(head) | uint64(written)<<32 // two little-endian 32-bit fields
	le.PutUint64(q.used[ringHeaderSize+usedEntrySize*slot:], entry)
	q.nextUsed++
	ringHeader(q.used).Store(uint32(q.nextUsed) << 16) // The new index makes the entry visible to the guest.
	q.usedMu.Unlock()

	q.interruptIfWanted(index)
}
