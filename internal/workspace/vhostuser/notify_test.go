package vhostuser

import (
	"fmt"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// newQuietQueue returns a queue that has no workers, and whose recheck timer notifies nobody.
func newQuietQueue(t *testing.T, hasEventIndex bool) *queue {
	return &queue{
		size:          queueSize,
		avail:         make([]byte, ringHeaderSize+availEntrySize*queueSize+eventIndexSize),
		used:          make([]byte, ringHeaderSize+usedEntrySize*queueSize+eventIndexSize),
		kick:          newEventFD(t),
		call:          newEventFD(t),
		recheck:       newRecheckTimer(nil, nil),
		hasEventIndex: hasEventIndex,
	}
}

// wasSignalled reports whether an eventfd has been signalled, and resets the eventfd.
func wasSignalled(eventFD *os.File) bool {
	_, err := unix.Read(int(eventFD.Fd()), make([]byte, 8))
	return err == nil
}

// pushThree answers three requests, and returns for each whether the guest was interrupted.
func pushThree(q *queue) string {
	var interrupted []bool
	for range 3 {
		q.pushUsed(0, 0)
		interrupted = append(interrupted, wasSignalled(q.call))
	}
	return fmt.Sprint(interrupted)
}

func TestTheGuestIsInterruptedOnlyWhenItAsks(t *testing.T) {
	q := newQuietQueue(t, true)
	le.PutUint16(q.avail[len(q.avail)-eventIndexSize:], 1)
	testenv.Equal(t, pushThree(q), "[false true false]")

	q.nextUsed = 1<<16 - 1
	testenv.Equal(t, pushThree(q), "[false false true]")

	q = newQuietQueue(t, false)
	testenv.Equal(t, pushThree(q), "[true true true]")
	q.avail[0] = availNoInterrupt
	testenv.Equal(t, pushThree(q), "[false false false]")
}

// While a worker is busy with a slow request, the next request must wake another worker. So once a request is taken,
// either the server wakes a worker itself, or it has asked the guest to.
func TestTheNextRequestAlwaysWakesAnotherWorker(t *testing.T) {
	q := newQuietQueue(t, true)
	ringHeader(q.avail).Store(2 << 16)
	pop := func() string {
		_, found, err := q.popAvail()
		testenv.Must(t, err)
		wantedIndex := le.Uint16(q.used[len(q.used)-eventIndexSize:])
		return fmt.Sprintf("found %t, woke a worker %t, wants a kick at %d", found, wasSignalled(q.kick), wantedIndex)
	}
	testenv.Equal(t, pop(), "found true, woke a worker true, wants a kick at 0")
	testenv.Equal(t, pop(), "found true, woke a worker false, wants a kick at 2")
	testenv.Equal(t, pop(), "found false, woke a worker false, wants a kick at 2")
}

func TestASkippedNotificationIsMadeUpFor(t *testing.T) {
	for name, skip := range map[string]func(*queue){
		"interrupt": func(q *queue) { q.interruptIfWanted(5) },
		"kick":      func(q *queue) { q.requestKick() },
	} {
		t.Run(name, func(t *testing.T) {
			q := newQuietQueue(t, true)
			q.nextAvail = 1
			q.recheck = newRecheckTimer(q.kick, q.call)
			skip(q)
			for _, eventFD := range []*os.File{q.kick, q.call} {
				testenv.Must(t, eventFD.SetReadDeadline(time.Now().Add(time.Minute)))
				_, err := eventFD.Read(make([]byte, 8))
				testenv.Must(t, err)
			}
		})
	}
}
