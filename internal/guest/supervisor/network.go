package supervisor

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/pid1"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// openLoopback brings up the loopback interface, and listens on [proto.GatewayAddress].
func (s *supervisor) openLoopback() error {
	const loopbackIndex = 1
	loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}
	if err := netlink.LinkSetUp(loopback); err != nil {
		return err
	}
	var err error
	s.gateway, err = net.Listen("tcp", proto.GatewayAddress)
	return err
}

// configureNetwork brings up the guest's network interface, unless link is nil or the interface is up already.
func (s *supervisor) configureNetwork(link *proto.Link) error {
	if link == nil || s.networkIsUp {
		return nil
	}
	allowPing()

	openInterface := findVirtioInterface
	if link.Tunnel {
		openInterface = s.createTap
	}
	iface, err := openInterface()
	if err != nil {
		return fmt.Errorf("opening the network interface: %w", err)
	}
	if err := configureInterface(iface, link); err != nil {
		return fmt.Errorf("configuring the network interface: %w", err)
	}
	s.networkIsUp = true
	return nil
}

// configureInterface brings up iface with the addresses and default routes that link specifies.
func configureInterface(iface netlink.Link, link *proto.Link) error {
	errs := []error{
		netlink.LinkSetMTU(iface, link.MTU),
		netlink.LinkSetUp(iface),
	}
	for _, prefix := range link.Addresses {
		network := &net.IPNet{
			IP:   prefix.Addr().AsSlice(),
			Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen()),
		}
		errs = append(errs, netlink.AddrAdd(iface, &netlink.Addr{IPNet: network, Flags: unix.IFA_F_NODAD}))
	}
	for _, gateway := range link.Gateways {
		errs = append(errs, netlink.RouteAdd(&netlink.Route{LinkIndex: iface.Attrs().Index, Gw: gateway.AsSlice()}))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}

	if link.DHCP {
		return startDHCP(iface)
	}
	return nil
}

// allowPing lets every user open ICMP datagram sockets. On the host, ping uses raw sockets, thanks to a file
// capability. The file server does not pass file capabilities to the guest, so there ping needs datagram sockets.
func allowPing() {
	groups := "0 2147483647" // the first and the last group ID that may ping
	if pid1.InContainer {
		groups = "0 0" // The container's user namespace has only one group.
	}
	// gVisor has no such setting, and needs none. No sandbox should fail to start because ping would not work.
	_ = os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte(groups), 0)
}

// virtioInterfaces returns the sysfs directory of each virtio network interface that has appeared so far.
func virtioInterfaces() []string {
	paths, _ := filepath.Glob("/sys/bus/virtio/devices/*/net/*") // Glob fails only for a bad pattern.
	return paths
}

// findVirtioInterface waits for the VM's virtio network interface to appear.
func findVirtioInterface() (netlink.Link, error) {
	var iface netlink.Link
	err := pid1.Await("it to appear", func() error {
		paths := virtioInterfaces()
		if len(paths) == 0 {
			return os.ErrNotExist
		}
		var err error
		iface, err = netlink.LinkByName(filepath.Base(paths[0]))
		return err
	})
	return iface, err
}
