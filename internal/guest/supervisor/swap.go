package supervisor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

const swapPath = proto.DiskDir + "/swap"

// enableSwap gives the guest a swap file of size bytes, or no swap file if size is zero. The file is always created
// afresh, so that nothing of an earlier boot's memory is kept.
func enableSwap(size int64) error {
	if err := os.RemoveAll(swapPath); err != nil {
		return err
	}
	if size == 0 {
		return nil
	}

	file, err := os.OpenFile(swapPath, os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	if err := formatAndSwapOn(file, size); err != nil {
		return fmt.Errorf("making the swap file, for which the disk may be too full: %w", err)
	}
	return nil
}

// formatAndSwapOn formats and closes the new file at swapPath, and has the kernel use it. The file's blocks are
// reserved but not written, so they take no space on the host until they are used.
func formatAndSwapOn(file *os.File, size int64) error {
	_, writeErr := file.Write(swapHeader(size, os.Getpagesize()))
	err := errors.Join(
		writeErr,
		unix.Fallocate(int(file.Fd()), 0, 0, size),
		file.Sync(),
		file.Close(),
	)
	if err != nil {
		return err
	}

	path := []byte(swapPath + "\x00")
	_, _, errno := unix.Syscall(unix.SYS_SWAPON, uintptr(unsafe.Pointer(&path[0])), 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// swapHeader returns the first page of a swap file of size bytes, laid out as the kernel's union swap_header.
func swapHeader(size int64, pageSize int) []byte {
	const (
		versionOffset  = 1024
		lastPageOffset = 1028
		version        = 1
		magic          = "SWAPSPACE2"
	)
	header := make([]byte, pageSize)
	binary.NativeEndian.PutUint32(header[versionOffset:], version)
	binary.NativeEndian.PutUint32(header[lastPageOffset:], uint32(size/int64(pageSize)-1))
	copy(header[pageSize-len(magic):], magic)
	return header
}
