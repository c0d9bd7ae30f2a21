// Package qemu starts a guest on QEMU, confined, and connects to its supervisor.
// It boots both images.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/group"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

// Find returns the QEMU that VIVARIUM_QEMU names, or else the host's.
func Find() (string, error) {
	named := os.Getenv("VIVARIUM_QEMU")
	if named == "" {
		return host.Find("qemu-system-" + host.Arch())
	}
	if !host.IsExecutable(named) {
		return "", text.Hint(fmt.Errorf("VIVARIUM_QEMU: %s is not a program", named), "unset it, or name qemu-system-"+host.Arch())
	}
	return filepath.Abs(named)
}

// A Spec describes a machine. Its files stay the caller's to close.
type Spec struct {
	Program   string
	Accel     Accel
	CPUs      int
	MemoryMiB int64
	// Memory, if it is not nil, is a [host.GuestMemory] of that size.
	Memory *os.File
	// Portable makes it one that can be saved, and that has no files until it is restored.
	// Incoming has it wait for that.
	Portable, Incoming bool
	// PinCPUs, if there are any, are the only CPUs of the host that it runs on.
	PinCPUs []int
	// Balloon lets the guest give its free memory back.
	Balloon bool
	Kernel  string
	Initrd  *os.File
	Cmdline string
	Disks   []Disk
	// Files is a vhost-user socket and Network a stream of frames. Either may be nil.
	Files, Network *os.File
	// Tap, in place of Network, is a device of the host. The guest's card then has the address MAC.
	Tap *os.File
	MAC net.HardwareAddr
	// Vsock selects vsock as the control channel, in place of a serial port.
	Vsock bool
	// Console gets the guest's console, and Log what QEMU itself prints.
	Console, Log io.Writer
	// DiskFull, if not nil, is called when the host has no room for a guest's write.
	// QEMU has paused the guest by then.
	DiskFull func()
}

// A Disk is a raw image.
type Disk struct {
	File     *os.File
	Serial   string
	ReadOnly bool
	// Scratch is for a disk that will not outlive the guest, and needs no syncing.
	Scratch bool
}

// A VM is a running QEMU. Its group ends it.
type VM struct {
	*group.Member
	serial    *os.File
	contextID uint32
	consoled  chan struct{}
	monitor   monitor
}

// Start runs QEMU in a group.
func Start(g *group.Group, spec Spec) (_ *VM, err error) {
	vm := &VM{consoled: make(chan struct{})}
	var e ends
	var console *os.File
	defer func() {
		closeFiles(e.kernel, e.console, e.monitor, e.serial, e.vsock)
		if err != nil {
			closeFiles(console, vm.monitor.socket, vm.serial)
		}
	}()
	var failures [4]error
	e.kernel, failures[0] = os.Open(spec.Kernel)
	console, e.console, failures[1] = host.SocketPair()
	vm.monitor.socket, e.monitor, failures[2] = host.SocketPair()
	if spec.Vsock {
		e.vsock, e.contextID, failures[3] = claimContextID()
		vm.contextID = e.contextID
	} else {
		vm.serial, e.serial, failures[3] = host.SocketPair()
	}
	if err := errors.Join(failures[:]...); err != nil {
		return nil, err
	}

	line := newCommandLine(spec, e)
	cmd := confinedHelper.Command(append([]string{spec.Program, strings.Trim(fmt.Sprint(spec.PinCPUs), "[]")}, line.args...)...)
	cmd.ExtraFiles = line.files
	if vm.Member, err = g.Start("QEMU", cmd, spec.Log); err != nil {
		return nil, err
	}
	vm.monitor.start(spec.DiskFull)
	go func() {
		defer close(vm.consoled)
		defer console.Close()
		_, _ = io.Copy(spec.Console, console)
	}()
	return vm, nil
}

func closeFiles(files ...*os.File) {
	for _, file := range files {
		_ = file.Close() // a nil file is harmless
	}
}

// Control returns the channel to the supervisor, which may not be listening yet.
func (vm *VM) Control(ctx context.Context) (io.ReadWriteCloser, error) {
	if vm.serial != nil {
		return vm.serial, nil
	}
	return DialVsock(ctx, vm.contextID)
}

// Close releases what is left once QEMU has ended. The console is complete then.
func (vm *VM) Close() {
	closeFiles(vm.monitor.socket, vm.serial)
	select {
	case <-vm.consoled:
	case <-time.After(time.Second): // QEMU could not be ended
	}
}
