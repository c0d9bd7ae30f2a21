//go:build !linux || portable

package hostinfo

import (
	"errors"
)

// This file has stubs for systems that run no guests.

// Resources reports no memory and no CPUs, because this system runs no guests.
func Resources() (uint64, []int) { return 0, nil }

// Pin is supported only on Linux.
func Pin([]int) error { return errors.ErrUnsupported }

// RunsGuests says whether a sandbox can run on this system.
const RunsGuests = false
