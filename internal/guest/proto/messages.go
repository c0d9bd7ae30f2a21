package proto

import (
	"errors"
	"io/fs"
	"net/netip"
	"time"

	"golang.org/x/net/bpf"

	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
)

// A Request is the first message on a stream. Its fields select the kind of request, and only one kind may be set. The
// exception is that EndPrograms and SyncShares may be set together.
type Request struct {
	Setup    *Setup    `json:"setup,omitempty"`
	Change   *Change   `json:"change,omitempty"`
	Exec     *Exec     `json:"exec,omitempty"`
	OpenJail *Jail     `json:"open_jail,omitempty"`
	StopJail *StopJail `json:"jail,omitempty"`
	// HiddenDirs is sent at most once, after the shares are mounted. The guest still works if the request fails.
	HiddenDirs *HiddenDirs `json:"hidden_dirs,omitempty"`
	// FreezeDisk is answered once the disk is in a clean state, which needs no recovery. The disk then takes no writes.
	FreezeDisk bool `json:"freeze_disk,omitempty"`
	// Dial is a TCP port to connect to from the guest. After the reply, the stream is spliced to that connection.
	Dial uint16 `json:"dial,omitempty"`
	// DialHost is the name or address of the server that Dial connects to. If it is empty, Dial connects to the guest's
	// loopback interface.
	DialHost string `json:"dial_host,omitempty"`
	// ReplayEvents is answered once the supervisor has replayed every waiting [FileEvent].
	ReplayEvents bool `json:"replay_events,omitempty"`
	// Heartbeat is the host's time. Heartbeats may be repeated on the same stream.
	Heartbeat time.Time `json:"heartbeat,omitzero"`
	// Frames opens the network tunnel of a guest that has [Link.Tunnel] set. After the reply, the stream carries the
	// Ethernet frames of the guest's network interface, each prefixed with its length.
	Frames bool `json:"frames,omitempty"`
	// ListSockets is answered with [Reply.Sockets].
	ListSockets bool `json:"list_sockets,omitempty"`
	// MountFiles is answered once the guest has mounted the virtiofs device at [FilesDir].
	MountFiles bool `json:"mount_files,omitempty"`
	// EndPrograms ends the guest's processes. That is the first half of a shutdown. The host can still run new commands
	// afterwards.
	EndPrograms bool `json:"end_programs,omitempty"`
	// Shutdown is answered once the guest's processes have ended and all data is on disk. The host then ends the guest.
	Shutdown bool `json:"shutdown,omitempty"`
	// SyncShares is answered once everything that was written to the shares has reached the host.
	SyncShares bool `json:"sync_shares,omitempty"`
}

// A Reply answers a [Request].
type Reply struct {
	// Error says why the request failed. It is empty if the request succeeded.
	Error string `json:"error,omitempty"`
	// Status is a command's exit status, which is 128+N if signal N ended the command.
	Status int `json:"status,omitempty"`
	// Usage answers a heartbeat.
	Usage Usage `json:"usage,omitzero"`
	// Limits answers a [StopJail].
	Limits LimitReport `json:"notes,omitzero"`
	// Sockets answers [Request.ListSockets].
	Sockets Sockets `json:"sockets,omitzero"`
}

// Message implements [Message].
func (Request) Message() {}

// Message implements [Message].
func (Reply) Message() {}

// ReplyTo returns the reply that reports err, or success if err is nil.
func ReplyTo(err error) Reply {
	if err != nil {
		return Reply{Error: err.Error()}
	}
	return Reply{}
}

// A RemoteError is a failure that the peer reported, in the peer's own words.
type RemoteError string

func (e RemoteError) Error() string { return string(e) }

func (r Reply) err() error {
	if r.Error != "" {
		return RemoteError(r.Error)
	}
	return nil
}

// Usage is the memory and disk space that a guest claims to use, in bytes.
type Usage struct {
	Memory uint64 `json:"memory"`
	Disk   uint64 `json:"disk"`
}

// Setup turns a freshly booted guest into one particular sandbox. A [Change] then adds the shares and secrets. This
// request is unrelated to the sandbox's setup command, which the host runs later as an [Exec].
type Setup struct {
	Version  int       `json:"version"`
	Time     time.Time `json:"time"`
	Seed     []byte    `json:"seed"` // for the kernel's random numbers
	Hostname string    `json:"hostname"`
	// Swap is the size of the swap file, in bytes.
	Swap int64 `json:"swap,omitempty"`
	// Env is the environment of the supervisor's own helper commands.
	Env []string `json:"env"`
	// Root is nil unless the guest boots a container image.
	Root *Root `json:"root,omitempty"`
	// System lists the mounts that are made before Files are written.
	System []Mount `json:"system"`
	Files  []File  `json:"files"`
	// Firewall is the batch of netlink messages that loads the firewall rules. If it fails, so does the setup.
	Firewall []byte `json:"firewall"`
	// Link is nil for a guest with no network.
	Link *Link `json:"link,omitempty"`
	// Filter is the seccomp filter of a container's processes. It does not apply to jails, which have their own filter.
	Filter []bpf.RawInstruction `json:"filter,omitempty"`
	// DiskIsNew means that no guest has used the disk before, so its file system need not be grown.
	DiskIsNew bool `json:"disk_is_new,omitempty"`
}

// A Change holds the settings that the host can give to a guest at any time.
type Change struct {
	Time  time.Time `json:"time"`
	Files []File    `json:"files"`
	// Shares are mounted after Files are written, so that none of those files can land in a share.
	Shares   []Mount `json:"shares"`
	Firewall []byte  `json:"firewall"`
	// Daemons are started last, and are restarted whenever they exit.
	Daemons []Daemon `json:"daemons,omitempty"`
}

// A MountKind says what backs a mount.
type MountKind string

// The kinds of mount.
const (
	// FromHost mounts an [Export] of the host's file server.
	FromHost MountKind = "host"
	// OnDisk mounts a directory of the guest's disk.
	OnDisk MountKind = "disk"
	// Overlay mounts an overlay that keeps its changes on the guest's disk. The lower layer is the mount's export. If the
	// mount has no export, the lower layer is the directory that is already at the target. In a container, the mount is
	// read-only.
	Overlay MountKind = "overlay"
)

// A Mount puts a file or directory at a path of the guest.
type Mount struct {
	Kind     MountKind `json:"kind"`
	Export   string    `json:"export,omitempty"`
	Target   string    `json:"target"`
	ReadOnly bool      `json:"read_only,omitempty"`
	// Merge makes an overlay show both the export and what is already at the target.
	Merge bool `json:"merge,omitempty"`
	// DiskDirName, for an [OnDisk] mount, names the directory on the guest's disk, and makes the guest's user the
	// directory's owner. If DiskDirName is empty, the directory is named after the target.
	DiskDirName string `json:"folder,omitempty"`
	// TakesSetupOutput makes an [OnDisk] mount start with the files that a cached setup has made. If the mount has no
	// directory on the disk yet, and [SetupOutputDir] exists, SetupOutputDir is renamed to be that directory.
	TakesSetupOutput bool `json:"takes_setup_output,omitempty"`
}

// A File is written in the guest, in place of whatever is at its path.
type File struct {
	Path    string `json:"path"`
	Content []byte `json:"content,omitempty"`
	// CopyOf, if set, is the path of a file in the guest to copy. Content is then appended to the copy. The copy belongs
	// to the user's group.
	CopyOf string `json:"copy_of,omitempty"`
	// Link, if set, makes the file a symbolic link to that target.
	Link string      `json:"link,omitempty"`
	Mode fs.FileMode `json:"mode,omitempty"`
	// Private lets only the user and root read the file.
	Private bool `json:"private,omitempty"`
	// Keep leaves an existing file at the path as it is.
	Keep bool `json:"keep,omitempty"`
}

// A Step is a command that the supervisor runs as root and waits for.
type Step struct {
	Args  []string `json:"args"`
	Stdin string   `json:"stdin,omitempty"`
}

// A Daemon is a command that runs as root for as long as the guest runs.
type Daemon struct {
	Name string   `json:"name"`
	Args []string `json:"args"`
	// Ready is a command that succeeds once the daemon is serving.
	Ready []string `json:"ready"`
}

// A Link is the configuration of the guest's network interface.
type Link struct {
	MTU       int            `json:"mtu"`
	Addresses []netip.Prefix `json:"addresses"`
	Gateways  []netip.Addr   `json:"gateways"`
	// Tunnel makes the guest create its own interface, whose frames use the control channel; see [Request.Frames].
	Tunnel bool `json:"tunnel,omitempty"`
	// DHCP makes the guest ask a DHCP server for its address, gateway and resolver.
	DHCP bool `json:"dhcp,omitempty"`
}

// FilteredLink returns the link of a guest whose network the host filters. It is the same in every such guest.
func FilteredLink() *Link {
	return &Link{
		MTU:       netrule.MTU,
		Addresses: []netip.Prefix{netrule.Guest4, netrule.Guest6},
		Gateways:  []netip.Addr{netrule.Gateway4, netrule.Gateway6},
	}
}

// Exec asks the supervisor to run a command.
type Exec struct {
	// Args is empty for a login shell.
	Args Strings `json:"args"`
	Env  Strings `json:"env"`
	// Dirs lists candidates for the working directory. The first that exists is used.
	Dirs Strings `json:"dirs"`
	// Root runs the command as the user root.
	Root     bool      `json:"root,omitempty"`
	Terminal *Terminal `json:"terminal,omitempty"`
	// Jail, if set, is the ID of the jail in which the command runs.
	Jail string `json:"jail,omitempty"`
	// User, if set, names the account in /etc/passwd that runs the command. Root takes precedence.
	User string `json:"user,omitempty"`
	// Dir, if set, is the working directory, and Dirs is ignored. The directory must exist.
	Dir string `json:"dir,omitempty"`
	// HomeAlias, if set, is a second path at which to mount the ordinary user's home. It becomes that user's HOME.
	HomeAlias string `json:"home_alias,omitempty"`
	// IgnorePermissions lets the command read and write any file of a VM, as root could. It has no effect in a jail.
	IgnorePermissions bool `json:"ignore_permissions,omitempty"`
	// ReportsPID asks for a frame of [KindStarted].
	ReportsPID bool `json:"reports_pid,omitempty"`
	// EndsGroup kills the rest of the command's process group if the command fails.
	EndsGroup bool `json:"ends_group,omitempty"`
}

// A Terminal asks for a pseudo-terminal as a command's standard input and output.
//
// The public package runner exports this type as runner.Terminal, so its fields must stay compatible.
type Terminal struct {
	Size WindowSize `json:"size"`
	// Stderr connects standard error to the terminal too.
	Stderr bool `json:"stderr"`
}

// WindowSize is the size of a terminal in characters.
//
// The public package runner exports this type as runner.WindowSize, so its fields must stay compatible.
type WindowSize struct{ Rows, Columns uint16 }

// ErrLost is the error for a command whose stream ended before the command did.
var ErrLost = errors.New("the connection to the guest ended while the command ran")
