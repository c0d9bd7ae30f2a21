package fileserver

import (
	"io"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// CacheTTL is how long a guest may cache a name or an attribute in a live export without being told of changes.
const CacheTTL = time.Second

// LandlockHint tells the user how to get a kernel with Landlock.
const LandlockHint = "use Linux 5.19 or later, with `landlock` in the kernel's lsm= list"

// Callbacks do the work that a file server cannot do itself, because it is confined to its exports. They run in the
// process that has called [Start].
type Callbacks struct {
	// Scan returns the rules for the live exports. If force is set, Scan must not return a cached result.
	Scan func(force bool) scan.Result
	// Edited is called when the host has changed a live export, which means that the guest's supervisor has events to
	// replay. Edited must not wait for the guest.
	Edited func()
	// Held is called with the host's path of each write that is held for the user's review.
	Held func(path string)
	// History records the guest's changes, so that the user can undo them. It is nil if no export sets Recorded.
	History *checkpoint.Connection
	// Log receives the server's standard error.
	Log io.Writer
}
