// Package oci fetches container images and other artifacts, and keeps them in vivarium's cache.
//
// A registry, an archive and everything in them are untrusted. Each download is checked against its digest, and becomes
// visible in the cache only when it is complete. No layer is ever unpacked on the host: package imagedisk converts the
// layers into a disk.
package oci

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/vivarium-sandbox/vivarium/internal/image/imagedisk"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// These are the directories of the cache that this package and package imagebuild use.
const (
	// ImagesDir has a directory for each [Image], named by its ID.
	ImagesDir = "images"
	// DownloadsDir has the base images and features that builds use. [DownloadNames] returns their names.
	DownloadsDir = "downloads"
	// BuildersDir has the disk of each sandbox's builder guest.
	BuildersDir = "builders"
)

const (
	diskName   = "disk.erofs"
	configName = "config.json"
	// maxJSONSize limits a manifest or an image's configuration.
	maxJSONSize = 4 << 20
	maxLayers   = 256
)

// An Image is a container image in the cache, in the form that a guest boots.
type Image struct {
	// Disk is the path of the disk with the image's files.
	Disk string
	Config
}

// A Config holds the settings that come with an image.
type Config struct {
	Env    []string
	User   string
	Labels map[string]string
}

// ReadConfig decodes an image's configuration, and checks that this host can run the image.
func ReadConfig(r io.Reader) (Config, error) {
	var file struct {
		OS, Architecture string
		Config           Config
	}
	if err := json.NewDecoder(io.LimitReader(r, maxJSONSize)).Decode(&file); err != nil {
		return Config{}, fmt.Errorf("reading the image's configuration: %w", err)
	}
	isOtherOS := file.OS != "" && file.OS != "linux"
	isOtherArch := file.Architecture != "" && file.Architecture != runtime.GOARCH
	if isOtherOS || isOtherArch {
		err := fmt.Errorf("the image is for %s/%s, and this host runs %s", file.OS, file.Architecture, hostPlatform)
		return Config{}, hint.Wrap(err, "use an image that is built for this host")
	}
	return file.Config, nil
}

var hostPlatform = v1.Platform{OS: "linux", Architecture: runtime.GOARCH}

// IsCached reports whether the cache has the image with the given ID.
func IsCached(id string) bool {
	dir, err := hostfs.CacheDir(ImagesDir, id)
	if err != nil || id == "" {
		return false
	}
	_, err = os.Stat(dir)
	return err == nil
}

// A Filler writes the layers of an image to a disk, and returns the image's configuration.
// It may keep temporary files in the directory scratch.
type Filler func(disk *imagedisk.Writer, scratch string) (Config, error)

// Make returns the image with the given ID. If the cache lacks the image, Make first calls fill to produce it.
func Make(ctx context.Context, id string, fill Filler) (Image, error) {
	dir, err := hostfs.CacheDir(ImagesDir, id)
	if err != nil {
		return Image{}, err
	}
	if err := hostfs.MakeOnce(ctx, dir, func(partial string) error { return writeImage(partial, fill) }); err != nil {
		return Image{}, err
	}

	image := Image{Disk: filepath.Join(dir, diskName)}
	content, err := os.ReadFile(filepath.Join(dir, configName))
	if err != nil {
		return Image{}, hint.Wrap(err, "delete "+dir+", and try again")
	}
	err = json.Unmarshal(content, &image.Config)
	return image, err
}

func writeImage(dir string, fill Filler) error {
	scratch := filepath.Join(dir, "scratch")
	if err := os.MkdirAll(scratch, 0o700); err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(dir, diskName))
	if err != nil {
		return err
	}
	defer file.Close()

	disk := imagedisk.NewWriter(file)
	config, err := fill(disk, scratch)
	if err != nil {
		return err
	}
	encoded, _ := json.Marshal(config) // A Config holds only strings.
	return errors.Join(os.RemoveAll(scratch), disk.Close(), hostfs.WriteFile(filepath.Join(dir, configName), encoded))
}

var errTooManyLayers = hint.Wrap(errors.New("the image has more than 256 layers"), "merge some of its layers")

// checkSize refuses an image if its manifest shows too many layers, too large a configuration, or layers of more than
// maxSize bytes in total.
func checkSize(manifest *v1.Manifest, maxSize int64) error {
	if len(manifest.Layers) > maxLayers {
		return errTooManyLayers
	}
	if manifest.Config.Size > maxJSONSize || manifest.Config.Size < 0 {
		return hint.Wrap(errors.New("the image has a configuration of over 4 MiB"), "use another image")
	}
	remaining := maxSize
	for _, layer := range manifest.Layers {
		if layer.Size < 0 || layer.Size > remaining {
			return imagedisk.ErrTooLarge
		}
		remaining -= layer.Size
	}
	return nil
}
