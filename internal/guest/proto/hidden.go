package proto

// A hidden path of a share, such as node_modules, is one at which the guest has files of its own, and never sees the
// host's.

const (
	// HiddenDirsDir has the content of the shares' hidden directories, each under a random name.
	HiddenDirsDir = DiskDir + "/hidden"
	// SetupOutputDir holds the files that the sandbox's setup command added to the workspace. It exists only on a disk
	// that comes from the setup cache. At the first boot, the guest moves the files into its workspace. Jails get such
	// files from a separate copy, [InheritedDir].
	SetupOutputDir = DiskDir + "/setup-output"
)

// HiddenDirs asks the supervisor to keep the hidden directories of the writable live shares on the guest's disk.
type HiddenDirs struct {
	Shares []HidingShare `json:"shares"`
}

// A HidingShare is a live share that has hidden paths. Its lists of paths are relative to the top of the share.
type HidingShare struct {
	// Targets are the paths at which the share is mounted.
	Targets []string `json:"targets"`
	// Patterns are the lines of the share's hide setting.
	Patterns []string `json:"patterns"`
	// SetupOutputs are the paths that a cached setup has added. They are hidden too.
	SetupOutputs []string `json:"setup_outputs"`
	// Existing are the hidden directories that the guest has made in earlier boots.
	Existing []string `json:"existing"`
}
