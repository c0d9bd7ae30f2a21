package pid1

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// chooseUser sets sys so that a command runs as the user that its request asks for. It returns that user's name and
// home directory.
func (l *Launcher) chooseUser(request *proto.Exec, sys *syscall.SysProcAttr) (name, home string, err error) {
	if l.InJail { // A jail has one user, which the command inherits from this process.
		return proto.User, getenv(l.Env, "HOME"), nil
	}
	// Mount the ordinary user's home at request.HomeAlias even if the command runs as another user, such as root.
	// Otherwise root could write files at that path, and a later mount would cover them.
	ordinaryHome, err := aliasHome(l.Account.Home, request.HomeAlias)
	if err != nil {
		return "", "", err
	}

	// The ordinary user can be named in two ways, because a container image may give it a name other than proto.User.
	wantsOrdinaryUser := request.User == "" || request.User == proto.User || request.User == l.Account.Name
	switch {
	case request.Root:
		RunAs(sys, 0, nil)
		return "root", "/root", nil
	case !wantsOrdinaryUser:
		home, err := runAsAccount(sys, request.User)
		return request.User, home, err
	}

	RunAs(sys, proto.UserID, GroupsOf(l.Account.Name))
	return l.Account.Name, ordinaryHome, nil
}

// runAsAccount sets sys so that a command runs as an account of /etc/passwd. It returns the account's home directory,
// or "/" if that directory does not exist.
func runAsAccount(sys *syscall.SysProcAttr, name string) (home string, err error) {
	if InContainer {
		return "", fmt.Errorf("a container has only one user, and cannot run a command as %q", name)
	}
	table, _ := os.ReadFile("/etc/passwd")
	for line := range strings.Lines(string(table)) {
		fields := strings.Split(line, ":") // name:password:user ID:group ID:comment:home:shell
		if len(fields) != 7 || fields[0] != name {
			continue
		}
		userID, userErr := strconv.ParseUint(fields[2], 10, 32)
		groupID, groupErr := strconv.ParseUint(fields[3], 10, 32)
		if userErr == nil && groupErr == nil {
			sys.Credential = &syscall.Credential{Uid: uint32(userID), Gid: uint32(groupID), Groups: GroupsOf(name)}
			if isDirectory(fields[5]) {
				return fields[5], nil
			}
			return "/", nil
		}
	}
	return "", fmt.Errorf("the guest has no user %q", name)
}

// aliasing keeps two commands from both mounting the same alias.
var aliasing sync.Mutex

// aliasHome mounts a home directory at a second path, and returns that path. It returns home instead if alias is "", or
// if the image has files of its own at alias.
func aliasHome(home, alias string) (string, error) {
	if alias == "" {
		return home, nil
	}
	aliasing.Lock()
	defer aliasing.Unlock()
	homeInfo, _ := os.Stat(home)
	aliasInfo, _ := os.Stat(alias)
	if isMounted := os.SameFile(homeInfo, aliasInfo); isMounted { // SameFile is false if either Stat has failed.
		return alias, nil
	}
	if entries, _ := os.ReadDir(alias); len(entries) > 0 {
		return home, nil
	}
	if err := os.MkdirAll(alias, 0o755); err != nil {
		return "", err
	}
	if err := unix.Mount(home, alias, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return "", fmt.Errorf("mounting the home directory at %s: %w", alias, err)
	}
	return alias, nil
}
