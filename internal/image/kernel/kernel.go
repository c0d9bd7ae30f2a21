// Package kernel finds or downloads a distribution's Linux kernel for guests that boot the image "host", and prepares
// the kernel for a fast boot. Nothing in the package needs root.
package kernel

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// A Kernel is a kernel image, such as a vmlinuz file, and the modules built with it.
type Kernel struct {
	Image   string `json:"image"`
	Release string `json:"release"`
	// Modules is the directory that holds modules.dep.
	Modules string `json:"modules"`
}

// ErrNotFound is the error that [Find] returns if a kernel would have to be downloaded.
var ErrNotFound = errors.New("no kernel that a guest can use is installed or cached")

// Find returns the kernel that VIVARIUM_KERNEL names, or else a kernel that was downloaded before, or else the newest
// installed kernel that can run a guest. If a kernel is too old for jails, Find returns it only as a last resort.
func Find() (Kernel, error) {
	named := os.Getenv("VIVARIUM_KERNEL")
	if named != "" {
		k, err := locateAndCheck(named)
		if err != nil {
			return k, hint.Wrap(fmt.Errorf("VIVARIUM_KERNEL: %w", err),
				"name a vmlinuz whose modules, indexed by depmod, are in ../lib/modules/RELEASE relative to its directory, "+
					"or in /lib/modules/RELEASE")
		}
		return k, nil
	}

	downloaded, err := downloadDir()
	if err != nil {
		return Kernel{}, err
	}
	var tooOld []Kernel
	for _, image := range append(imagesIn(downloaded), imagesIn("/")...) {
		k, err := locateAndCheck(image)
		if err != nil {
			continue
		}
		if k.CheckJails() == nil {
			return k, nil
		}
		tooOld = append(tooOld, k)
	}
	if len(tooOld) == 0 {
		return Kernel{}, ErrNotFound
	}
	return tooOld[0], nil
}

// CheckJails returns an error if the kernel is too old to run a task in a jail.
// A jail needs overlayfs on top of an ID-mapped mount, which came with Linux 5.19.
func (k Kernel) CheckJails() error {
	var major, minor int
	if _, err := fmt.Sscanf(k.Release, "%d.%d", &major, &minor); err != nil {
		return nil // A release with an unusual name is assumed to be recent enough.
	}
	if major > 5 || (major == 5 && minor >= 19) {
		return nil
	}

	advice := "install a newer kernel, or point VIVARIUM_KERNEL at one"
	downloaded, err := downloadDir()
	if err == nil && hostfs.Within(k.Image, downloaded) {
		advice = "stop your sandboxes and delete " + downloaded + " to download a newer kernel, or " + advice
	}
	return hint.Wrap(fmt.Errorf("the guest's kernel is %s, and a jailed task needs 5.19 or later", k.Release), advice)
}

// Get is like [Find], but downloads a kernel if Find finds none.
func Get(ctx context.Context, progress func(string)) (Kernel, error) {
	k, err := Find()
	if !errors.Is(err, ErrNotFound) {
		return k, err
	}

	if err := CheckDownload(); err != nil {
		return Kernel{}, err
	}
	dir, err := downloadDir()
	if err != nil {
		return Kernel{}, err
	}
	err = hostfs.MakeOnce(ctx, dir, func(scratch string) error { return download(ctx, scratch, progress) })
	if err != nil {
		return Kernel{}, hint.Wrap(fmt.Errorf("getting a kernel for the guest: %w", err),
			"check the network, install your distribution's kernel package, or point VIVARIUM_KERNEL at a vmlinuz")
	}

	k, err = Find()
	if err != nil {
		return k, hint.Wrap(err, "the download is damaged: delete "+dir)
	}
	return k, nil
}

func downloadDir() (string, error) { return hostfs.CacheDir("kernel") }

// imagesIn lists the kernel images below a root, newest first.
func imagesIn(root string) []string {
	var images []string
	for _, pattern := range []string{"boot/vmlinuz-*", "usr/lib/modules/*/vmlinuz", "lib/modules/*/vmlinuz"} {
		found, _ := fs.Glob(os.DirFS(root), pattern)
		for _, name := range found {
			images = append(images, filepath.Join(root, name))
		}
	}
	slices.SortStableFunc(images, func(a, b string) int { return modTime(b).Compare(modTime(a)) })
	return images
}

// modTime returns the time at which a file was last modified, or the zero time if the file cannot be examined.
func modTime(path string) time.Time {
	info, err := os.Stat(path)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// locate finds the release and the modules of an image.
func locate(image string) (Kernel, error) {
	image, err := filepath.Abs(image)
	if err != nil {
		return Kernel{}, err
	}
	k := Kernel{Image: hostfs.Resolve(image)}
	k.Release, err = readRelease(k.Image)
	if err != nil {
		return k, err
	}

	dir := filepath.Dir(k.Image)
	candidates := []string{
		dir,
		dir + "/../lib/modules/" + k.Release,
		dir + "/../usr/lib/modules/" + k.Release,
		"/lib/modules/" + k.Release,
	}
	for _, modules := range candidates {
		if _, err := os.Stat(modules + "/modules.builtin"); err != nil {
			continue
		}
		k.Modules = hostfs.Resolve(modules)
		return k, nil
	}
	return k, fmt.Errorf("found no modules for kernel %s", k.Release)
}

// locateAndCheck is like locate, but also checks that the kernel has every [Essential] driver.
func locateAndCheck(image string) (Kernel, error) {
	k, err := locate(image)
	if err != nil {
		return k, err
	}
	index, err := k.index()
	if err != nil {
		return k, err
	}
	for _, name := range Essential {
		if _, ok := index[name]; !ok {
			return k, fmt.Errorf("kernel %s has no %s", k.Release, name)
		}
	}
	return k, nil
}

// readRelease returns the kernel release in an x86 image's header. For any other image, it takes the release from the
// name of the file, or else from the name of the file's directory.
func readRelease(image string) (string, error) {
	file, err := os.Open(image)
	if err != nil {
		return "", err
	}
	defer file.Close()
	const headSize = 128 << 10 // The version string's offset has 16 bits, so the string starts well within this size.
	head, err := io.ReadAll(io.LimitReader(file, headSize))
	if err != nil {
		return "", err
	}
	if isBzImage(head) {
		// versionField holds the offset of the version string, counted from base. The release is the string's first word.
		const versionField, base = 0x20e, 0x200
		start := base + int(binary.LittleEndian.Uint16(head[versionField:]))
		version := head[min(len(head), start):]
		end := bytes.IndexAny(version, " \x00")
		if end > 0 {
			return string(version[:end]), nil
		}
	}
	if _, version, ok := strings.Cut(filepath.Base(image), "-"); ok {
		return version, nil
	}
	return filepath.Base(filepath.Dir(image)), nil
}

// isBzImage reports whether an image has the x86 boot header that Documentation/arch/x86/boot.rst describes.
func isBzImage(image []byte) bool {
	const magicOffset, headerEnd = 0x202, 0x250
	return len(image) >= headerEnd && string(image[magicOffset:magicOffset+4]) == "HdrS"
}
