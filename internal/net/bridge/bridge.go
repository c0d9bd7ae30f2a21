// Package bridge attaches a tap device to a bridge of the host. QEMU's bridge helper creates the device, so the
// administrator's list of allowed bridges applies, and vivarium itself needs no privilege.
package bridge

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// helperPaths are the places where distributions install QEMU's bridge helper.
var helperPaths = []string{
	"/run/wrappers/bin/qemu-bridge-helper", // NixOS
	"/usr/lib/qemu/qemu-bridge-helper",     // Debian and Arch
	"/usr/libexec/qemu-bridge-helper",      // Fedora
}

// MTU returns the MTU of the named bridge, or an error if the host has no such bridge.
func MTU(name string) (int, error) {
	link, err := netlink.LinkByName(name)
	if err != nil || link.Type() != "bridge" {
		return 0, fmt.Errorf("the host has no bridge %q", name)
	}
	return link.Attrs().MTU, nil
}

// OpenTap returns a new tap device on the named bridge. The device is removed when the file is closed.
func OpenTap(ctx context.Context, name string) (*os.File, error) {
	helper, err := findHelper()
	if err != nil {
		return nil, err
	}
	parentSocket, childSocket, err := fds.SocketPair()
	if err != nil {
		return nil, err
	}
	defer parentSocket.Close()
	defer childSocket.Close()

	var stderr termtext.Ring
	cmd := hostcmd.Command(ctx, "/", helper, "--use-vnet", "--fd=3", "--br="+name)
	cmd.Env = []string{}
	cmd.ExtraFiles = []*os.File{childSocket}
	cmd.Stderr = &stderr
	if err := cmd.Run(); err != nil {
		fix := fmt.Sprintf("as root, add the line `allow %s` to /etc/qemu/bridge.conf, and run `chmod u+s %s`", name, helper)
		return nil, hint.Wrap(fmt.Errorf("joining bridge %s: %w: %s", name, err, stderr.Tail(2)), fix)
	}

	// Close this process's copy of the helper's socket. Otherwise receiving would block forever if the helper sent
	// nothing.
	_ = childSocket.Close()
	tap, err := fds.ReceiveFile(parentSocket)
	if err != nil {
		return nil, fmt.Errorf("qemu-bridge-helper sent no device: %w", err)
	}
	return tap, nil
}

func findHelper() (string, error) {
	for _, path := range helperPaths {
		if hostcmd.IsExecutable(path) {
			return path, nil
		}
	}
	fix := hostcmd.InstallHint("qemu-system-" + hostinfo.Arch())
	return "", hint.Wrap(errors.New("qemu-bridge-helper is not installed"), fix)
}
