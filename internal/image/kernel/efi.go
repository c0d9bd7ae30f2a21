package kernel

import (
	"bytes"
	"context"
	"debug/pe"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"runtime"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// Loadable returns a form of a kernel image that QEMU can load, with KVM or without.
// On arm64, distributions wrap the kernel in EFI executables that only firmware can run.
func Loadable(ctx context.Context, image string) (string, error) {
	if runtime.GOARCH != "arm64" {
		return image, nil
	}
	path, err := convert(ctx, image, "Image", unwrapEFI)
	if err != nil {
		return "", hint.Wrap(fmt.Errorf("unpacking the kernel %s: %w", image, err),
			"point VIVARIUM_KERNEL at an uncompressed kernel")
	}
	return path, nil
}

// unwrapEFI removes the EFI wrappers around a kernel. There are two kinds, and an image may have both: a stub holds the
// kernel as a section, and a zboot image holds the kernel compressed. An image with no wrapper is returned unchanged.
func unwrapEFI(image []byte) ([]byte, error) {
	image, err := unwrapStub(image)
	if err != nil {
		return nil, err
	}
	if isZboot(image) {
		return unpackZboot(image)
	}
	return image, nil
}

// unwrapStub returns the section ".linux" of an EFI stub, as Ubuntu ships it. It returns any other image unchanged.
func unwrapStub(image []byte) ([]byte, error) {
	executable, err := pe.NewFile(bytes.NewReader(image))
	if err != nil || !bytes.HasPrefix(image, []byte("MZ")) {
		return image, nil // The image is not an EFI executable, so it is not a stub.
	}
	section := executable.Section(".linux")
	if section == nil {
		return image, nil
	}
	// The file pads each section. VirtualSize is the size without that padding.
	return io.ReadAll(io.LimitReader(section.Open(), int64(section.VirtualSize)))
}

// These are the offsets of fields in a zboot image's header. See drivers/firmware/efi/libstub/zboot-header.S in Linux.
const (
	zbootMagic         = 4
	zbootPayloadOffset = 8
	zbootPayloadSize   = 12
	zbootCompression   = 24
	zbootHeaderEnd     = 56
)

func isZboot(image []byte) bool {
	return len(image) >= zbootHeaderEnd &&
		bytes.HasPrefix(image, []byte("MZ")) &&
		bytes.HasPrefix(image[zbootMagic:], []byte("zimg"))
}

// unpackZboot returns the kernel in a zboot image, which is the form that Fedora ships. vivarium must unpack the image
// itself, because QEMU 10.1 unpacks only zboot images that use gzip.
func unpackZboot(image []byte) ([]byte, error) {
	start := int(binary.LittleEndian.Uint32(image[zbootPayloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(image[zbootPayloadSize:]))
	if end > len(image) {
		return nil, io.ErrUnexpectedEOF
	}
	kernel, err := decompress(image[start:end])
	if errors.Is(err, errors.ErrUnsupported) {
		name, _, _ := bytes.Cut(image[zbootCompression:zbootHeaderEnd], []byte{0})
		return nil, fmt.Errorf("it is compressed with %q, and vivarium reads only gzip, xz and zstd", name)
	}
	return kernel, err
}
