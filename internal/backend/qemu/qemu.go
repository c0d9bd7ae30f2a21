// Package qemu starts a guest on QEMU, confined, and connects to its supervisor.
// It boots both images.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/backend"
	"github.com/vivarium-sandbox/vivarium/internal/bundle"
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

// Backend is a [backend.Backend] and a [backend.Snapshotter].
type Backend struct{}

// Check has nothing to ask of a host: the nixos image brings its own QEMU.
func (Backend) Check(context.Context) error { return nil }

// A vm is a running QEMU.
type vm struct {
	*group.Member
	serial    *os.File
	contextID uint32
	console   backend.Console
	monitor   monitor
}

// Start runs QEMU in a group.
func (Backend) Start(g *group.Group, spec backend.Spec) (_ backend.Guest, err error) {
	vm := &vm{}
	var e ends
	defer func() {
		(&host.Files{e.kernel, e.initrd, e.store, e.supervisor, e.files, e.console, e.monitor, e.serial, e.vsock}).Close()
		if err != nil {
			(&host.Files{vm.monitor.socket, vm.serial}).Close()
		}
	}()
	failures := [...]error{e.openSystem(spec), e.connectFiles(spec.Files), nil, nil, nil}
	vm.console, e.console, failures[2] = backend.NewConsole(spec.Console)
	vm.monitor.socket, e.monitor, failures[3] = host.SocketPair()
	if spec.Vsock {
		e.vsock, e.contextID, failures[4] = claimContextID()
		vm.contextID = e.contextID
	} else {
		vm.serial, e.serial, failures[4] = host.SocketPair()
	}
	if err := errors.Join(failures[:]...); err != nil {
		return nil, err
	}

	line := newCommandLine(spec, e)
	cmd := backend.Confinement{CPUs: spec.PinCPUs, Profile: "vivarium-qemu"}.Command(spec.Boot.QEMU, line.args...)
	cmd.ExtraFiles = line.files
	if vm.Member, err = g.Start("QEMU", cmd, spec.Log); err != nil {
		return nil, err
	}
	vm.monitor.start(func() {
		spec.Fail(text.Hint(errors.New("the host's disk is full, so the guest's cannot grow"), "free some space, and start the sandbox again"))
	})
	return vm, nil
}

func (e *ends) openSystem(spec backend.Spec) error {
	b := spec.Boot
	var failures [4]error
	e.kernel, failures[0] = os.Open(b.Kernel)
	switch {
	case spec.Incoming:
	case b.Own != nil:
		e.initrd, failures[1] = bundle.Initramfs(b.Supervisor, b.Modules)
	case b.Initrd != "":
		e.initrd, failures[1] = os.Open(b.Initrd)
	}
	if b.StoreDisk != "" {
		e.store, failures[2] = os.Open(b.StoreDisk)
		e.supervisor, failures[3] = bundle.Disk(b.Supervisor)
	}
	return errors.Join(failures[:]...)
}

func (e *ends) connectFiles(server *os.File) error {
	if server == nil {
		return nil
	}
	theirs, ours, err := host.SocketPair()
	if e.files = ours; err != nil {
		return err
	}
	defer theirs.Close()
	return host.SendFile(server, theirs)
}

func (vm *vm) Control(ctx context.Context) (io.ReadWriteCloser, error) {
	if vm.serial != nil {
		return vm.serial, nil
	}
	return DialVsock(ctx, vm.contextID)
}

func (vm *vm) PowerOff(context.Context) error {
	if err := vm.monitor.execute("quit", "{}"); !errors.Is(err, io.EOF) { // it may end before it answers
		return err
	}
	return nil
}

func (vm *vm) Close() {
	(&host.Files{vm.monitor.socket, vm.serial}).Close()
	vm.console.Drain()
}
