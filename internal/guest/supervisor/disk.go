package supervisor

import (
	"errors"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// mountDisk mounts the guest's disk at [proto.DiskDir]. Unless the disk is new, it grows the file system to fill the
// disk.
func mountDisk(isNew bool) error {
	// Firecracker cannot give a disk a name, so look for the first writable disk: its attribute "ro" is 0.
	device, err := openDevice("the disk", "/sys/block/vd*/ro", "0")
	if err != nil {
		return err
	}
	size, seekErr := device.Seek(0, io.SeekEnd)
	if err := errors.Join(seekErr, device.Close()); err != nil {
		return err
	}

	// The inode tables need no zeroing, because the disk is a sparse file that already reads as zeros.
	const options = "noinit_itable,discard"
	if err := pid1.MountAt(device.Name(), proto.DiskDir, "ext4", unix.MS_NOATIME, options); err != nil {
		return err
	}
	if isNew {
		return nil
	}
	return growFileSystem(size)
}

// growFileSystem makes the disk's file system fill size bytes, in case the disk has grown since the last boot.
func growFileSystem(size int64) error {
	const (
		resizeFS  = 0x40086610 // EXT4_IOC_RESIZE_FS
		blockSize = 4096
	)
	root, err := os.Open(proto.DiskDir)
	if err != nil {
		return err
	}
	defer root.Close()

	blocks := uint64(size / blockSize)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, root.Fd(), resizeFS, uintptr(unsafe.Pointer(&blocks)))
	if errno != 0 {
		return fmt.Errorf("growing the disk: %w", errno)
	}
	return nil
}

// freezeDisk writes everything to a VM's disk, empties the journal, and blocks further writes.
func freezeDisk() error {
	const freezeFS = 0xc0045877 // FIFREEZE
	root, err := os.Open(proto.DiskDir)
	if err != nil {
		return err
	}
	defer root.Close()
	return unix.IoctlSetInt(int(root.Fd()), freezeFS, 0)
}

// switchRoot moves PID 1 from the initramfs to the disk. The root must be a real mount, or containers and bubblewrap
// could not call pivot_root. image describes the guest's container image, and is nil if the guest boots the image
// "host".
func switchRoot(image *proto.Root) error {
	const newRoot = "/next"
	if err := mountRoot(image, newRoot); err != nil {
		return err
	}
	for _, dir := range []string{"/dev", "/proc", "/sys", "/run"} {
		if err := pid1.MountAt(dir, newRoot+dir, "", unix.MS_MOVE, ""); err != nil {
			return err
		}
	}

	return errors.Join(
		unix.Chdir(newRoot),
		unix.Mount(".", "/", "", unix.MS_MOVE, ""),
		unix.Chroot("."),
		unix.Chdir("/"),
	)
}

// mountRoot mounts the guest's future root at target: an overlay of a container image, or else a directory of the disk.
func mountRoot(image *proto.Root, target string) error {
	if image != nil {
		if err := mountImageDisk(); err != nil {
			return err
		}
		return mountImageOverlay(rootStateDir(image), target)
	}

	const rootOnDisk = proto.DiskDir + "/root"
	if err := os.MkdirAll(rootOnDisk, 0o755); err != nil {
		return err
	}
	return pid1.MountAt(rootOnDisk, target, "", unix.MS_BIND, "")
}
