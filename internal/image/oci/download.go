package oci

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"

	"github.com/vivarium-sandbox/vivarium/internal/image/imagedisk"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A downloaded image is a directory in the format that Buildah calls "dir": it has the manifest, and each blob under
// the hexadecimal digits of its digest.
const manifestName = "manifest.json"

// Latest returns the digest that a reference stands for at present. For an image with several platforms, Latest returns
// the digest of the image's index, so a team can share one pin across architectures. The reference may also be the
// HTTPS address of a feature's archive.
func (c *Client) Latest(ctx context.Context, ref string) (string, error) {
	if isURL(ref) {
		digest, err := c.downloadURL(ctx, ref, io.Discard)
		return digest, c.explain(ctx, ref, err)
	}
	parsed, err := name.ParseReference(ref)
	if err != nil {
		return "", err
	}
	descriptor, err := c.getManifest(ctx, parsed)
	if err != nil {
		return "", c.explain(ctx, ref, err)
	}
	return descriptor.Digest.String(), nil
}

func isURL(ref string) bool { return strings.Contains(ref, "://") }

// FromRegistry returns a [Filler] that downloads the image ref, at the given digest, and converts it to a disk.
func (c *Client) FromRegistry(ctx context.Context, ref, digest string) Filler {
	return func(disk *imagedisk.Writer, scratch string) (Config, error) {
		manifest, err := c.download(ctx, ref, digest, scratch, imagedisk.MaxSize)
		if err != nil {
			return Config{}, c.explain(ctx, ref, err)
		}
		open := func(blob v1.Hash) (io.ReadCloser, error) { return os.Open(filepath.Join(scratch, blob.Hex)) }
		config, err := convert(ctx, disk, manifest, open, termtext.NewBar("Converting", layersSize(manifest), c.progress))
		if err != nil {
			return Config{}, fmt.Errorf("converting %s: %w", ref, err)
		}
		return config, nil
	}
}

// The kinds of download.
const (
	baseKind    = "base"
	featureKind = "feature"
)

// maxFeatureSize limits the archive of a feature.
const maxFeatureSize = 256 << 20

// DownloadNames returns the names under which [DownloadsDir] may store ref at the given digest.
func DownloadNames(ref, digest string) []string {
	return []string{hostfs.Key(baseKind, ref, digest), hostfs.Key(featureKind, ref, digest)}
}

// Base returns the directory of a base image, and first downloads the image if the cache lacks it.
func (c *Client) Base(ctx context.Context, ref, digest string) (string, error) {
	return c.downloadOnce(ctx, baseKind, ref, digest, func(dir string) error {
		_, err := c.download(ctx, ref, digest, dir, imagedisk.MaxSize)
		return err
	})
}

// Feature returns the path of a feature's archive, and first downloads the archive if the cache lacks it.
func (c *Client) Feature(ctx context.Context, ref, digest string) (string, error) {
	const archiveName = "feature.tar"
	dir, err := c.downloadOnce(ctx, featureKind, ref, digest, func(dir string) error {
		archive := filepath.Join(dir, archiveName)
		if isURL(ref) {
			return c.saveURL(ctx, ref, digest, archive)
		}
		manifest, err := c.download(ctx, ref, digest, dir, maxFeatureSize)
		if err != nil {
			return err
		}
		if len(manifest.Layers) != 1 {
			return hint.Wrap(errors.New("it is not a devcontainer feature"), "check the name")
		}
		// A feature's only layer is its archive.
		return os.Link(filepath.Join(dir, manifest.Layers[0].Digest.Hex), archive)
	})
	return filepath.Join(dir, archiveName), err
}

// downloadOnce returns the directory of a download in [DownloadsDir]. If the directory is missing, downloadOnce first
// calls fill to write the download's files.
func (c *Client) downloadOnce(ctx context.Context, kind, ref, digest string, fill func(string) error) (string, error) {
	dir, err := hostfs.CacheDir(DownloadsDir, hostfs.Key(kind, ref, digest))
	if err != nil {
		return "", err
	}
	err = hostfs.MakeOnce(ctx, dir, func(partial string) error {
		if err := os.MkdirAll(partial, 0o700); err != nil {
			return err
		}
		if err := fill(partial); err != nil {
			return err
		}
		return syncFiles(partial)
	})
	return dir, c.explain(ctx, ref, err)
}

// syncFiles syncs the files in dir, so that a power cut cannot leave an incomplete download that looks complete.
func syncFiles(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		file, err := os.Open(filepath.Join(dir, entry.Name()))
		if err != nil {
			return err
		}
		if err := errors.Join(file.Sync(), file.Close()); err != nil {
			return err
		}
	}
	return nil
}

// download writes an image's manifest and blobs to dir, unless its layers have more than maxSize bytes.
func (c *Client) download(ctx context.Context, ref, digest, dir string, maxSize int64) (*v1.Manifest, error) {
	const parallelDownloads = 3
	parsed, err := name.ParseReference(ref)
	if err != nil {
		return nil, err
	}
	c.progress(fmt.Sprintf("Pulling %s (%.19s)", ref, digest)) // "sha256:" and 12 digits

	downloads, ctx := errgroup.WithContext(ctx)
	downloads.SetLimit(parallelDownloads)
	descriptor, err := c.getManifest(ctx, parsed.Context().Digest(digest))
	if err != nil {
		return nil, err
	}
	image, err := descriptor.Image()
	if err != nil {
		return nil, hint.Wrap(err, "use an image that is built for "+hostPlatform.String())
	}
	clientBudget := imagedisk.MaxSize - c.downloaded
	manifest, err := saveManifest(image, dir, min(maxSize, clientBudget))
	if err != nil {
		return nil, err
	}
	c.downloaded += layersSize(manifest)

	bar := termtext.NewBar("Downloading", layersSize(manifest), c.progress)
	started := map[v1.Hash]bool{}
	for _, layer := range manifest.Layers {
		if started[layer.Digest] { // An image may have the same layer twice.
			bar.Add(layer.Size)
			continue
		}
		started[layer.Digest] = true
		downloads.Go(func() error { return saveLayer(ctx, image, layer.Digest, dir, bar) })
	}
	return manifest, downloads.Wait()
}

// saveManifest checks an image's manifest, and writes it to dir together with the image's configuration.
func saveManifest(image v1.Image, dir string, maxSize int64) (*v1.Manifest, error) {
	manifest, err := image.Manifest()
	if err != nil {
		return nil, err
	}
	if err := checkSize(manifest, maxSize); err != nil {
		return nil, err
	}
	rawManifest, err := image.RawManifest()
	if err != nil {
		return nil, err
	}
	if err := hostfs.WriteFile(filepath.Join(dir, manifestName), rawManifest); err != nil {
		return nil, err
	}
	if !manifest.Config.MediaType.IsConfig() { // A feature has no configuration.
		return manifest, nil
	}

	rawConfig, err := image.RawConfigFile()
	if err != nil {
		return nil, err
	}
	if _, err := ReadConfig(strings.NewReader(string(rawConfig))); err != nil {
		return nil, err
	}
	// The "dir" format also requires a file named "version".
	return manifest, errors.Join(
		hostfs.WriteFile(filepath.Join(dir, manifest.Config.Digest.Hex), rawConfig),
		hostfs.WriteFile(filepath.Join(dir, "version"), []byte("Directory Transport Version: 1.1\n")),
	)
}

// saveLayer downloads a layer. The registry library retries a failed request, and saveLayer retries a download that
// breaks off midway.
func saveLayer(ctx context.Context, image v1.Image, digest v1.Hash, dir string, bar *termtext.Bar) error {
	const attempts = 3
	layer, err := image.LayerByDigest(digest)
	if err != nil {
		return err
	}
	for attempt := 1; ; attempt++ {
		content, err := layer.Compressed() // The reader checks the size and the digest.
		if err != nil {
			return err
		}
		size, err := saveBlob(filepath.Join(dir, digest.Hex), content, bar)
		if err == nil {
			return nil
		}
		canRetry := attempt < attempts && ctx.Err() == nil && !errors.Is(err, syscall.ENOSPC)
		if !canRetry {
			return err
		}
		bar.Add(-size) // The next attempt starts from the beginning.
	}
}

// saveBlob writes content to a file, and closes content.
func saveBlob(path string, content io.ReadCloser, bar *termtext.Bar) (int64, error) {
	defer content.Close()
	file, err := os.Create(path)
	if err != nil {
		return 0, err
	}
	size, err := io.CopyBuffer(io.MultiWriter(file, bar), content, make([]byte, 256<<10))
	return size, errors.Join(err, file.Close())
}

func (c *Client) saveURL(ctx context.Context, address, wantDigest, path string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	digest, err := c.downloadURL(ctx, address, file)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	if digest != wantDigest {
		return hint.Wrap(errors.New("its content has changed since it was pinned"), "`vivarium update` pins the new content")
	}
	return nil
}

// downloadURL copies a feature's archive to w, and returns its digest.
func (c *Client) downloadURL(ctx context.Context, address string, w io.Writer) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return "", err
	}
	response, err := (&http.Client{Transport: limitedTransport{c.transport}, Timeout: 10 * time.Minute}).Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("the server answered with status %d", response.StatusCode)
	}

	hash := sha256.New()
	size, err := io.Copy(io.MultiWriter(w, hash), io.LimitReader(response.Body, maxFeatureSize+1))
	if size > maxFeatureSize {
		return "", hint.Wrap(errors.New("it has more than 256 MiB"), "check the address")
	}
	return fmt.Sprintf("sha256:%x", hash.Sum(nil)), err
}
