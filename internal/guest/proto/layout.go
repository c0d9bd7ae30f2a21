package proto

// These are the names by which a guest finds its devices.
const (
	// PortName is the name of the virtio-serial port that carries the control channel.
	PortName = "vivarium.control"
	// FilesTag is the tag of the virtiofs device.
	FilesTag = "vivarium"
	// VsockPort is the port on which the supervisor listens when the control channel is vsock.
	VsockPort = 1024
)

// These are the flags that the supervisor reads from the kernel's command line.
const (
	// VsockFlag selects vsock as the control channel.
	VsockFlag = "vivarium.channel=vsock"
	// SettleFlag is set for a guest that may be saved as a snapshot. The flag makes the supervisor finish the steps that
	// are the same in all such guests, such as loading the kernel modules, before it sends the [Greeting].
	SettleFlag = "vivarium.settle"
)

// These are the fixed paths in a guest.
const (
	// BinDir holds the supervisor's binary, any shared libraries that the binary needs, and a script named "start" that
	// runs it. To find those libraries, the script must be run with LD_LIBRARY_PATH set to BinDir.
	BinDir = "/run/vivarium/bin"
	// FilesDir is where the virtiofs device is mounted.
	FilesDir = "/run/vivarium/files"
	// DiskDir is where the guest's disk is mounted. A disk may outlive an upgrade of vivarium, so its layout must stay
	// compatible:
	//
	//	root/             the root directory of a guest that boots the image "host"
	//	roots/ID/         the upper and work directories of the overlay of a container image
	//	folders/TARGET/   the content of a mount of kind "disk", unless the mount sets DiskDirName
	//	overlays/TARGET/  the upper and work directories of an overlay
	//	jails/ID/PART/    the upper and work directories of a task's home, work and tmp
	//	inherited/        the files that the setup added to the workspace
	//	hidden/ID/        the content of a hidden directory of a live share
	//	setup-output/     what a cached setup has added to the workspace, until the first boot
	DiskDir = "/run/vivarium/disk"
	// BootModulesDir, in an initramfs, holds kernel modules in subdirectories. The subdirectories load in parallel, and
	// the modules within a subdirectory load in order of name. The first subdirectory has the modules that the root file
	// system needs.
	BootModulesDir = "/modules"
)

// These are the arguments of the supervisor's binary.
const (
	// ContainerArgument tells the supervisor that it is in a container, with the control channel as its standard input.
	ContainerArgument = "--container"
	// AskArgument runs the binary as the command with which a task asks a question.
	AskArgument = "--ask"
	// SFTPArgument runs the binary as an SFTP server.
	SFTPArgument = "--sftp"
	// FilesArgument, followed by a [FileRequest] as JSON, runs the binary to carry out that request.
	FilesArgument = "--file-request"
	// AgentArgument, with a path appended, runs the binary as a relay to an SSH agent. The relay listens on a Unix socket
	// at that path, and reaches the agent through its own standard input and output.
	AgentArgument = "--agent="
)

// These describe the user that commands run as.
const (
	User    = "agent"
	UserID  = 1000
	HomeDir = "/home/agent"
)
