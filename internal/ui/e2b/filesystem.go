package e2b

import (
	"context"
	"io/fs"
	"path"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// This file has the RPCs that inspect, create, move and remove files. watch.go has those that watch files.

// An entryInfo describes a file of any type to the client.
type entryInfo struct {
	Name string `json:"name"`
	// Type is one of the values of [fileTypes]. It is absent for other types, such as sockets and devices. A symbolic
	// link has the type of its target, so only a broken link has the type "symlink".
	Type          string            `json:"type,omitempty"`
	Path          string            `json:"path"`
	Size          int64             `json:"size,string"`
	Mode          fs.FileMode       `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	IsSymlink     bool              `json:"isSymlink,omitempty"`
	SymlinkTarget string            `json:"symlinkTarget,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

var fileTypes = map[fs.FileMode]string{
	0:              "FILE_TYPE_FILE", // A regular file has no type bit.
	fs.ModeDir:     "FILE_TYPE_DIRECTORY",
	fs.ModeSymlink: "FILE_TYPE_SYMLINK",
}

func newEntryInfo(entry proto.FileEntry) *entryInfo {
	return &entryInfo{
		Name:          path.Base(entry.Path),
		Type:          fileTypes[entry.Mode.Type()],
		Path:          entry.Path,
		Size:          entry.Size,
		Mode:          entry.Mode.Perm(),
		Permissions:   entry.Mode.String(),
		Owner:         accountName(entry.Owner),
		Group:         accountName(entry.Group),
		ModifiedTime:  entry.Modified.UTC(),
		IsSymlink:     entry.Target != "",
		SymlinkTarget: entry.Target,
		Metadata:      entry.Metadata,
	}
}

// accountName returns the name by which a client knows one of the guest's users or groups. Only the guest's default
// user has a different name in E2B.
func accountName(name string) string {
	if name == proto.User {
		return ondemand.DefaultUser
	}
	return name
}

type pathRequest struct {
	Path string `json:"path"`
}

type entryResponse struct {
	Entry *entryInfo `json:"entry"`
}

func (c call) doFileRequest(ctx context.Context, request proto.FileRequest) (*entryResponse, error) {
	entry, err := c.Files(c.user).Do(ctx, request)
	if err != nil {
		return nil, err
	}
	return &entryResponse{Entry: newEntryInfo(entry)}, nil
}

func stat(ctx context.Context, c call, in *pathRequest) (*entryResponse, error) {
	return c.doFileRequest(ctx, proto.FileRequest{Op: proto.StatFile, Path: in.Path})
}

func makeDir(ctx context.Context, c call, in *pathRequest) (*entryResponse, error) {
	return c.doFileRequest(ctx, proto.FileRequest{Op: proto.MakeDir, Path: in.Path})
}

func remove(ctx context.Context, c call, in *pathRequest) (*empty, error) {
	if in.Path == "" { // Paths are relative to the home directory, so an empty path would remove that directory.
		return nil, badRequest("the path is empty")
	}
	_, err := c.doFileRequest(ctx, proto.FileRequest{Op: proto.RemoveFile, Path: in.Path})
	return &empty{}, err
}

type moveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

func move(ctx context.Context, c call, in *moveRequest) (*entryResponse, error) {
	return c.doFileRequest(ctx, proto.FileRequest{Op: proto.MoveFile, Path: in.Source, Destination: in.Destination})
}

type listRequest struct {
	Path  string `json:"path"`
	Depth int    `json:"depth"`
}

type listResponse struct {
	Entries []*entryInfo `json:"entries,omitempty"`
}

func listDir(ctx context.Context, c call, in *listRequest) (*listResponse, error) {
	entries, err := c.Files(c.user).List(ctx, in.Path, in.Depth)
	if err != nil {
		return nil, err
	}
	var response listResponse
	for _, entry := range entries {
		response.Entries = append(response.Entries, newEntryInfo(entry))
	}
	return &response, nil
}
