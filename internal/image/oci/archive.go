package oci

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/vivarium-sandbox/vivarium/internal/image/imagedisk"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// This file reads an image from a tar archive, without extracting the archive.

// ReadDockerArchive does the work of a [Filler] for an archive that `docker save` wrote.
func ReadDockerArchive(ctx context.Context, archive string, disk *imagedisk.Writer) (Config, error) {
	image, err := tarball.ImageFromPath(archive, nil)
	if err != nil {
		return Config{}, hint.Wrap(err, "write one image to the archive, uncompressed: `docker save IMAGE -o FILE`")
	}
	rawConfig, err := image.RawConfigFile()
	if err != nil {
		return Config{}, err
	}
	config, err := ReadConfig(bytes.NewReader(rawConfig))
	if err != nil {
		return Config{}, err
	}

	layers, err := image.Layers()
	if err != nil {
		return Config{}, err
	}
	if len(layers) > maxLayers {
		return Config{}, errTooManyLayers
	}
	for _, layer := range layers {
		if err := addLayer(ctx, disk, layer); err != nil {
			return Config{}, err
		}
	}
	return config, nil
}

// ReadOCIArchive does the work of a [Filler] for an archive that holds an OCI image layout.
func ReadOCIArchive(
	ctx context.Context, archive string, disk *imagedisk.Writer, progress func(string),
) (Config, error) {
	open := func(digest v1.Hash) (io.ReadCloser, error) {
		return openMember(archive, path.Join("blobs", digest.Algorithm, digest.Hex))
	}
	index, err := openMember(archive, "index.json")
	if err != nil {
		return Config{}, hint.Wrap(err, "write the archive uncompressed: `podman save --format oci-archive IMAGE -o FILE`")
	}
	manifest, err := findManifest(index, open)
	if err != nil {
		return Config{}, err
	}
	if err := checkSize(manifest, imagedisk.MaxSize); err != nil {
		return Config{}, err
	}
	return convert(ctx, disk, manifest, open, termtext.NewBar("Converting", layersSize(manifest), progress))
}

// findManifest returns the manifest of the image for this host's platform. document is the archive's index. An index
// lists manifests or further indexes, so findManifest descends until it reaches a manifest. It closes document.
func findManifest(document io.ReadCloser, open blobOpener) (*v1.Manifest, error) {
	const maxDepth = 4
	for range maxDepth {
		var parsed struct { // This type fits both a manifest and an index.
			v1.Manifest
			Manifests []v1.Descriptor `json:"manifests"`
		}
		err := json.NewDecoder(io.LimitReader(document, maxJSONSize)).Decode(&parsed)
		_ = document.Close()
		if err != nil {
			return nil, fmt.Errorf("reading the archive's manifest: %w", err)
		}
		isIndex := parsed.Manifests != nil
		if !isIndex {
			return &parsed.Manifest, nil
		}

		candidates := slices.DeleteFunc(parsed.Manifests, func(d v1.Descriptor) bool {
			return d.Platform != nil && !d.Platform.Satisfies(hostPlatform)
		})
		if len(candidates) != 1 {
			err := fmt.Errorf("the archive has %d images for %s", len(candidates), hostPlatform)
			return nil, hint.Wrap(err, "write exactly one such image to the archive")
		}
		document, err = open(candidates[0].Digest)
		if err != nil {
			return nil, err
		}
	}
	return nil, errors.Join(errors.New("the archive's indexes are nested too deeply"), document.Close())
}

// openMember opens one file of an uncompressed archive.
func openMember(archive, member string) (io.ReadCloser, error) {
	file, err := os.Open(archive)
	if err != nil {
		return nil, err
	}
	content, err := FindMember(file, member)
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return readCloser{Reader: content, Closer: file}, nil
}

// FindMember returns the content of the file named member in a tar archive.
func FindMember(archive io.Reader, member string) (io.Reader, error) {
	entries := tar.NewReader(archive)
	for {
		header, err := entries.Next()
		if err == io.EOF {
			return nil, fmt.Errorf("the archive has no %s", member)
		}
		if err != nil {
			return nil, fmt.Errorf("it is not a tar archive: %w", err)
		}
		if path.Clean(header.Name) == member {
			return entries, nil
		}
	}
}
