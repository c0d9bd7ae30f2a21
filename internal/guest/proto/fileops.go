package proto

import (
	"io/fs"
	"path"
	"strings"
	"time"
)

// This file describes the requests with which the host reads and changes a guest's files. Each request runs as a
// command of its own in the guest, so the files that a request creates belong to that command's user. The command
// prints lines of JSON, each a [FileReply].

// A FileAction says what a [FileRequest] asks for.
type FileAction string

// The operations. Unless its comment says otherwise, an operation prints one reply, which has the path's entry.
const (
	StatFile FileAction = "stat"
	// ReadFile prints the file's content after the reply.
	ReadFile FileAction = "read"
	// WriteFile copies its standard input to the file. It creates missing directories, and so do MakeDir and MoveFile.
	WriteFile FileAction = "write"
	MakeDir   FileAction = "mkdir"
	MoveFile  FileAction = "move"
	// RemoveFile removes a file or a whole directory, if it exists. Its reply is empty.
	RemoveFile FileAction = "remove"
	// ListDir prints a reply for each entry.
	ListDir FileAction = "list"
	// WatchDir prints an empty reply once it is watching, and then a reply for each event. To be sure that it has every
	// event so far, the host writes one byte to standard input: WatchDir prints any pending events, and then another empty
	// reply. The watch ends when its standard input ends.
	WatchDir FileAction = "watch"
)

// A FileRequest is the argument after [FilesArgument].
type FileRequest struct {
	Op FileAction `json:"op"`
	// Path, and the Destination of a move, are resolved with [ResolvePath].
	Path        string `json:"path"`
	Destination string `json:"destination,omitempty"`
	// Depth is how many levels a listing includes.
	Depth int `json:"depth,omitempty"`
	// Recursive makes a watch include subdirectories.
	Recursive bool `json:"recursive,omitempty"`
	// Metadata replaces the metadata of a file that is written.
	Metadata map[string]string `json:"metadata,omitempty"`
}

// A FileReply is one line that a request prints. A reply with a Problem is the last reply.
type FileReply struct {
	Entry *FileEntry `json:"entry,omitempty"`
	// Change and Name describe an event of [WatchDir]. Change is "create", "write", "remove", "rename" or "chmod". Name is
	// the path below the watched directory.
	Change  string       `json:"change,omitempty"`
	Name    string       `json:"name,omitempty"`
	Problem *FileProblem `json:"problem,omitempty"`
}

// A FileEntry describes a file. For a symbolic link whose target exists, Mode and Size are the target's.
type FileEntry struct {
	Path     string      `json:"path"`
	Mode     fs.FileMode `json:"mode"`
	Size     int64       `json:"size"`
	Owner    string      `json:"owner"`
	Group    string      `json:"group"`
	Modified time.Time   `json:"modified"`
	// Target is set only for a symbolic link.
	Target   string            `json:"target,omitempty"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

// A FileProblem is the reason why a request has failed.
type FileProblem struct {
	// Cause is "" unless the problem is one of the known causes.
	Cause   FileCause `json:"cause,omitempty"`
	Message string    `json:"message"`
}

func (p *FileProblem) Error() string { return p.Message }

// A FileCause classifies a [FileProblem].
type FileCause string

// The causes.
const (
	FileMissing FileCause = "missing"
	FileExists  FileCause = "exists"
	FileDenied  FileCause = "denied"
	// FileWrongType means that a path is a directory where a file is needed, or the reverse.
	FileWrongType FileCause = "wrong-type"
	DiskFull      FileCause = "disk-full"
)

// ResolvePath returns the absolute form of a path in a guest. A relative path, and a path that starts with "~", start
// in the home directory.
func ResolvePath(written, home string) string {
	if written == "~" || strings.HasPrefix(written, "~/") {
		return path.Join(home, written[1:])
	}
	if path.IsAbs(written) {
		return path.Clean(written)
	}
	return path.Join(home, written)
}
