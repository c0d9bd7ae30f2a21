package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

const (
	heartbeatInterval = time.Second
	// toleratedBeats is how many heartbeats a guest may miss before it is reported as not responding.
	toleratedBeats = 5
)

// ErrHung is the error of [Client.Heartbeat] for a guest that has stopped answering.
var ErrHung = errors.New("the guest hung")

// Heartbeat keeps the guest's clock right and collects its usage, until ctx is cancelled or the guest
// fails. The error is [ErrHung] if the guest is silent for longer than timeout.
//
// Heartbeat measures the silence by counting ticks, and not by reading the clock. No ticks come while the host is
// asleep, so that time does not count against the guest.
func (c *Client) Heartbeat(ctx context.Context, timeout time.Duration) error {
	due := make(chan struct{}, 1)
	due <- struct{}{} // The first heartbeat does not wait for a tick.
	broken := make(chan error, 1)
	go func() { broken <- c.sendBeats(due) }()

	ticker := time.NewTicker(heartbeatInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case err := <-broken:
			return fmt.Errorf("the guest broke off its control channel: %w", err)
		case <-ticker.C:
		}

		if !c.paused.Load() {
			// Every tick counts as a missed beat. The count stays low only because sendBeats resets it at each answer.
			missed := c.missedBeats.Add(1)
			if time.Duration(missed)*heartbeatInterval > timeout {
				return fmt.Errorf("%w: it has not answered for %s", ErrHung, timeout)
			}
		}
		select {
		case due <- struct{}{}:
		default: // the previous heartbeat has not been sent yet
		}
	}
}

// sendBeats sends a heartbeat whenever one is due, until the stream fails.
func (c *Client) sendBeats(due <-chan struct{}) error {
	conn, err := c.session.Open()
	if err != nil {
		return err
	}
	for {
		select {
		case <-due:
		case <-c.session.Done():
			return errors.New("it is closed")
		}
		reply, err := conn.Call(proto.Request{Heartbeat: time.Now()})
		if err != nil {
			return err
		}
		c.usage.Store(&reply.Usage)
		c.missedBeats.Store(0)
	}
}

// SetPaused tells [Client.Heartbeat] whether the guest is paused. While the guest is paused, an unanswered heartbeat
// does not count as missed.
func (c *Client) SetPaused(paused bool) { c.paused.Store(paused) }

// Paused returns what was last passed to [Client.SetPaused].
func (c *Client) Paused() bool { return c.paused.Load() }

// Responding reports whether the guest has answered a heartbeat within the last few seconds.
func (c *Client) Responding() bool { return c.missedBeats.Load() <= toleratedBeats }

// Usage returns the memory and disk use that the guest reported in its answer to the last heartbeat.
func (c *Client) Usage() proto.Usage {
	if usage := c.usage.Load(); usage != nil {
		return *usage
	}
	return proto.Usage{}
}
