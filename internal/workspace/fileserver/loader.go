//go:build linux

package fileserver

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"io"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// This file implements [proto.Export.Loader], which changes the dynamic loader that an export's executables ask for.

// A patch replaces a range of bytes in what the guest reads from a file. The host's file does not change.
type patch struct {
	offset  int64
	content []byte
}

// apply changes data, which was read from the file at offset.
func (p patch) apply(data []byte, offset int64) {
	start := max(p.offset, offset)
	end := min(p.offset+int64(len(p.content)), offset+int64(len(data)))
	if start < end {
		copy(data[start-offset:end-offset], p.content[start-p.offset:])
	}
}

// loaderPatch returns the patch that makes a 64-bit ELF executable ask for another dynamic loader. The patch is empty
// for any other file, and also if the executable's loader is not loader.From.
func loaderPatch(file io.ReaderAt, loader proto.Loader) patch {
	const maxSegments = 64
	var header elf.Header64
	if readStruct(file, 0, &header) != nil || !bytes.HasPrefix(header.Ident[:], []byte(elf.ELFMAG)) {
		return patch{}
	}
	segments := make([]elf.Prog64, min(header.Phnum, maxSegments))
	if elf.Class(header.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 || readStruct(file, header.Phoff, segments) != nil {
		return patch{}
	}

	for _, segment := range segments {
		if elf.ProgType(segment.Type) != elf.PT_INTERP { // PT_INTERP holds the loader's path, which ends in a NUL.
			continue
		}
		name := make([]byte, len(loader.From)+1)
		if readStruct(file, segment.Off, name) != nil || string(name) != loader.From+"\x00" {
			return patch{}
		}
		clear(name) // The new path may be shorter, and is padded with NULs.
		copy(name, loader.To)
		return patch{offset: int64(segment.Off), content: name}
	}
	return patch{}
}

func readStruct(file io.ReaderAt, offset uint64, into any) error {
	return binary.Read(io.NewSectionReader(file, int64(offset), int64(binary.Size(into))), binary.NativeEndian, into)
}
