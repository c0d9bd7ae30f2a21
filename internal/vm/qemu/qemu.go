// Package qemu is the backend that runs a guest in a confined QEMU process, and connects to the guest's supervisor. It
// can boot every kind of image.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/image/initramfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// Find returns the path of the QEMU binary that VIVARIUM_QEMU names, or else of the QEMU on PATH.
func Find() (string, error) {
	named := os.Getenv("VIVARIUM_QEMU")
	if named == "" {
		return hostcmd.Find("qemu-system-" + hostinfo.Arch())
	}
	if !hostcmd.IsExecutable(named) {
		return "", hint.Wrap(fmt.Errorf("VIVARIUM_QEMU: %s is not a program", named),
			"unset it, or name qemu-system-"+hostinfo.Arch())
	}
	return filepath.Abs(named)
}

// Backend is a [backend.Backend], a [backend.Snapshotter] and a [backend.Overlayer].
type Backend struct{}

// Check always succeeds. The host need not have QEMU installed, because the NixOS image brings its own.
func (Backend) Check(context.Context) error { return nil }

// A vm is a running QEMU.
type vm struct {
	*procgroup.Member
	// serial is the host's end of the control channel. It is nil if the guest uses vsock; contextID is then the guest's
	// vsock address.
	serial    *os.File
	contextID uint32
	console   backend.Console
	monitor   monitor
}

// Start runs QEMU as a member of the process group g.
func (Backend) Start(g *procgroup.Group, spec backend.Spec) (backend.Guest, error) {
	vm := &vm{}
	var child childFiles
	defer child.close()

	err := errors.Join(child.openBootFiles(spec), child.connectFileServer(spec.Files), vm.openChannels(spec, &child))
	if err != nil {
		vm.closeSockets()
		return nil, err
	}

	line := newCommandLine(spec, child)
	confinement := backend.Confinement{CPUs: spec.PinCPUs, Profile: "vivarium-qemu"}
	cmd := confinement.Command(spec.Boot.QEMU, line.args...)
	cmd.ExtraFiles = line.files
	vm.Member, err = g.Start("QEMU", cmd, spec.Log)
	if err != nil {
		vm.closeSockets()
		return nil, err
	}

	onDiskFull := func() {
		spec.Fail(hint.Wrap(errors.New("the host's disk is full, so the guest's cannot grow"),
			"free some space, and start the sandbox again"))
	}
	vm.monitor.start(onDiskFull)
	return vm, nil
}

// openChannels creates the console, the monitor socket and the control channel. It stores the host's ends in vm, and
// QEMU's ends in child.
func (vm *vm) openChannels(spec backend.Spec, child *childFiles) error {
	var consoleErr, monitorErr, controlErr error
	vm.console, child.console, consoleErr = backend.NewConsole(spec.Console)
	vm.monitor.socket, child.monitor, monitorErr = fds.SocketPair()
	if spec.Vsock {
		child.vsock, child.contextID, controlErr = claimContextID()
		vm.contextID = child.contextID
	} else {
		vm.serial, child.serial, controlErr = fds.SocketPair()
	}
	return errors.Join(consoleErr, monitorErr, controlErr)
}

// openBootFiles opens or builds the kernel, the initrd and the read-only disks.
func (c *childFiles) openBootFiles(spec backend.Spec) error {
	boot := spec.Boot
	var kernelErr, initrdErr, storeErr, supervisorErr, imageErr error

	c.kernel, kernelErr = os.Open(boot.Kernel)
	hasInitrd := boot.HostKernel != nil || boot.Initrd != "" // Only the trial boot that checks KVM has none.
	// A guest that is restored from a snapshot has already booted, so it does not need its initrd.
	if hasInitrd && !spec.Incoming {
		c.initrd, initrdErr = boot.OpenInitrd()
	}
	if boot.StoreDisk != "" {
		c.store, storeErr = os.Open(boot.StoreDisk)
		c.supervisor, supervisorErr = initramfs.Disk(boot.Supervisor)
	}
	if boot.ImageDisk != "" {
		c.image, imageErr = os.Open(boot.ImageDisk)
	}
	return errors.Join(kernelErr, initrdErr, storeErr, supervisorErr, imageErr)
}

// connectFileServer creates the vhost-user socket between QEMU and the file server, if there is a file server.
func (c *childFiles) connectFileServer(server *os.File) error {
	if server == nil {
		return nil
	}

	serverEnd, qemuEnd, err := fds.SocketPair()
	if err != nil {
		return err
	}
	defer serverEnd.Close()
	c.virtiofs = qemuEnd
	return fds.SendFile(server, serverEnd)
}

// close closes this process's copies of the files.
func (c *childFiles) close() {
	files := fds.Files{
		c.kernel, c.initrd, c.store, c.supervisor, c.image,
		c.virtiofs, c.console, c.monitor, c.serial, c.vsock,
	}
	files.Close()
}

// Control implements [backend.Guest].
func (vm *vm) Control(ctx context.Context) (io.ReadWriteCloser, error) {
	if vm.serial != nil {
		return vm.serial, nil
	}
	return DialVsock(ctx, vm.contextID)
}

// PowerOff implements [backend.Guest].
func (vm *vm) PowerOff(context.Context) error {
	err := vm.monitor.execute("quit", "{}")
	if errors.Is(err, io.EOF) { // QEMU may exit before it answers.
		return nil
	}
	return err
}

// Close implements [backend.Guest].
func (vm *vm) Close() {
	vm.closeSockets()
	vm.console.Drain()
}

func (vm *vm) closeSockets() {
	sockets := fds.Files{vm.monitor.socket, vm.serial}
	sockets.Close()
}
