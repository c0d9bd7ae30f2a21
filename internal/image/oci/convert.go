package oci

import (
	"context"
	"fmt"
	"io"
	"os"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/vivarium-sandbox/vivarium/internal/image/imagedisk"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A blobOpener opens a blob that is stored on this host.
type blobOpener func(digest v1.Hash) (io.ReadCloser, error)

// convert writes the layers of a manifest to a disk, and returns the image's configuration.
func convert(
	ctx context.Context, disk *imagedisk.Writer, manifest *v1.Manifest, open blobOpener, bar *termtext.Bar,
) (Config, error) {
	configBlob, err := open(manifest.Config.Digest)
	if err != nil {
		return Config{}, err
	}
	defer configBlob.Close()
	config, err := ReadConfig(configBlob)
	if err != nil {
		return Config{}, err
	}

	for _, descriptor := range manifest.Layers {
		// This wrapper detects whether the layer is gzip, zstd or a plain archive.
		layer, err := partial.CompressedToLayer(storedLayer{descriptor: descriptor, open: open, bar: bar})
		if err != nil {
			return Config{}, err
		}
		if err := addLayer(ctx, disk, layer); err != nil {
			return Config{}, fmt.Errorf("layer %.19s: %w", descriptor.Digest, err) // "sha256:" and 12 digits
		}
	}
	return config, nil
}

func addLayer(ctx context.Context, disk *imagedisk.Writer, layer v1.Layer) error {
	archive, err := layer.Uncompressed()
	if err != nil {
		return err
	}
	defer archive.Close()
	return disk.AddLayer(cancellableReader{ctx: ctx, Reader: archive})
}

type cancellableReader struct {
	ctx context.Context
	io.Reader
}

func (r cancellableReader) Read(p []byte) (int, error) {
	if r.ctx.Err() != nil {
		return 0, context.Cause(r.ctx)
	}
	return r.Reader.Read(p)
}

// A storedLayer implements [partial.CompressedLayer].
type storedLayer struct {
	descriptor v1.Descriptor
	open       blobOpener
	// bar is the progress bar. It advances by the bytes that are written to it, so it gets a copy of what is read.
	bar io.Writer
}

func (l storedLayer) Digest() (v1.Hash, error)            { return l.descriptor.Digest, nil }
func (l storedLayer) Size() (int64, error)                { return l.descriptor.Size, nil }
func (l storedLayer) MediaType() (types.MediaType, error) { return l.descriptor.MediaType, nil }

func (l storedLayer) Compressed() (io.ReadCloser, error) {
	blob, err := l.open(l.descriptor.Digest)
	if err != nil {
		return nil, err
	}
	return readCloser{Reader: io.TeeReader(blob, l.bar), Closer: blob}, nil
}

type readCloser struct {
	io.Reader
	io.Closer
}

func layersSize(manifest *v1.Manifest) int64 {
	var size int64
	for _, layer := range manifest.Layers {
		size += layer.Size
	}
	return size
}

// OpenArchive opens a tar archive of the host, and decompresses it if necessary.
func OpenArchive(path string) (io.ReadCloser, error) {
	// The archive is treated as a layer, because the registry library detects how a layer is compressed.
	open := func(v1.Hash) (io.ReadCloser, error) { return os.Open(path) }
	layer, err := partial.CompressedToLayer(storedLayer{open: open, bar: io.Discard})
	if err != nil {
		return nil, err
	}
	return layer.Uncompressed()
}
