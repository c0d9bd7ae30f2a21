package proto

import (
	"golang.org/x/net/bpf"
)

// These are the addresses, variables and paths of a guest that has agents.
const (
	// GatewayAddress is where the guest's processes reach the host over the control channel. The port is privileged,
	// so only root could take it over.
	GatewayAddress = "127.0.0.1:986"
	// AskVariable is the environment variable that holds the token with which a task asks questions. Its name avoids the
	// word "token", because agents hide variables with such names from the commands that they run.
	AskVariable = "VIVARIUM_ASK"
	// InheritedDir holds the files that the sandbox's setup command added to the workspace, such as installed
	// dependencies. A jail can start with these files; see [Jail.Inherits].
	InheritedDir = DiskDir + "/inherited"

	jailsDir = "/run/vivarium/jails/"
)

// A Jail describes the environment in which one task runs. The jail's home and workspace are overlays, whose changes
// are kept on the guest's disk under the jail's ID.
type Jail struct {
	ID string `json:"id"`
	// Fresh deletes the files that an earlier jail with the same ID left.
	Fresh bool `json:"fresh,omitempty"`
	// Inherits makes [InheritedDir] the lower layer of the workspace.
	Inherits bool `json:"inherits,omitempty"`
	// Hide lists the paths below the user's home that the jail does not see.
	Hide []string `json:"hide,omitempty"`
	// Memory is the jail's memory limit, in bytes.
	Memory int64 `json:"memory"`
	// Isolation is nil for a jail that runs as the guest's user and sees the guest as it is.
	Isolation *Isolation `json:"isolation,omitempty"`
}

// Isolation describes how a jail is shut off from the rest of the guest.
type Isolation struct {
	UserID   int    `json:"user_id"`
	Hostname string `json:"hostname"`
	// Workspace is the path at which the jail sees its own workspace.
	Workspace string `json:"workspace"`
	// ReadOnlyPaths lists what the jail can read besides the system's directories. A missing path is skipped.
	ReadOnlyPaths []string `json:"show,omitempty"`
	// Files replace the guest's files at the same paths. Only their Path and Content are used.
	Files []File `json:"files,omitempty"`
	// Filter is the seccomp filter of the jail's commands.
	Filter []bpf.RawInstruction `json:"filter,omitempty"`
}

// JailDir returns the directory in which the parts of a jail are mounted.
func JailDir(id string) string { return jailsDir + id }

// Work returns the path at which the jail's own workspace is mounted. A jail with an [Isolation] sees the same files at
// [Isolation.Workspace] too. Shares that lie inside the workspace appear only there, and not below Work.
func (j *Jail) Work() string { return JailDir(j.ID) + "/work" }

// Home returns the home directory of the jail's commands.
func (j *Jail) Home() string {
	if j.Isolation != nil {
		return HomeDir
	}
	return JailDir(j.ID) + "/home"
}

// A StopJail asks the supervisor to kill the commands in an open jail. The reply carries a [LimitReport].
type StopJail struct {
	ID string `json:"id"`
	// Close also closes the jail.
	Close bool `json:"close,omitempty"`
	// Discard, together with Close, also deletes the jail's files.
	Discard bool `json:"discard,omitempty"`
}

// A LimitReport says which limits a jail's processes have hit.
type LimitReport struct {
	OutOfMemory    bool `json:"out_of_memory,omitempty"`
	OutOfProcesses bool `json:"out_of_processes,omitempty"`
	// Syscalls holds the system calls that the seccomp filter reported. It maps each call's number to the first command
	// that made the call.
	Syscalls map[int]string `json:"calls,omitempty"`
}
