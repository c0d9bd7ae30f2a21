package testenv

import (
	"fmt"
	"net"
	"os/exec"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// This file builds the "world": a second network namespace that stands in for the LAN and the internet.

// The addresses of the world's servers. They serve HTTP on port 80, where /?zeros=N downloads N bytes, and echo on TCP
// and UDP port 7. The internet addresses are reached through a route, and are not on the host's link.
const (
	Internet4 = "198.51.100.10"
	Internet6 = "2001:db8:2::10"
	Private4  = "10.9.9.9"
	Private6  = "fd00:9::9"
	// Router is on the LAN, and is the host's DNS resolver.
	Router = "192.168.77.2"
	// Neighbour4 and Neighbour6 are public addresses on the host's own link.
	Neighbour4 = "203.0.113.2"
	Neighbour6 = "2001:db8:1::2"
)

// worldCalls carries functions to the thread that is in the world's namespace.
var worldCalls = make(chan func())

// InWorld runs f in the network namespace that [StartWorld] created, so that f can start more servers there.
func InWorld(f func()) {
	done := make(chan struct{})
	worldCalls <- func() {
		defer close(done)
		f()
	}
	<-done
}

// InNamespace runs f on a thread that has a new network namespace. The sockets that f opens and the processes that f
// starts stay in that namespace.
func InNamespace(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // The thread is never unlocked, so it exits with the goroutine.
		ExitOnError(unix.Unshare(unix.CLONE_NEWNET))
		IP("link set lo up")
		f()
	}()
	<-done
}

// IP runs ip(8) commands in the calling thread's network namespace.
func IP(commands ...string) {
	cmd := exec.Command(Binary("ip"), "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		ExitOnError(fmt.Errorf("ip: %w: %s", err, out))
	}
}

// StartWorld connects the network namespace that [Seal] created to a second namespace, the world, and starts the fake
// servers there. The world has no route out either.
func StartWorld() {
	requireSealed()
	if _, err := net.InterfaceByName("uplink"); err == nil {
		return // This process is a fuzzing worker, and its parent has already started the world.
	}

	// The "link add" command below names the tests' own namespace by this thread's ID. Lock the thread, so that
	// InNamespace cannot pick the same thread and move it to another namespace.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	hostThread := strconv.Itoa(unix.Gettid())

	go InNamespace(func() {
		for f := range worldCalls {
			f()
		}
	})
	InWorld(func() {
		IP(
			"link add world type veth peer name uplink netns "+hostThread,
			"link set world up",
			"address add "+Router+"/24 dev world",
			"address add "+Neighbour4+"/24 dev world",
			"address add "+Neighbour6+"/64 dev world nodad",
			"address add "+Internet4+" dev lo",
			"address add "+Internet6+" dev lo nodad",
			"address add "+Private4+" dev lo",
			"address add "+Private6+" dev lo nodad",
			"route add default via 192.168.77.1",
		)
		startServers()
	})
	IP(
		"link set uplink up",
		"address add 192.168.77.1/24 dev uplink",
		"address add 203.0.113.1/24 dev uplink",
		"address add 2001:db8:1::1/64 dev uplink nodad",
		"route add default via "+Router,
		"route add default via "+Neighbour6,
	)

	BindOverFile("/etc/resolv.conf", "nameserver "+Router+"\n")
	BindOverFile("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n"+Internet4+" hosts-file.test\n")
}
