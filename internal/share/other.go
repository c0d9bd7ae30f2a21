//go:build !linux

package share

import (
	"errors"
	"os"

	"github.com/vivarium-sandbox/vivarium/internal/group"
)

// Start fails: the server runs on Linux.
func Start(*group.Group, *os.File, []Export, Runner) ([]string, error) {
	return nil, errors.ErrUnsupported
}

// HasLandlock is false.
func HasLandlock() bool { return false }
