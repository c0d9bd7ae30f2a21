package runner

import (
	"errors"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/net/egress"
	"github.com/vivarium-sandbox/vivarium/internal/policy/secret"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/meter"
	"github.com/vivarium-sandbox/vivarium/internal/vm/disk"
	"github.com/vivarium-sandbox/vivarium/internal/vm/executor"
	"github.com/vivarium-sandbox/vivarium/internal/vm/guestconfig"
	"github.com/vivarium-sandbox/vivarium/internal/vm/programs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/settings"
)

const (
	// DiskFile is the name of a VM's disk in [Options.Dir]: a sparse, raw ext4 image.
	// If it is deleted while no machine runs, the next launch gets an empty disk.
	DiskFile = disk.ImageFile
	// SetupLog is the name that [Options.Output] gets for the setup's output. No service can have this name.
	SetupLog = programs.SetupLog
	// AskCommand is the guest's path of the command with which a task asks the user a question.
	AskCommand = guestconfig.AskCommand
	// ACPCommand is the guest's path of the command that prompts an agent over the Agent Client Protocol.
	ACPCommand = guestconfig.ACPCommand
)

var (
	// ErrOtherDisk means that a container was asked to use a VM's disk, or a VM was asked to use a container's disk.
	ErrOtherDisk = disk.ErrWrongKind
	// ErrSetup is the error of a launch whose setup command has failed.
	ErrSetup = programs.ErrSetup
	// ErrNoRoot is the error of a command that asks for root in a container.
	ErrNoRoot = executor.ErrNoRoot
	// ErrGuestUnchanged means that [Machine.Update] took effect on the host, but that the guest failed to apply the
	// change. The next update tries the guest again.
	ErrGuestUnchanged = settings.ErrGuestUnchanged
	// ErrStale is the error of a [Spare] that failed before it ran anything of the user's.
	// An ordinary launch may still work.
	ErrStale = errors.New("the spare machine is out of date")
)

type (
	// A Grant is something that a sandbox wants from outside its project. It has the fields Kind, Subject
	// and For. Its String method completes the sentence "the sandbox wants to".
	Grant = trust.Grant
	// Secrets maps the name of each secret to its value.
	Secrets = secret.Values
	// Stdio connects a command to its caller. Its fields are Stdin, Stdout, Stderr, Signals and Resizes,
	// and any of them may be nil.
	Stdio = proto.Stdio
	// A Terminal asks for a pseudo-terminal of a given Size. If its field Stderr is set, standard error goes to the
	// terminal too.
	Terminal = proto.Terminal
	// A WindowSize is the size of a terminal, in Rows and Columns.
	WindowSize = proto.WindowSize
	// A Conn is a TCP connection that the guest has made for the host. Its Splice method joins it to a socket.
	Conn = proto.Conn
	// A Destination is an address that the guest has reached or was refused, with how often and why.
	Destination = egress.Entry
	// A HostRequest is a server that the guest waits to reach, until the user decides.
	HostRequest = approval.Request
	// A Span is what a machine has used of the host since the previous span, as measured by the host.
	Span = meter.Span
)

// A Command is a command to run in the guest.
type Command struct {
	// Args is empty for a login shell.
	Args []string
	// Env holds NAME=VALUE entries, which take precedence over the sandbox's variables.
	Env []string
	// DefaultEnv holds NAME=VALUE entries that apply only if neither the sandbox nor Env sets the variable.
	DefaultEnv []string
	// HostDir is a directory of the host. If the guest sees that directory, the command runs there.
	// Otherwise the command runs in the workspace.
	HostDir string
	// InHome runs the command in the user's home directory, whatever HostDir says.
	InHome bool
	// Root runs the command as root instead of as the user "agent".
	Root bool
	// User, if set, names the account in the guest's /etc/passwd that runs the command. Root overrides User. A container
	// has only the user "agent".
	User string
	// Dir, if set, is the working directory in the guest, and overrides HostDir and InHome. It must exist. A relative
	// path starts in the user's home directory.
	Dir string
	// HomeAlias, if set, is a second path at which the guest mounts the home directory of the user "agent". If that user
	// runs the command, the path is the command's HOME.
	HomeAlias string
	// IgnorePermissions lets the command read and write any file of a VM, as root could. The files that the command
	// creates still belong to its user. It has no effect in a container.
	IgnorePermissions bool
	// Terminal, if it is not nil, gives the command a pseudo-terminal.
	Terminal *Terminal
	// Jail is the ID of an open [Jail] to run the command in.
	Jail string
	// Unrecorded leaves the command out of [Options.Audit].
	Unrecorded bool
}

// A Status describes a machine at one moment.
type Status struct {
	// Backend is the name of the hypervisor for a VM. For a container, it is the value of the isolation setting.
	Backend string `json:"backend"`
	// Accel is "kvm" or "tcg". It is empty for a container.
	Accel string `json:"accel"`
	// Group is the ID of the machine's process group.
	Group int `json:"group"`
	// Responding is false if the guest has been silent for several seconds.
	Responding bool `json:"responding"`
	// Ports are the forwards, each with the host port that it got.
	Ports []config.Forward `json:"ports"`
	// MemoryUsed and DiskUsed are in bytes. In a VM, the guest reports them, and may lie.
	MemoryUsed uint64          `json:"memory_used"`
	DiskUsed   uint64          `json:"disk_used"`
	Services   []ServiceStatus `json:"services,omitempty"`
	// DeployKey is the public half of the guest's deploy key, if the guest has one.
	DeployKey string `json:"deploy_key,omitempty"`
	// Warning describes a part of the launch that failed without making the machine unusable.
	Warning string `json:"warning,omitempty"`
}

// A ServiceStatus describes a service at one moment.
type ServiceStatus struct {
	Name string `json:"name"`
	// State is "running", "waiting" before a restart, or "done" once the service has exited with status 0.
	State    string `json:"state"`
	Restarts int    `json:"restarts"`
}
