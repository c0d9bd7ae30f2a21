//go:build !linux

package firewall

import "errors"

// Netlink is a stub that always fails. This platform runs no guests, and so needs no firewall.
func (Rules) Netlink() ([]byte, error) { return nil, errors.ErrUnsupported }
