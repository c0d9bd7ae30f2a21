// Package backend defines the interface between the runner and the hypervisor or container engine that runs a guest,
// and holds the helpers that the implementations share. Package caps lists what each backend can do.
package backend

import (
	"context"
	"io"
	"net"
	"os"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
)

// FailedBootHint is the hint for the error of a guest that was started but did not become ready.
const FailedBootHint = "`vivarium doctor --boot` checks whether this host can run a guest, " +
	"and `vivarium doctor --report` prints what a bug report needs"

// A Backend starts guests. Each guest runs the supervisor, vivarium-guest, which carries out the host's requests.
type Backend interface {
	// Check returns every reason why this host cannot run the backend, joined into one error.
	// It is quick, and changes nothing.
	Check(context.Context) error
	// Complete finds or builds the parts of the [Boot] that are still missing, such as the kernel.
	Complete(ctx context.Context, boot *Boot, sandbox *config.Sandbox, progress func(string)) error
	// Start starts a guest, and returns once the guest's processes have joined the given process group. Killing that group
	// ends the guest.
	Start(*procgroup.Group, Spec) (Guest, error)
}

// A Guest is a virtual machine or a container that a [Backend] has started.
type Guest interface {
	// Control returns the control channel to the supervisor, which may not have sent its greeting yet.
	Control(context.Context) (io.ReadWriteCloser, error)
	// PowerOff asks the guest to end cleanly. Call it only after the supervisor has flushed everything to disk.
	PowerOff(context.Context) error
	// Done returns a channel that is closed when the guest has ended.
	Done() <-chan struct{}
	// Close releases the resources of a guest that has ended. When it returns, all console output has been delivered.
	Close()
}

// A Pauser is a [Guest] that can be frozen, and then uses no CPU.
type Pauser interface {
	Pause() error
	Resume() error
}

// A Meter is a [Guest] whose use of memory and disk, in bytes, can be measured only by the host.
type Meter interface {
	Usage() (memory, disk uint64)
}

// A Snapshotter is a [Backend] whose guests all implement [Saver].
type Snapshotter interface {
	// Key returns a cache key that covers everything that a guest's saved state depends on, except for the content of the
	// guest's files.
	Key(Spec) (string, error)
}

// A Saver is a [Guest] whose device state can be saved and restored. The state does not include the guest's memory,
// because the caller already has the memory in the file [Spec.RAM].
type Saver interface {
	// Save permanently stops a guest that was started with [Spec.Portable], and returns its device state.
	Save() ([]byte, error)
	// Restore loads saved device state into a guest that was started with [Spec.Incoming], and resumes the guest.
	Restore(state []byte) error
}

// A Boot holds the paths of the files that a guest starts from. Despite its name, the embedded [nix.Boot] is used for
// every guest. Its field Path is set only if Nix built the guest.
type Boot struct {
	nix.Boot
	// Supervisor is the path of the vivarium-guest binary on the host.
	Supervisor string
	// Accel is "kvm" or "tcg", and empty for a container.
	Accel string
	// ImageDisk is the path of the read-only disk of a container image, or "" for any other kind of image.
	ImageDisk string
	// HostKernel is the distribution's kernel that a VM boots. It is nil if Nix has built the guest.
	HostKernel *kernel.Kernel
	// Modules holds the kernel modules that go into the initramfs if HostKernel is set. They are divided into lists that
	// the guest loads concurrently.
	Modules [][]string
}

// A Spec describes a guest to start. The caller remains responsible for closing the files in it.
type Spec struct {
	Boot    Boot
	CPUs    int
	Memory  config.Size
	PinCPUs []int
	// Vsock selects vsock as the control channel, on a backend that has a choice of channels.
	Vsock bool
	// Balloon lets the guest return its free memory to the host.
	Balloon bool

	// Disk is a raw disk image. For a container, Disk is instead a directory that may grow to DiskSize.
	Disk     *os.File
	DiskSize config.Size
	// BaseDisk, if it is not nil, is a raw image that the guest must not change. Disk is then an overlay, which stores the
	// guest's writes. Only a backend that is an [Overlayer] supports BaseDisk.
	BaseDisk *os.File
	// Scratch says that the disk will not outlive the guest, and needs no syncing.
	Scratch bool
	// Files is a socket to the file server, or nil. The backend must send one descriptor over this socket: a vhost-user
	// socket or a mounted /dev/fuse. The server reads the guest's file requests from that descriptor. Files stays open
	// while the guest runs.
	Files *os.File

	// Network carries the Ethernet frames of the guest's network interface. It may be nil.
	Network *os.File
	// Tap is a tap device of the host, which is used in place of Network. It may be nil.
	Tap *os.File
	// MAC is the address of the guest's network interface if Tap is used.
	MAC net.HardwareAddr
	// Tunnel says that the guest will send its Ethernet frames over the control channel.
	Tunnel bool

	// RAM, if it is not nil, is the file that holds the guest's memory.
	RAM *os.File
	// Portable starts a guest that can be saved as a snapshot, or restored from one. Such a guest is connected to the file
	// server only by [Saver.Restore].
	Portable bool
	// Incoming starts a guest that waits for [Saver.Restore] instead of booting.
	Incoming bool

	// Console receives the guest's console output, and Log receives what the backend itself prints.
	Console, Log io.Writer
	// Fail is called, with the reason, if the guest is still running but cannot continue.
	Fail func(error)
}

// An Overlayer is a [Backend] that can run a guest on a read-only disk image, and keep the guest's writes in a second
// file. See [Spec.BaseDisk].
type Overlayer interface {
	// FormatOverlay turns an empty file into an empty overlay for a disk of the given size.
	FormatOverlay(file *os.File, size config.Size) error
}
