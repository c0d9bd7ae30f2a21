//go:build !linux

package checkpoint

import "errors"

// Guests run only on Linux, so no other system ever has a history.

const openPathOnly = 0

func statAt(int, string) (fixedState, error) { return fixedState{}, errors.ErrUnsupported }

func makeSpecial(int, string, uint32) error { return errors.ErrUnsupported }
