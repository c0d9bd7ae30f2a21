package supervisor

import (
	"encoding/binary"
	"encoding/hex"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// A tcpSocket is one line of /proc/net/tcp or /proc/net/tcp6.
type tcpSocket struct {
	local, remote netip.AddrPort
	// state is the kernel's number for the socket's state, in hexadecimal.
	state string
	inode string
}

const (
	stateEstablished = "01"
	stateListening   = "0A"
)

// listSockets reports the ports on which the guest listens, and the connections of tasks to servers that they have
// looked up by name. The guest's DNS server answers such a lookup with an address in [netrule.Aliases].
func listSockets() proto.Sockets {
	var sockets proto.Sockets
	gateway := netip.MustParseAddrPort(proto.GatewayAddress)
	// remotes maps a socket to its remote address. Each key has the form "socket:[INODE]", which is how a link in
	// /proc/PID/fd names a socket.
	remotes := map[string]netip.AddrPort{}
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		text, _ := os.ReadFile(table) // A guest with no IPv6 has only one table.
		for _, socket := range parseSocketTable(string(text)) {
			switch {
			case socket.state == stateListening && socket.local != gateway:
				sockets.Listening = append(sockets.Listening, socket.local.Port())
			case socket.state == stateEstablished && netrule.Aliases.Contains(socket.remote.Addr()):
				remotes["socket:["+socket.inode+"]"] = socket.remote
			}
		}
	}
	if len(remotes) > 0 {
		sockets.OfTasks = connectionsOfTasks(remotes)
	}
	return sockets.Truncated()
}

func parseSocketTable(text string) []tcpSocket {
	const localField, remoteField, stateField, inodeField = 1, 2, 3, 9
	var sockets []tcpSocket
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) <= inodeField {
			continue
		}
		sockets = append(sockets, tcpSocket{
			local:  parseSocketAddress(fields[localField]),
			remote: parseSocketAddress(fields[remoteField]),
			state:  fields[stateField],
			inode:  fields[inodeField],
		})
	}
	return sockets
}

// parseSocketAddress reads an address such as "0100007F:1F90". The kernel prints each four bytes of the address as one
// number in the machine's byte order. The result is the zero value if the text is not an address.
func parseSocketAddress(text string) netip.AddrPort {
	addrText, portText, _ := strings.Cut(text, ":")
	printed, addrErr := hex.DecodeString(addrText)
	port, portErr := strconv.ParseUint(portText, 16, 16)
	if addrErr != nil || portErr != nil || len(printed)%4 != 0 {
		return netip.AddrPort{}
	}
	var raw []byte
	for word := range slices.Chunk(printed, 4) {
		raw = binary.NativeEndian.AppendUint32(raw, binary.BigEndian.Uint32(word))
	}
	addr, _ := netip.AddrFromSlice(raw)
	return netip.AddrPortFrom(addr.Unmap(), uint16(port))
}

// connectionsOfTasks finds the tasks whose processes have the given sockets open.
func connectionsOfTasks(remotes map[string]netip.AddrPort) []proto.TaskConnection {
	var connections []proto.TaskConnection
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		task := taskOf(process)
		if task == "" {
			continue
		}
		descriptors, _ := filepath.Glob(process + "/fd/*")
		for _, descriptor := range descriptors {
			target, _ := os.Readlink(descriptor)
			remote, found := remotes[target]
			connection := proto.TaskConnection{Task: task, Remote: remote}
			if found && !slices.Contains(connections, connection) {
				connections = append(connections, connection)
			}
		}
	}
	return connections
}

// taskOf returns the ID of the task that a process belongs to, or "". process is the process's directory in /proc.
func taskOf(process string) string {
	environment, _ := os.ReadFile(process + "/environ") // The process may have ended.
	for entry := range strings.SplitSeq(string(environment), "\x00") {
		if task, found := strings.CutPrefix(entry, proto.TaskVariable+"="); found {
			return task
		}
	}
	return ""
}
