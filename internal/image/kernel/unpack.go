package kernel

import (
	"bytes"
	"compress/gzip"
	"context"
	"debug/elf"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// unpackedDir returns the cache directory for the decompressed forms of a kernel image and of its modules.
func unpackedDir(image string) (string, error) {
	key, err := hostfs.FileKey(image)
	if err != nil {
		return "", err
	}
	return hostfs.CacheDir("unpacked", key)
}

// Uncompressed returns the path of a decompressed copy of a kernel image, so that the guest need not decompress the
// kernel at boot. If the image cannot be decompressed, or QEMU could not start the result, the path is that of a link
// to the original image.
func Uncompressed(ctx context.Context, image string) (string, error) {
	return convert(ctx, image, "vmlinux", func(packed []byte) ([]byte, error) {
		executable, err := extract(packed)
		if err != nil || !hasPVHEntry(executable) {
			return packed, nil // This is no failure, because the compressed image boots too.
		}
		return executable, nil
	})
}

// convert applies change to a kernel image, caches the result under name, and returns the path of the cached file.
// If change returns its input, the cached file is a symbolic link to the image.
func convert(ctx context.Context, image, name string, change func([]byte) ([]byte, error)) (string, error) {
	dir, err := unpackedDir(image)
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, name)
	return path, hostfs.MakeOnce(ctx, path, func(scratch string) error {
		original, err := os.ReadFile(image)
		if err != nil {
			return err
		}
		changed, err := change(original)
		if err != nil {
			return err
		}
		if bytes.Equal(changed, original) {
			return os.Symlink(image, scratch)
		}
		return hostfs.WriteFile(scratch, changed)
	})
}

// extract returns the ELF file inside an x86 image.
func extract(image []byte) ([]byte, error) {
	if !isBzImage(image) {
		return nil, errors.ErrUnsupported
	}

	// These are the offsets of fields in the x86 boot header.
	const (
		setupSectors  = 0x1f1
		payloadOffset = 0x248
		payloadLength = 0x24c
	)
	const sectorSize = 512
	setupSize := (int(image[setupSectors]) + 1) * sectorSize // The field does not count the boot sector.
	start := setupSize + int(binary.LittleEndian.Uint32(image[payloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(image[payloadLength:]))

	// The payload ends with its decompressed size. The size is part of the gzip format, but must be cut off for the other
	// formats.
	const sizeSuffix = 4
	if end > len(image) || end-start < sizeSuffix {
		return nil, io.ErrUnexpectedEOF
	}
	if !bytes.HasPrefix(image[start:], gzipMagic) {
		end -= sizeSuffix
	}
	return decompress(image[start:end])
}

var (
	gzipMagic = []byte{0x1f, 0x8b}
	xzMagic   = []byte("\xfd7zXZ")
	zstdMagic = []byte{0x28, 0xb5, 0x2f, 0xfd}
)

// decompress decompresses gzip, xz or zstd data. For any other format, it returns [errors.ErrUnsupported].
func decompress(packed []byte) ([]byte, error) {
	reader, err := newDecompressor(packed)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(reader)
}

func newDecompressor(packed []byte) (io.Reader, error) {
	source := bytes.NewReader(packed)
	switch {
	case bytes.HasPrefix(packed, gzipMagic):
		return gzip.NewReader(source)
	case bytes.HasPrefix(packed, xzMagic):
		return xz.NewReader(source)
	case bytes.HasPrefix(packed, zstdMagic):
		return zstd.NewReader(source, zstd.WithDecoderConcurrency(1))
	}
	return nil, errors.ErrUnsupported
}

// hasPVHEntry reports whether an ELF kernel has the note for the PVH entry point, where QEMU starts an ELF kernel.
func hasPVHEntry(executable []byte) bool {
	// This is the note's type, XEN_ELFNOTE_PHYS32_ENTRY, followed by the name of its owner.
	const pvhNote = "\x12\x00\x00\x00Xen\x00"

	file, err := elf.NewFile(bytes.NewReader(executable))
	if err != nil {
		return false
	}
	for _, segment := range file.Progs {
		if segment.Type != elf.PT_NOTE {
			continue
		}
		notes, _ := io.ReadAll(segment.Open())
		if bytes.Contains(notes, []byte(pvhNote)) {
			return true
		}
	}
	return false
}
