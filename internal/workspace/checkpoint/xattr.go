package checkpoint

import (
	"encoding/hex"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
)

// This file saves and restores the extended attributes that start with "user.", which are the only attributes that a
// guest can change. They include the owner that the guest sees. Each is encoded as its name, a zero byte, its value in
// hexadecimal, and another zero byte.

// readXattrs returns the encoded attributes of a path. list and get are unix.Listxattr and unix.Getxattr, or their
// variants that do not follow a symbolic link. An attribute that cannot be read is left out.
func readXattrs(
	path string, list func(string, []byte) (int, error), get func(string, string, []byte) (int, error),
) string {
	const maxSize = 64 << 10 // This is Linux's limit on one value, and on the list of names.
	if size, _ := list(path, nil); size <= 0 {
		return ""
	}
	buffer := make([]byte, maxSize)
	size, _ := list(path, buffer)
	names := strings.Split(string(buffer[:max(size, 0)]), "\x00")
	slices.Sort(names)

	var encoded strings.Builder
	for _, name := range names {
		if !strings.HasPrefix(name, "user.") {
			continue
		}
		if size, err := get(path, name, buffer); err == nil {
			encoded.WriteString(name + "\x00" + hex.EncodeToString(buffer[:size]) + "\x00")
		}
	}
	return encoded.String()
}

func decodeXattrs(encoded string) map[string][]byte {
	values := map[string][]byte{}
	for pair := range slices.Chunk(strings.Split(encoded, "\x00"), 2) {
		if len(pair) == 2 { // Split also returns an empty string after the last zero byte.
			values[pair[0]], _ = hex.DecodeString(pair[1]) // readXattrs wrote the value.
		}
	}
	return values
}

// replaceXattrs changes a file's attributes from one encoded set to another. Like mv, it skips an attribute that the
// file system cannot store.
func replaceXattrs(file *os.File, from, to string) {
	if from == to {
		return
	}
	for name := range decodeXattrs(from) {
		_ = unix.Removexattr(fds.PathOf(file), name)
	}
	for name, value := range decodeXattrs(to) {
		_ = unix.Setxattr(fds.PathOf(file), name, value, 0)
	}
}
