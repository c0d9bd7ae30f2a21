package checkpoint

import (
	"encoding/binary"
	"hash/fnv"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// openPathOnly is the open flag for a descriptor that identifies a file, but can neither read nor write it.
const openPathOnly = unix.O_PATH

// statAt returns the state of a name in a directory, or of the descriptor itself if name is "". It follows no link.
func statAt(fd int, name string) (fixedState, error) {
	const blockSize = 512
	const flags = unix.AT_EMPTY_PATH | unix.AT_SYMLINK_NOFOLLOW
	var stat unix.Statx_t
	err := unix.Statx(fd, name, flags, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat)
	if err != nil {
		return fixedState{}, err
	}

	s := fixedState{
		Mode:     uint32(stat.Mode),
		Links:    stat.Nlink,
		Size:     int64(stat.Size),
		DiskSize: int64(stat.Blocks) * blockSize,
		Modified: scan.Nanoseconds(stat.Mtime),
		Changed:  scan.Nanoseconds(stat.Ctime),
	}
	if s.Mode&unix.S_IFMT == unix.S_IFREG {
		s.ID = identify(fd, name, &stat)
	}
	return s, nil
}

// identify returns the ID of a regular file. File systems reuse inode numbers at once, so the ID also covers the birth
// time and the file's NFS handle, which changes when the inode is reused. It covers both because a file system may lack
// either. The device number is left out, because it can change when the host reboots.
func identify(fd int, name string, stat *unix.Statx_t) fileID {
	identity := binary.LittleEndian.AppendUint64(nil, stat.Ino)
	identity = binary.LittleEndian.AppendUint64(identity, uint64(scan.Nanoseconds(stat.Btime)))
	if handle, _, err := unix.NameToHandleAt(fd, name, unix.AT_EMPTY_PATH); err == nil {
		identity = append(identity, handle.Bytes()...)
	}

	hash := fnv.New64a()
	_, _ = hash.Write(identity) // Writing to a hash cannot fail.
	return fileID(hash.Sum64())
}

// makeSpecial makes a pipe or a socket.
func makeSpecial(dirFD int, name string, mode uint32) error {
	return unix.Mknodat(dirFD, name, mode, 0)
}
