// Package microvm is the backend that runs a guest on cloud-hypervisor or Firecracker. The hypervisor runs in a private
// working directory, which has its disks and sockets. For the nixos image, Nix supplies the hypervisor. For every
// other image, the hypervisor comes from PATH.
package microvm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/kernel"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/procgroup"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
)

// These are the names of the sockets in the working directory.
const (
	apiSocket   = "api.sock"
	vsockSocket = "notify.vsock"
	filesSocket = "files.sock"
)

// A Backend is a [backend.Backend] for [config.CloudHypervisor] or [config.Firecracker].
type Backend config.Hypervisor

// Check returns an error if the user cannot use KVM. If VIVARIUM_ACCEL is "kvm", Check succeeds regardless, and leaves
// it to the hypervisor to report any problem.
func (b Backend) Check(context.Context) error {
	err := backend.CheckKVM(backend.KVMDevice)
	if err == nil || strings.EqualFold(os.Getenv("VIVARIUM_ACCEL"), "kvm") {
		return nil
	}
	return hint.Wrap(fmt.Errorf("it needs KVM, but %w", err),
		hint.Of(err)+". Without KVM, pass --hypervisor qemu or --isolation container")
}

func (b Backend) isFirecracker() bool { return config.Hypervisor(b) == config.Firecracker }

// Find returns the path of the hypervisor on the host.
func (b Backend) Find() (string, error) {
	releases := "https://github.com/cloud-hypervisor/cloud-hypervisor/releases"
	if b.isFirecracker() {
		releases = "https://github.com/firecracker-microvm/firecracker/releases"
	}
	path, err := hostcmd.Find(string(b))
	if err != nil {
		return path, hint.Wrap(err, "put a current release from "+releases+" on PATH, or pass --hypervisor qemu")
	}
	return path, nil
}

// Complete finds the hypervisor and a kernel, unless Nix has built them.
func (b Backend) Complete(
	ctx context.Context, boot *backend.Boot, sandbox *config.Sandbox, progress func(string),
) error {
	boot.Accel = "kvm"
	var err error
	if boot.Path == "" { // Nix did not build this guest.
		boot.Hypervisor, err = b.Find()
		if err != nil {
			return err
		}
		if err := boot.UseHostKernel(ctx, sandbox, progress); err != nil {
			return err
		}
	}
	if !b.isFirecracker() {
		return nil
	}
	// Firecracker cannot start a compressed kernel.
	boot.Kernel, err = kernel.Uncompressed(ctx, boot.Kernel)
	return err
}

// A vm is a running hypervisor.
type vm struct {
	*procgroup.Member
	api api
	// scratch is the working directory.
	scratch *hostfs.Scratch
	// dir is the open working directory. The path of a Unix socket has a short limit on its length, so the sockets are
	// dialled through this descriptor's short path in /proc.
	dir *os.File
	// stopFiles ends the goroutine that waits to connect the guest to the file server. It is nil if the guest needs no
	// file server.
	stopFiles func()
	console   backend.Console
}

// Start runs the hypervisor as a member of the process group g.
func (b Backend) Start(g *procgroup.Group, spec backend.Spec) (backend.Guest, error) {
	scratch, err := hostfs.NewScratch()
	if err != nil {
		return nil, err
	}

	vm := &vm{api: apiOf(b), scratch: scratch}
	if err := vm.start(g, b, spec); err != nil {
		vm.release()
		return nil, err
	}
	return vm, nil
}

// start prepares the working directory, and starts the hypervisor. If start fails, the caller must release vm.
func (vm *vm) start(g *procgroup.Group, hypervisor Backend, spec backend.Spec) error {
	dir := vm.scratch.Dir
	var err error
	vm.dir, err = os.Open(dir)
	if err != nil {
		return err
	}

	var console *os.File
	vm.console, console, err = backend.NewConsole(spec.Console)
	if err != nil {
		return err
	}
	defer console.Close()

	var opened fds.Files
	defer opened.Close()
	command, err := hypervisor.newCommand(spec, &opened)
	if err != nil {
		return err
	}
	if err := command.linkFiles(dir); err != nil {
		return err
	}
	if err := vm.connectFiles(hypervisor, spec); err != nil {
		return err
	}

	confinement := backend.Confinement{CPUs: spec.PinCPUs, Read: []string{"/proc", "/sys"}, Write: dir}
	cmd := confinement.Command(spec.Boot.Hypervisor, command.args...)
	cmd.Dir = dir
	cmd.Env = []string{}
	cmd.Stdout = console
	cmd.ExtraFiles = command.files
	vm.Member, err = g.Start(string(hypervisor), cmd, spec.Log)
	return err
}

// connectFiles prepares the guest's connection to the file server.
func (vm *vm) connectFiles(hypervisor Backend, spec backend.Spec) error {
	switch {
	case caps.Of(string(hypervisor)).HasShares: // The hypervisor has virtiofs.
		return vm.listenForFiles(spec.Files)
	case usesHostSoftware(spec.Boot):
		return vm.relayFiles(spec.Files)
	default: // The guest has no shares, and its whole system is on a disk, so it needs no file server.
		return nil
	}
}

// usesHostSoftware reports whether a guest reads any of its system from the file server. Only the nixos image has its
// whole system on a disk.
func usesHostSoftware(boot backend.Boot) bool { return boot.StoreDisk == "" }

// socketPath returns a short path to a socket in the working directory.
func (vm *vm) socketPath(socket string) string { return fds.PathOf(vm.dir) + "/" + socket }

// dial connects to a socket in the working directory.
func (vm *vm) dial(ctx context.Context, socket string) (net.Conn, error) {
	var dialer net.Dialer
	return dialer.DialContext(ctx, "unix", vm.socketPath(socket))
}

// Control implements [backend.Guest].
func (vm *vm) Control(ctx context.Context) (io.ReadWriteCloser, error) {
	return vm.awaitPort(ctx, proto.VsockPort)
}

// awaitPort connects to a vsock port of the guest. It retries until ctx is cancelled, because the hypervisor closes
// each connection until the guest listens.
func (vm *vm) awaitPort(ctx context.Context, port int) (io.ReadWriteCloser, error) {
	for {
		conn, err := vm.connect(ctx, port)
		if err == nil {
			return conn, nil
		}

		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("%w (%w)", context.Cause(ctx), err)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// connect makes one attempt to connect to a port of the guest through the hypervisor's vsock socket.
func (vm *vm) connect(ctx context.Context, port int) (io.ReadWriteCloser, error) {
	// The handshake needs a timeout, because a request is lost if the guest has not loaded its vsock driver yet.
	const handshakeTimeout = 5 * time.Second

	conn, err := vm.dial(ctx, vsockSocket)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()

	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout))
	if err := vsockHandshake(conn, port); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	_ = conn.SetDeadline(time.Time{})

	// The guest's kernel may complete a connection that the supervisor never accepts. Only the first byte of the
	// supervisor's greeting proves that the connection was accepted.
	greeted, err := proto.AwaitData(conn)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return greeted, nil
}

// vsockHandshake asks the hypervisor to connect conn to a port of the guest. The protocol is described in
// Firecracker's docs/vsock.md, and cloud-hypervisor uses it too.
func vsockHandshake(conn io.ReadWriter, port int) error {
	const maxAnswerLength = len("OK 4294967295\n")

	if _, err := fmt.Fprintf(conn, "CONNECT %d\n", port); err != nil {
		return err
	}

	// The guest's first bytes directly follow the answer, so the answer is read one byte at a time. A larger read could
	// swallow the guest's bytes.
	var answer string
	next := make([]byte, 1)
	for !strings.HasSuffix(answer, "\n") && len(answer) < maxAnswerLength {
		if _, err := io.ReadFull(conn, next); err != nil {
			return err
		}
		answer += string(next)
	}
	if !strings.HasPrefix(answer, "OK ") {
		return fmt.Errorf("its vsock answered %q", answer)
	}
	return nil
}

// Close implements [backend.Guest].
func (vm *vm) Close() {
	vm.release()
	vm.console.Drain()
}

// release stops waiting for the guest, and removes the working directory.
func (vm *vm) release() {
	if vm.stopFiles != nil {
		vm.stopFiles()
	}
	_ = vm.dir.Close()
	_ = vm.scratch.Close() // If this fails, the next sweep of scratch directories removes what is left.
}
