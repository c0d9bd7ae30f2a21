package supervisor

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/nclient4"
	"github.com/vishvananda/netlink"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// defaultLeaseTime applies if the server does not say how long a lease lasts.
const defaultLeaseTime = time.Hour

// startDHCP returns once iface has an address from DHCP, and renews the lease for as long as the guest runs.
func startDHCP(iface netlink.Link) error {
	lease, err := acquireLease(iface)
	if err != nil {
		return err
	}
	go renewLease(iface, lease)
	return nil
}

// renewLease asks for the leased address again after each third of the lease's time. It never returns.
func renewLease(iface netlink.Link, lease *dhcpv4.DHCPv4) {
	for {
		time.Sleep(max(time.Minute, lease.IPAddressLeaseTime(defaultLeaseTime)/3))
		renewed, err := acquireLease(iface, dhcpv4.WithOption(dhcpv4.OptRequestedIPAddress(lease.YourIPAddr)))
		if err != nil {
			log.Print(err)
			continue
		}
		lease = renewed
	}
}

// acquireLease requests a lease, and applies it to iface.
func acquireLease(iface netlink.Link, modifiers ...dhcpv4.Modifier) (*dhcpv4.DHCPv4, error) {
	const (
		firstTimeout = time.Second // Each later attempt waits twice as long as the previous attempt.
		attempts     = 5
	)
	// The client is not kept between requests, because it reads every packet for as long as it is open.
	client, err := nclient4.New(iface.Attrs().Name, nclient4.WithTimeout(firstTimeout), nclient4.WithRetry(attempts))
	if err != nil {
		return nil, err
	}
	defer client.Close()

	hostname, _ := os.Hostname()
	modifiers = append(modifiers, dhcpv4.WithOption(dhcpv4.OptHostName(hostname)))
	lease, err := client.Request(context.Background(), modifiers...)
	if err != nil {
		return nil, fmt.Errorf("no DHCP server on the bridge gave an address: %w", err)
	}
	return lease.ACK, applyLease(iface, lease.ACK)
}

// applyLease sets the address, the default route and the name servers that a lease gives.
func applyLease(iface netlink.Link, lease *dhcpv4.DHCPv4) error {
	// The address gets the lease's time as its lifetime, so that the kernel drops the address if the lease is not renewed.
	const maxLifetime = 365 * 24 * time.Hour
	lifetime := int(min(lease.IPAddressLeaseTime(defaultLeaseTime), maxLifetime).Seconds())
	addrErr := netlink.AddrReplace(iface, &netlink.Addr{
		IPNet:       &net.IPNet{IP: lease.YourIPAddr, Mask: lease.SubnetMask()},
		ValidLft:    lifetime,
		PreferedLft: lifetime,
	})

	var routeErr error
	routers := lease.Router()
	if len(routers) > 0 {
		routeErr = netlink.RouteReplace(&netlink.Route{LinkIndex: iface.Attrs().Index, Gw: routers[0]})
	}

	resolverErr := writeFile(proto.File{Path: "/etc/resolv.conf", Content: []byte(resolvConf(lease))})
	return errors.Join(addrErr, routeErr, resolverErr)
}

// resolvConf returns the content of /etc/resolv.conf for a lease.
func resolvConf(lease *dhcpv4.DHCPv4) string {
	var content string
	for _, server := range lease.DNS() {
		content += "nameserver " + server.String() + "\n"
	}
	if lease.DomainName() != "" {
		content += "search " + lease.DomainName() + "\n"
	}
	return content
}
