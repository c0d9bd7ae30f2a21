//go:build !linux || portable

package fds

import (
	"errors"
	"os"
)

// This file is for systems that run no guests, and most of its functions are stubs. The build tag "portable" selects it
// on Linux too, so that it can be tested there.

// PathOf returns the path by which a file was opened.
func PathOf(file *os.File) string { return file.Name() }

// PeerPID is supported only on Linux.
func PeerPID(uintptr) (int, error) { return 0, errors.ErrUnsupported }

// MemoryFile is supported only on Linux.
func MemoryFile(string) (*os.File, error) { return nil, errors.ErrUnsupported }

// GuestMemory is supported only on Linux.
func GuestMemory(int64) (*os.File, error) { return nil, errors.ErrUnsupported }

// SocketPair is supported only on Linux.
func SocketPair() (a, b *os.File, err error) { return nil, nil, errors.ErrUnsupported }

// descriptorDir is the directory that lists this process's descriptors.
const descriptorDir = "/dev/fd"

// PacketPair is supported only on Linux. It is needed only to run a guest.
func PacketPair() (a, b *os.File, err error) { return nil, nil, errors.ErrUnsupported }

// SendPacket is supported only on Linux.
func SendPacket(int, []byte, ...int) error { return errors.ErrUnsupported }

// ReceivePacket is supported only on Linux.
func ReceivePacket(int, []byte) ([]byte, *os.File, error) { return nil, nil, errors.ErrUnsupported }
