package pid1

import (
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// A container has only one user, which the supervisor sees as root. To keep a child process from having root's
// capabilities, the child gets a user namespace in which that same user has an ordinary user ID.

// Chown gives a file to the guest's user and group with the given ID. In a container, it gives the file to the
// container's only user.
func Chown(path string, id int) error {
	if InContainer {
		id = 0
	}
	return os.Chown(path, id, id)
}

// RunAs sets attr so that a process starts with the given user and group ID. In a container, a process that asks for
// root runs as [proto.UserID] instead.
func RunAs(attr *syscall.SysProcAttr, id int, groups []uint32) {
	if !InContainer {
		attr.Credential = &syscall.Credential{Uid: uint32(id), Gid: uint32(id), Groups: groups}
		return
	}
	nonRootID := max(id, proto.UserID) // Callers ask for 0, for proto.UserID, or for a jail's higher user ID.
	mapping := []syscall.SysProcIDMap{{ContainerID: nonRootID, HostID: 0, Size: 1}}
	attr.Cloneflags = unix.CLONE_NEWUSER
	attr.UidMappings = mapping
	attr.GidMappings = mapping
}

// GroupsOf returns the IDs of the groups that list user as a member in /etc/group.
func GroupsOf(user string) []uint32 {
	table, _ := os.ReadFile("/etc/group")
	return parseGroups(string(table), user)
}

func parseGroups(table, user string) []uint32 {
	var groups []uint32
	for line := range strings.Lines(table) {
		fields := strings.Split(strings.TrimSpace(line), ":") // name:password:id:members
		if len(fields) != 4 || !slices.Contains(strings.Split(fields[3], ","), user) {
			continue
		}
		id, err := strconv.ParseUint(fields[2], 10, 32)
		if err != nil {
			continue
		}
		groups = append(groups, uint32(id))
	}
	return groups
}
