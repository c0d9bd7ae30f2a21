//go:build !linux

package checkpoint

import "errors"

// These stubs of host_linux.go only let the package compile elsewhere. Guests run only on Linux, so other systems have
// no undo history on which to call them.

const openPathOnly = 0

func statAt(int, string) (fixedState, error) { return fixedState{}, errors.ErrUnsupported }

func makeSpecial(int, string, uint32) error { return errors.ErrUnsupported }
