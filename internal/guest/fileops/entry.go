package fileops

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// metadataPrefix starts the names of the extended attributes that hold a file's metadata. The prefix is that of the
// sandbox service E2B, because programs that were written for E2B set such attributes themselves.
const metadataPrefix = "user.e2b."

// describe returns the entry for the file at path. For a symbolic link, it reports the attributes of the target, if the
// target exists.
func describe(path string) (*proto.FileEntry, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	entry := &proto.FileEntry{Path: path, Metadata: readMetadata(path)}
	if info.Mode().Type() == fs.ModeSymlink {
		rawTarget, _ := os.Readlink(path)
		resolved, _ := filepath.EvalSymlinks(path) // "" for a dangling link
		entry.Target = cmp.Or(resolved, rawTarget)
		if target, err := os.Stat(path); err == nil {
			info = target
		}
	}

	stat := info.Sys().(*syscall.Stat_t)
	entry.Mode = info.Mode()
	entry.Size = info.Size()
	entry.Modified = info.ModTime()
	entry.Owner = nameOf(userNames(), stat.Uid)
	entry.Group = nameOf(groupNames(), stat.Gid)
	return entry, nil
}

var (
	userNames  = sync.OnceValue(func() map[string]string { return readNames("/etc/passwd") })
	groupNames = sync.OnceValue(func() map[string]string { return readNames("/etc/group") })
)

// readNames maps the IDs in a file such as /etc/passwd to their names. It does not use package os/user, because that
// package would link the C library's name service, which a guest's image may lack.
func readNames(table string) map[string]string {
	content, _ := os.ReadFile(table)
	names := map[string]string{}
	for line := range strings.Lines(string(content)) {
		fields := strings.Split(line, ":") // name:password:ID:...
		if len(fields) < 3 {
			continue
		}
		name, id := fields[0], fields[2]
		if names[id] == "" { // If an ID has several names, the first one counts.
			names[id] = name
		}
	}
	return names
}

func nameOf(names map[string]string, id uint32) string {
	number := strconv.FormatUint(uint64(id), 10)
	return cmp.Or(names[number], number)
}

// readMetadata returns nil if a file has no metadata, or if its file system has no extended attributes.
func readMetadata(path string) map[string]string {
	size, _ := unix.Listxattr(path, nil) // With no buffer, Listxattr only returns the size of the list of names.
	if size <= 0 {
		return nil
	}
	const maxAttributeSize = 64 << 10
	buffer := make([]byte, maxAttributeSize)
	size, _ = unix.Listxattr(path, buffer) // size is -1 after an error
	names := string(buffer[:max(0, size)]) // a copy, so buffer is free for the values

	metadata := map[string]string{}
	for name := range strings.SplitSeq(names, "\x00") {
		key, isMetadata := strings.CutPrefix(name, metadataPrefix)
		if !isMetadata {
			continue
		}
		if size, err := unix.Getxattr(path, name, buffer); err == nil {
			metadata[key] = string(buffer[:size])
		}
	}
	return metadata
}

func replaceMetadata(path string, metadata map[string]string) error {
	for key := range readMetadata(path) {
		if err := unix.Removexattr(path, metadataPrefix+key); err != nil {
			return fmt.Errorf("removing the old metadata of %s: %w", path, err)
		}
	}
	for key, value := range metadata {
		if err := unix.Setxattr(path, metadataPrefix+key, []byte(value), 0); err != nil {
			return fmt.Errorf("setting the metadata of %s: %w", path, err)
		}
	}
	return nil
}
