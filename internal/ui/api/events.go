package api

import (
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
)

const eventStreamType = "text/event-stream"

// serveEvents streams events until the client goes away. Missed events are not replayed, so a client that reconnects
// should wait for the event "ready" and then reload whatever it shows.
func serveEvents(o *overview.Overview, w http.ResponseWriter, r *http.Request) {
	hasStarted := false
	err := o.Watch(r.Context(), func(event overview.Event) error {
		hasStarted = true
		w.Header().Set("Content-Type", eventStreamType)
		data, _ := json.Marshal(event) // This cannot fail, because an event has only strings.
		if _, err := fmt.Fprintf(w, "event: %s\ndata: %s\n\n", event.Type, data); err != nil {
			return err
		}
		return http.NewResponseController(w).Flush()
	})
	// Watch ends only with an error. The client can be told of it only if the stream has not begun.
	if !hasStarted {
		WriteError(w, NewError(err, r.Method))
	}
}
