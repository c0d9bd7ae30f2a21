package imagedisk

import (
	"encoding/binary"
	"errors"
	"maps"
	"math"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// This file encodes the tree in the EROFS format, which fs/erofs/erofs_fs.h in Linux defines. It uses only the oldest
// part of the format: extended inodes, and uncompressed content in whole blocks. The writer of go-erofs is not used,
// because it can neither make a hard link nor remove a file of a tar archive.

const (
	blockBits        = 12
	blockSize        = 1 << blockBits
	superblockOffset = 1024
	// An inode's ID is its offset in the table of inodes, divided by inodeUnit.
	inodeUnit  = 32
	inodeSize  = 64
	direntSize = 12
)

var zeroBlock [blockSize]byte

// diskSuperblock is the start of struct erofs_super_block. The remaining fields are zero.
type diskSuperblock struct {
	Magic, Checksum, Features uint32
	BlockBits, _              uint8
	RootID                    uint16
	Inodes, BuildTime         uint64
	_, Blocks, InodeBlock     uint32
}

// diskInode is struct erofs_inode_extended.
type diskInode struct {
	Format, XattrCount, Mode, _ uint16
	Size                        uint64
	Block, Number, UID, GID     uint32
	Mtime                       uint64
	_, Links                    uint32
	_                           [16]byte
}

// diskDirent is struct erofs_dirent.
type diskDirent struct {
	ID         uint64
	NameOffset uint16
	Type, _    uint8
}

// direntTypes maps the type bits of a mode to the type in a directory entry.
var direntTypes = map[uint16]uint8{
	unix.S_IFREG: 1, unix.S_IFDIR: 2, unix.S_IFCHR: 3, unix.S_IFBLK: 4, unix.S_IFIFO: 5, unix.S_IFLNK: 7,
}

func appendStruct(to []byte, value any) []byte {
	to, _ = binary.Append(to, binary.LittleEndian, value) // This fails only for a type of no fixed size.
	return to
}

// writeTree appends the directories and the table of inodes to the disk, and returns the superblock.
func (w *Writer) writeTree() []byte {
	inodes := numberInodes(w.tree.root)
	for _, file := range inodes {
		if file.isDir() {
			w.writeDirectory(file)
		}
	}

	tableStart := w.size
	for i, file := range inodes {
		offset := tableStart + int64(file.id)*inodeUnit
		w.writeZeros(offset - w.size)
		w.write(encodeInode(file, uint32(i+1)))
	}
	w.padBlock()

	return appendStruct(nil, diskSuperblock{
		Magic:      0xE0F5E1E2,
		BlockBits:  blockBits,
		RootID:     uint16(w.tree.root.id),
		Inodes:     uint64(len(inodes)),
		Blocks:     w.nextBlock(),
		InodeBlock: uint32(tableStart / blockSize),
	})
}

// numberInodes sets the ID and the count of links of every inode in the tree, and returns the inodes in order of ID.
// The files of one directory are adjacent, so that listing the directory reads few blocks.
func numberInodes(root *inode) []*inode {
	var inodes []*inode
	offset := inodeSize // The ID 0 is left unused, because readdir(3) skips an entry with that inode number.
	add := func(file *inode) {
		file.id = uint64(offset / inodeUnit)
		offset += roundUp(inodeSize+len(file.xattrs), inodeSize)
		inodes = append(inodes, file)
	}

	add(root)
	root.links = 1 // for the root's "..", which leads to the root itself

	// The walk is breadth-first: inodes is also the queue, and grows during the loop.
	for i := 0; i < len(inodes); i++ {
		dir := inodes[i]
		if !dir.isDir() {
			continue
		}
		dir.links++ // for "."
		for _, name := range slices.Sorted(maps.Keys(dir.entries)) {
			file := dir.entries[name].inode
			if file.links == 0 { // A file with hard links is added only under its first name.
				add(file)
			}
			file.links++
			if file.isDir() {
				dir.links++ // for the subdirectory's ".."
			}
		}
	}
	return inodes
}

func roundUp(n, multiple int) int { return (n + multiple - 1) / multiple * multiple }

// writeDirectory appends a directory's entries, sorted by name. Each block has as many entries as fit, followed by
// their names. A name has at most maxNameLength bytes, so at least one entry always fits.
func (w *Writer) writeDirectory(dir *inode) {
	dir.entries["."] = entry{inode: dir}
	dir.entries[".."] = entry{inode: dir.parent}
	dir.block = w.nextBlock()

	names := slices.Sorted(maps.Keys(dir.entries))
	for len(names) > 0 {
		count := direntsInBlock(names)
		var block []byte
		nameOffset := count * direntSize
		for _, name := range names[:count] {
			file := dir.entries[name]
			dirent := diskDirent{ID: file.id, NameOffset: uint16(nameOffset), Type: direntTypes[file.mode&unix.S_IFMT]}
			block = appendStruct(block, dirent)
			nameOffset += len(name)
		}
		w.write(append(block, strings.Join(names[:count], "")...))
		dir.size = w.size - int64(dir.block)*blockSize // The size excludes the padding of the last block.
		w.padBlock()
		names = names[count:]
	}
}

// direntsInBlock returns how many of the first names fit into one block, together with their directory entries.
func direntsInBlock(names []string) int {
	used := 0
	for i, name := range names {
		used += direntSize + len(name)
		if used > blockSize {
			return i
		}
	}
	return len(names)
}

func encodeInode(file *inode, number uint32) []byte {
	const extendedFormat = 1
	// Despite its name, the count is a size: 1 for the header, and 1 for every 4 bytes after it.
	xattrCount := 0
	if len(file.xattrs) > 0 {
		xattrCount = 1 + (len(file.xattrs)-xattrHeaderSize)/4
	}
	encoded := appendStruct(nil, diskInode{
		Format:     extendedFormat,
		XattrCount: uint16(xattrCount),
		Mode:       file.mode,
		Size:       uint64(file.size),
		Block:      file.block,
		Number:     number,
		UID:        file.uid,
		GID:        file.gid,
		Mtime:      uint64(file.mtime),
		Links:      file.links,
	})
	return append(encoded, file.xattrs...)
}

// encodeDevice returns a device's number as Linux's new_encode_dev does.
func encodeDevice(major, minor int64) uint32 {
	minorLow, minorHigh := minor&0xff, minor&^0xff
	return uint32(minorLow | (major&0xfff)<<8 | minorHigh<<12)
}

const xattrHeaderSize = 12

// xattrPrefixes lists the starts of the names of extended attributes. The disk stores a prefix as its index in this
// list. The indexes 0 and 5 are not used here, and hold "".
var xattrPrefixes = []string{
	1: "user.", 2: "system.posix_acl_access", 3: "system.posix_acl_default", 4: "trusted.", 6: "security.",
}

// encodeXattrs picks the extended attributes out of a tar entry's PAX records, and returns them in the form in which
// the disk stores them after an inode.
func encodeXattrs(records map[string]string) ([]byte, error) {
	var encoded []byte
	for _, key := range slices.Sorted(maps.Keys(records)) {
		name, isXattr := strings.CutPrefix(key, "SCHILY.xattr.")
		index := slices.IndexFunc(xattrPrefixes, func(p string) bool { return p != "" && strings.HasPrefix(name, p) })
		// The "trusted.overlay." attributes are dropped. Overlayfs keeps its own records in them, so they would mislead the
		// guest's overlay.
		if !isXattr || index < 0 || strings.HasPrefix(name, "trusted.overlay.") {
			continue
		}

		suffix, value := name[len(xattrPrefixes[index]):], records[key]
		if len(suffix) > math.MaxUint8 || len(encoded)+len(value) > math.MaxUint16 {
			return nil, errors.New("the extended attributes are too long")
		}
		if encoded == nil {
			encoded = make([]byte, xattrHeaderSize)
		}
		// An entry is a struct erofs_xattr_entry, the rest of the name, the value, and padding to a multiple of 4 bytes.
		encoded = append(encoded, byte(len(suffix)), byte(index))
		encoded = binary.LittleEndian.AppendUint16(encoded, uint16(len(value)))
		encoded = append(encoded, suffix+value...)
		encoded = append(encoded, zeroBlock[:roundUp(len(encoded), 4)-len(encoded)]...)
	}
	return encoded, nil
}
