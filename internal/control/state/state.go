// Package state owns each sandbox's directory in the user's state directory, which holds the record of the
// last apply, the disk, the logs and the locks.
package state

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/net/egress"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/failpoint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

const formatVersion = 1

// These are the names of the files in a sandbox's directory. Package runner also keeps the disk there.
const (
	// ownerFile says which sandbox of which project the directory belongs to.
	ownerFile   = "owner.json"
	networkFile = "network.json"
	appliedFile = "applied.json"
	// commandLock is held by a command while it changes the sandbox.
	commandLock = "command.lock"
	// KeeperLock is held by the keeper for as long as any process of the sandbox runs.
	KeeperLock = "keeper.lock"
	// EndingFile says why the sandbox ended. The keeper writes it before it starts anything, in case the keeper is killed,
	// and removes it after a clean stop.
	EndingFile   = "ending"
	KeeperSocket = "keeper.sock"
	KeeperLog    = "keeper.log"
	ConsoleLog   = "console.log"
	// PersistentFile exists if the disk must outlive `vivarium stop`.
	PersistentFile = "persistent"
	DeployKey      = "deploy_key"
	AuditFile      = "audit.jsonl"
	// MeterFile records the host resources that the sandbox's machines have used.
	MeterFile = "meter.jsonl"
	// HeldDir has the held files of the sandbox and of its temporary machines, such as the machine of a `vivarium run`. It
	// can outlive `vivarium destroy`.
	HeldDir = "held"
	// HistoryDir has the undo history of the sandbox and of its temporary machines. It can outlive `vivarium destroy`.
	HistoryDir = "history"
	// ApprovalsDir has a socket for each running machine, through which the user allows or denies its connections.
	ApprovalsDir = "approvals"
)

// OutputLog returns the name of the log of a service, or of the setup.
func OutputLog(name string) string { return "output-" + name + ".log" }

// A Dir is the state directory of one sandbox of one checkout. The directory may not exist.
type Dir struct {
	// Config is the path of the file that declares the sandbox.
	Config string `json:"config"`
	// Name is the sandbox's name.
	Name string `json:"name"`
	// Root is the path of the directory.
	Root string `json:"-"`
}

// Stored implements [hostfs.Stored].
func (Dir) Stored() {}

// Applied records the inputs from which a sandbox was last made.
type Applied struct {
	Sandbox *config.Sandbox `json:"sandbox"`
	Files   gen.Files       `json:"files"`
	// Image is never "auto".
	Image config.Image `json:"image"`
	// Shares have their paths resolved.
	Shares []config.Share `json:"shares,omitempty"`
	// BootInputs are facts that are not in the settings, but that need a restart if they change. They are, in order:
	//
	//   - the device and inode of each share's source directory, which may be replaced under the same path;
	//   - a hash of the dev shell's flake;
	//   - the files named in the commands that supply API keys.
	BootInputs []string `json:"folders,omitempty"`
	// SetupInputs has a digest of each of the setup's input files, by the file's path. The digests are from when the setup
	// ran for this disk.
	SetupInputs map[string]string `json:"setup_inputs,omitempty"`
	// Missing lists the agents' packages that were missing from the host.
	Missing []string `json:"missing,omitempty"`
	// InstalledAgents has the version of each agent that comes from vivarium's cache, by its npm package.
	InstalledAgents map[string]string `json:"installed_agents,omitempty"`
	// Built is the store path of what Nix built, or the ID of a container image.
	Built string `json:"built,omitempty"`

	// Override, Vars, Environ and Inputs are the settings that the user gave outside vivarium.hcl.
	Override config.Override   `json:"override,omitzero"`
	Vars     map[string]string `json:"vars,omitempty"`
	Environ  []string          `json:"environ,omitempty"`
	Inputs   map[string]string `json:"inputs,omitempty"`

	// CanAddTools is true if the running guest can be given a new agent's tools without a restart. An older keeper cannot
	// add tools. It does not know this field either, and drops it when it stores the record, so the field is then false.
	CanAddTools bool `json:"takes_tools,omitempty"`
}

// Stored implements [hostfs.Stored].
func (Applied) Stored() {}

// For returns the state directory of the sandbox that the file at configPath declares under name.
func For(configPath, name string) (Dir, error) {
	// The hash in the directory's name makes the name unique. The start of the sandbox's name is there for people who
	// browse the state.
	const maxNameLength = 32
	shortName := name[:min(len(name), maxNameLength)]
	root, err := hostfs.StateDir("sandboxes", shortName+"-"+hostfs.Key(configPath, name))
	return Dir{Config: configPath, Name: name, Root: root}, err
}

// All returns the state directories that exist, for every project.
// If a directory does not say which sandbox it belongs to, its Dir has only Root set.
func All() ([]Dir, error) {
	dirs, err := AllWithHistories()
	return slices.DeleteFunc(dirs, Dir.HasOnlyHistory), err
}

// AllWithHistories is like [All], but includes the destroyed sandboxes of which only the undo history is left.
func AllWithHistories() ([]Dir, error) {
	parent, err := hostfs.StateDir("sandboxes")
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(parent)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}

	var dirs []Dir
	for _, entry := range entries {
		dirs = append(dirs, At(filepath.Join(parent, entry.Name())))
	}
	return dirs, err
}

// At returns the state directory whose path is root. If the directory's record of its owner cannot be read, Config and
// Name are empty.
func At(root string) Dir {
	dir, _ := hostfs.Load[Dir](filepath.Join(root, ownerFile), formatVersion)
	dir.Root = root
	return dir
}

// Path returns the path of a file in the directory.
func (d Dir) Path(name string) string { return filepath.Join(d.Root, name) }

// Audit opens the sandbox's audit log for appending.
func (d Dir) Audit() *audit.Log { return audit.Open(d.Path(AuditFile)) }

// History returns the sandbox's undo history.
func (d Dir) History() checkpoint.Store {
	return checkpoint.Store{Dir: d.Path(HistoryDir), BeforeStep: func() { _ = failpoint.Step() }}
}

// HasOnlyHistory reports whether nothing is left of the sandbox but its undo history. It ignores the owner file, the
// lock and the audit log. An undo writes to that log even after the sandbox is destroyed.
func (d Dir) HasOnlyHistory() bool {
	entries, _ := os.ReadDir(d.Root)
	isOther := func(entry fs.DirEntry) bool {
		return !slices.Contains([]string{HistoryDir, AuditFile, ownerFile, commandLock}, entry.Name())
	}
	return !slices.ContainsFunc(entries, isOther) && d.Has(HistoryDir)
}

// Has reports whether the directory has a file of that name. Has("") reports whether the directory itself exists.
func (d Dir) Has(name string) bool {
	_, err := os.Lstat(d.Path(name))
	return err == nil
}

// Lock waits until no other command is changing the sandbox, and creates the directory if it is missing.
// It calls waiting if it has to wait. Closing the returned file lets the next command in.
func (d Dir) Lock(ctx context.Context, waiting func()) (*os.File, error) {
	lock, err := hostfs.Lock(ctx, d.Path(commandLock), waiting)
	if err != nil {
		return nil, err
	}
	if err := d.Create(); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

// Create makes the directory and records which sandbox it belongs to, unless that has been done already.
func (d Dir) Create() error {
	if d.Has(ownerFile) {
		return nil
	}
	return hostfs.Save(d.Path(ownerFile), formatVersion, d)
}

// KeeperAlive reports whether the sandbox has a keeper.
func (d Dir) KeeperAlive() bool { return hostfs.IsLocked(d.Path(KeeperLock)) }

// WasApplied reports whether the sandbox has ever been ready.
func (d Dir) WasApplied() bool { return d.Has(appliedFile) }

// Applied returns the record of the last apply, or nil if the sandbox has never been applied.
func (d Dir) Applied() (*Applied, error) {
	applied, err := hostfs.Load[Applied](d.Path(appliedFile), formatVersion)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return &applied, nil
}

// SaveApplied records what the sandbox now runs.
func (d Dir) SaveApplied(applied *Applied) error {
	return hostfs.Save(d.Path(appliedFile), formatVersion, applied)
}

// destinations is the content of networkFile.
type destinations []egress.Entry

// Stored implements [hostfs.Stored].
func (destinations) Stored() {}

// SaveDestinations records the destinations that a guest reached or was refused. It is called when the guest ends.
func (d Dir) SaveDestinations(entries []egress.Entry) error {
	return hostfs.Save(d.Path(networkFile), formatVersion, destinations(entries))
}

// Destinations returns what [Dir.SaveDestinations] last recorded, or nil if it has recorded nothing.
func (d Dir) Destinations() ([]egress.Entry, error) {
	if !d.Has(networkFile) {
		return nil, nil
	}
	return hostfs.Load[destinations](d.Path(networkFile), formatVersion)
}

// Remove deletes the directory's content, except for the entries that keep names. If keep is empty, it deletes the
// directory too. Otherwise the owner file and the lock also stay.
//
// The caller must hold the sandbox's lock, and the sandbox must have no keeper.
func (d Dir) Remove(keep ...string) error {
	err := d.removeFiles(keep)
	_ = os.Remove(d.Root) // fails if files were kept, or a waiting command has made new ones
	return err
}

// removeFiles deletes the owner file last. So after a crash halfway, the directory still names its sandbox.
func (d Dir) removeFiles(keep []string) error {
	entries, err := os.ReadDir(d.Root)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := entry.Name()
		if name == ownerFile || name == commandLock || slices.Contains(keep, name) {
			continue
		}
		if err := hostfs.RemoveAll(d.Path(name)); err != nil {
			return err
		}
	}

	if len(keep) > 0 {
		return nil
	}
	return errors.Join(os.RemoveAll(d.Path(ownerFile)), os.RemoveAll(d.Path(commandLock)))
}
