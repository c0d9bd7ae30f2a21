package temporal

import (
	"context"
	"sync"
	"time"

	sdkworker "go.temporal.io/sdk/worker"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/fleet"
)

// minTaskSize is the size that a task is assumed to have until its vivarium.hcl has been read.
var minTaskSize = fleet.Size{CPUs: 1, Memory: 256 * config.MiB}

// A capacity tracks the CPUs and the memory that a host has left for tasks.
//
// A worker cannot ask Temporal for only the tasks that fit. So a capacity implements [sdkworker.SlotSupplier], and lets
// the worker ask for a task only while some task might fit.
type capacity struct {
	mu   sync.Mutex
	free fleet.Size
	// declined is the size of the last task that did not fit. To leave capacity for that task, the worker asks for no
	// tasks until pauseEnd, or until that much capacity is free.
	declined fleet.Size
	pauseEnd time.Time
}

// fits reports whether size is free. The caller holds c.mu.
func (c *capacity) fits(size fleet.Size) bool {
	return size.CPUs <= c.free.CPUs && size.Memory <= c.free.Memory
}

// resize frees the reservation in *reserved, and reserves size in its place. If size does not fit, resize reports
// false, leaves nothing reserved, and stops the worker from asking for tasks for up to pollPause.
func (c *capacity) resize(reserved *fleet.Size, size fleet.Size, pollPause time.Duration) bool {
	c.mu.Lock()
	defer c.mu.Unlock()

	c.free.CPUs += reserved.CPUs
	c.free.Memory += reserved.Memory
	*reserved = fleet.Size{}
	if !c.fits(size) {
		c.declined = size
		c.pauseEnd = time.Now().Add(pollPause)
		return false
	}

	c.free.CPUs -= size.CPUs
	c.free.Memory -= size.Memory
	*reserved = size
	return true
}

// release frees the reservation in *reserved, by resizing it to nothing. That always fits.
func (c *capacity) release(reserved *fleet.Size) { c.resize(reserved, fleet.Size{}, 0) }

func (c *capacity) available() fleet.Size {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.free
}

// TryReserveSlot implements [sdkworker.SlotSupplier]. The permit reserves nothing: an attempt reserves its own size.
func (c *capacity) TryReserveSlot(sdkworker.SlotReservationInfo) *sdkworker.SlotPermit {
	c.mu.Lock()
	defer c.mu.Unlock()
	pauseIsOver := c.fits(c.declined) || time.Now().After(c.pauseEnd)
	if pauseIsOver && c.fits(minTaskSize) {
		return &sdkworker.SlotPermit{}
	}
	return nil
}

// ReserveSlot implements [sdkworker.SlotSupplier].
func (c *capacity) ReserveSlot(ctx context.Context, info sdkworker.SlotReservationInfo) (*sdkworker.SlotPermit, error) {
	const pollInterval = 50 * time.Millisecond
	for {
		permit := c.TryReserveSlot(info)
		if permit != nil {
			return permit, nil
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(pollInterval):
		}
	}
}

// The other methods of [sdkworker.SlotSupplier] have nothing to do, because a permit reserves nothing.

func (*capacity) MarkSlotUsed(sdkworker.SlotMarkUsedInfo) {}
func (*capacity) ReleaseSlot(sdkworker.SlotReleaseInfo)   {}
func (*capacity) MaxSlots() int                           { return 0 } // 0 means that there is no fixed limit
