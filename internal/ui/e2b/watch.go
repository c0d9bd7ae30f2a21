package e2b

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
)

// This file has the two ways to watch a directory: a stream, and a watcher that the client polls.

type watchRequest struct {
	Path         string `json:"path"`
	Recursive    bool   `json:"recursive"`
	IncludeEntry bool   `json:"includeEntry"`
}

type fileEvent struct {
	Name  string     `json:"name"`
	Type  string     `json:"type"`
	Entry *entryInfo `json:"entry,omitempty"`
}

func (w *watchRequest) newEvent(change proto.FileReply) *fileEvent {
	event := &fileEvent{Name: change.Name, Type: "EVENT_TYPE_" + strings.ToUpper(change.Change)}
	if w.IncludeEntry && change.Entry != nil {
		event.Entry = newEntryInfo(*change.Entry)
	}
	return event
}

type watchResponse struct {
	Start      *empty     `json:"start,omitempty"`
	Filesystem *fileEvent `json:"filesystem,omitempty"`
	KeepAlive  *empty     `json:"keepalive,omitempty"`
}

func watchDir(ctx context.Context, c call, in *watchRequest, send func(*watchResponse) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watch, err := c.Files(c.user).Watch(ctx, in.Path, in.Recursive)
	if err != nil {
		return err
	}
	changes := make(chan proto.FileReply)
	go func() { cancel(relayChanges(ctx, watch, changes)) }() // If the watch fails, the loop below returns its error.

	response := &watchResponse{Start: &empty{}}
	for {
		if err := send(response); err != nil {
			return err
		}
		select {
		case change := <-changes:
			response = &watchResponse{Filesystem: in.newEvent(change)}
		case <-time.After(keepAliveInterval):
			response = &watchResponse{KeepAlive: &empty{}}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// relayChanges sends each change on a channel, until the watch fails or ctx is cancelled.
func relayChanges(ctx context.Context, watch *ondemand.Watch, changes chan<- proto.FileReply) error {
	for {
		change, err := watch.Next()
		if err != nil {
			return err
		}
		select {
		case changes <- change:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// A watcher is a watch that a client polls.
type watcher struct {
	*watchRequest
	stop func()

	mu    sync.Mutex
	watch *ondemand.Watch
}

type watcherRef struct {
	WatcherID string `json:"watcherId"`
}

func (r *watcherRef) find(c call) (*watcher, error) {
	found, exists := c.watchers.Load(r.WatcherID)
	if !exists {
		return nil, errkind.NotFound.Mark(fmt.Errorf("there is no watcher %q", r.WatcherID))
	}
	return found.(*watcher), nil
}

func createWatcher(ctx context.Context, c call, in *watchRequest) (*watcherRef, error) {
	// The watch outlives this request, so it uses the sandbox's context. The request can cancel it only until
	// createWatcher returns.
	watchCtx, stop := context.WithCancel(c.Context())
	detach := context.AfterFunc(ctx, stop)
	defer detach()
	watch, err := c.Files(c.user).Watch(watchCtx, in.Path, in.Recursive)
	if err != nil {
		stop()
		return nil, err
	}
	id := rand.Text()
	c.watchers.Store(id, &watcher{watchRequest: in, stop: stop, watch: watch})
	return &watcherRef{WatcherID: id}, nil
}

type eventList struct {
	Events []*fileEvent `json:"events,omitempty"`
}

func getWatcherEvents(_ context.Context, c call, in *watcherRef) (*eventList, error) {
	w, err := in.find(c)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	changes, err := w.watch.TakeAll()
	if err != nil {
		return nil, err
	}
	var list eventList
	for _, change := range changes {
		list.Events = append(list.Events, w.newEvent(change))
	}
	return &list, nil
}

func removeWatcher(_ context.Context, c call, in *watcherRef) (*empty, error) {
	w, err := in.find(c)
	if err != nil {
		return nil, err
	}
	c.watchers.Delete(in.WatcherID)
	w.stop()
	return &empty{}, nil
}
