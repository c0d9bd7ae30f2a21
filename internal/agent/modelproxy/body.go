package modelproxy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"

	"golang.org/x/sync/semaphore"
)

// The proxy reads each request's whole body before it forwards the request. That tells the proxy how much budget to
// reserve, lets it send the request again, and lets the HTTP server notice when a waiting client hangs up.
const (
	// maxRequestSize bounds one request body, and also the sum of the bodies that one session has in progress.
	maxRequestSize = 128 << 20
	// maxRequestMemory bounds the total size of the request bodies that the proxy holds for one guest, across all
	// sessions.
	maxRequestMemory = 2 * maxRequestSize
)

var (
	errRequestTooLarge = errors.New("the request is over 128 MiB")
	errNoMemory        = errors.New("the gateway holds too many large requests; try again")
)

// A bodyBuffer holds a request body. It counts each byte against the limits as the byte arrives, so a client that
// announces a large body and sends nothing takes no memory from other requests. When a limit is reached, Write fails,
// and does not wait for memory.
type bodyBuffer struct {
	content                    bytes.Buffer
	sessionMemory, guestMemory *semaphore.Weighted
}

func (b *bodyBuffer) Write(p []byte) (int, error) {
	if b.content.Len()+len(p) > maxRequestSize {
		return 0, errRequestTooLarge
	}
	size := int64(len(p))
	if !b.sessionMemory.TryAcquire(size) {
		return 0, errNoMemory
	}
	if !b.guestMemory.TryAcquire(size) {
		b.sessionMemory.Release(size)
		return 0, errNoMemory
	}
	return b.content.Write(p)
}

// release stops counting the buffer's bytes against the limits.
func (b *bodyBuffer) release() {
	size := int64(b.content.Len())
	b.sessionMemory.Release(size)
	b.guestMemory.Release(size)
}

// readBody reads a request's whole body. Unless there is an error, the caller must call release when it no longer needs
// the body.
func (p *Proxy) readBody(session *Session, r *http.Request) (body []byte, release func(), err error) {
	if r.ContentLength > maxRequestSize {
		return nil, nil, errRequestTooLarge
	}

	const maxPreallocated = 1 << 20
	buf := &bodyBuffer{sessionMemory: session.memory, guestMemory: p.memory}
	announcedSize := max(r.ContentLength, 0) // ContentLength is -1 if the size is unknown.
	buf.content.Grow(int(min(announcedSize, maxPreallocated)))
	if _, err := io.Copy(buf, r.Body); err != nil {
		buf.release()
		return nil, nil, fmt.Errorf("reading the request: %w", err)
	}
	return buf.content.Bytes(), buf.release, nil
}
