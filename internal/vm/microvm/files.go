package microvm

import (
	"context"
	"io"
	"net"
	"os"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
)

// This file connects a guest to the file server. In each function, server is a socket to that process, over which it is
// sent the descriptor to serve; see [backend.Spec.Files].
//
// The goroutines report no error, because after a failure the guest cannot mount its files, and the boot then fails.

// listenForFiles creates the hypervisor's vhost-user socket. In the background, it hands the hypervisor's connection
// to the file server.
func (vm *vm) listenForFiles(server *os.File) error {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: vm.socketPath(filesSocket)})
	if err != nil {
		return err
	}
	vm.stopFiles = func() { _ = listener.Close() }
	go handOverConnection(listener, server)
	return nil
}

// handOverConnection accepts one connection, sends it to the file server, and closes the listener.
func handOverConnection(listener *net.UnixListener, server *os.File) {
	defer listener.Close()

	conn, err := listener.AcceptUnix()
	if err != nil {
		return
	}
	defer conn.Close()

	file, err := conn.File()
	if err != nil {
		return
	}
	defer file.Close()
	_ = fds.SendFile(server, file)
}

// relayFiles serves the system's directories to a guest that has no virtiofs. In the background, it connects to the
// guest over vsock, and passes FUSE messages between that connection and the file server.
func (vm *vm) relayFiles(server *os.File) error {
	ourEnd, serverEnd, err := fds.PacketPair()
	if err != nil {
		return err
	}
	defer serverEnd.Close()
	if err := fds.SendFile(server, serverEnd); err != nil {
		_ = ourEnd.Close()
		return err
	}

	ctx, cancel := context.WithCancel(context.Background())
	vm.stopFiles = cancel
	go func() {
		defer ourEnd.Close()
		guest, err := vm.awaitPort(ctx, proto.FilesPort)
		if err != nil {
			return
		}
		defer guest.Close()
		// The two sides exchange greetings first. The errors are ignored, because a broken connection makes the relay fail
		// too.
		_, _ = io.WriteString(guest, proto.Greeting)
		_, _ = io.CopyN(io.Discard, guest, int64(len(proto.Greeting)))
		_ = proto.RelayFUSE(ourEnd, guest)
	}()
	return nil
}
