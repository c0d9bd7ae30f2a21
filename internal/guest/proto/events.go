package proto

// File watchers in a guest do not notice the changes that the host makes to a share. So the supervisor replays each
// change: it makes the same change again with a system call, which the guest's kernel does report to the watchers.

// NextEventAttribute is the extended attribute of [FilesDir] from which the supervisor reads one [FileEvent] at a time,
// as JSON. When no event is waiting, the read fails with ENODATA.
//
// A replayed change must not touch the host's files a second time. So the first thread that reads the attribute becomes
// the replay thread: when it changes a share, the file server reports success but does not make the change. No other
// thread may read the attribute after that.
const NextEventAttribute = "user.vivarium.next-event"

// A FileOp is a kind of change to a file or directory.
type FileOp string

// The kinds of change.
const (
	FileCreated  FileOp = "create"
	FileDeleted  FileOp = "delete"
	FileRenamed  FileOp = "rename"
	FileModified FileOp = "modify"
	// FileRefresh makes the guest's kernel ask for a file's attributes again. It raises no event for file watchers.
	FileRefresh FileOp = "refresh"
	// DropCaches makes the guest's kernel forget every name and attribute that is not in use. The event has no path.
	DropCaches FileOp = "drop-caches"
)

// A FileEvent is a change that the host has made to a share, for the supervisor to replay.
type FileEvent struct {
	Op    FileOp `json:"op"`
	IsDir bool   `json:"is_dir,omitempty"`
	// Path is relative to [FilesDir]. It is a byte slice because a name need not be UTF-8.
	Path []byte `json:"path"`
	// NewPath is the path after a rename.
	NewPath []byte `json:"new_path,omitempty"`
}
