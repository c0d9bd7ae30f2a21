// Package disk owns the disk of a guest. A VM's disk is a sparse, raw ext4 image. A container's disk is a
// directory with the same content.
package disk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/sys/failpoint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// The names of a disk in its sandbox's state directory.
const (
	ImageFile = "disk.img"
	DirName   = "disk"
)

// ErrWrongKind means that a container was asked to use a VM's disk, or a VM was asked to use a container's disk.
var ErrWrongKind = errors.New("a VM and a container cannot open each other's disks")

// Exists reports whether dir holds a disk of either kind.
func Exists(dir string) bool { return has(dir, ImageFile) || has(dir, DirName) }

func has(dir, name string) bool {
	_, err := os.Lstat(filepath.Join(dir, name))
	return err == nil
}

// Check returns an error if the disk in dir cannot be used by a sandbox: the disk is of the wrong kind, or is larger
// than the sandbox's disk size.
func Check(dir string, sandbox *config.Sandbox) error {
	otherKind := ImageFile
	if isVM := caps.Of(sandbox.Backend()).HasKernel; isVM {
		otherKind = DirName
	}
	if has(dir, otherKind) {
		return hint.Wrap(ErrWrongKind, "keep the isolation, or save what you need with `vivarium cp` or `pull`, "+
			"and then `vivarium apply --fresh --force`")
	}

	info, err := os.Stat(filepath.Join(dir, ImageFile))
	if err != nil {
		return nil // There is no disk yet, or it is a container's directory, which has no fixed size.
	}
	if info.Size() <= int64(sandbox.Disk) {
		return nil
	}
	err = fmt.Errorf("the disk is %s, and cannot shrink to %s", config.Size(info.Size()), sandbox.Disk)
	return hint.Wrap(err, "keep the size, or discard what is on the disk with `vivarium apply --fresh --force`")
}

// Open returns the disk in dir, and creates the disk if there is none. mkfs is the path of mkfs.ext4.
//
// throwaway says that the disk will not outlive the guest. A throwaway VM gets an unlinked image file, so that no crash
// can leave the file behind.
func Open(ctx context.Context, dir string, sandbox *config.Sandbox, mkfs string, throwaway bool) (*os.File, error) {
	isVM := caps.Of(sandbox.Backend()).HasKernel
	if isVM && throwaway {
		return createUnnamedImage(ctx, sandbox.Disk, mkfs)
	}
	if err := Check(dir, sandbox); err != nil {
		return nil, err
	}
	if isVM {
		return openImage(ctx, filepath.Join(dir, ImageFile), sandbox.Disk, mkfs)
	}

	path := filepath.Join(dir, DirName)
	if err := os.MkdirAll(path, 0o755); err != nil {
		return nil, err
	}
	return os.Open(path)
}

func openImage(ctx context.Context, path string, size config.Size, mkfs string) (*os.File, error) {
	err := hostfs.MakeOnce(ctx, path, func(scratch string) error {
		image, err := os.OpenFile(scratch, os.O_CREATE|os.O_RDWR, 0o600)
		if err != nil {
			return err
		}
		formatErr := format(ctx, image, size, mkfs)
		return errors.Join(formatErr, image.Close(), failpoint.Step()) // Step lets a test inject a fault here.
	})
	if err != nil {
		return nil, err
	}

	// If the sandbox asks for a larger disk than before, the guest grows its file system to match.
	if err := os.Truncate(path, int64(size)); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

func createUnnamedImage(ctx context.Context, size config.Size, mkfs string) (*os.File, error) {
	image, err := CreateUnnamed()
	if err != nil {
		return nil, err
	}
	// The file system needs no journal, since nothing will ever be recovered from it.
	if err := format(ctx, image, size, mkfs, "-O", "^has_journal"); err != nil {
		_ = image.Close()
		return nil, err
	}
	return image, nil
}

// CreateUnnamed returns an empty, unlinked file for a throwaway VM's disk.
func CreateUnnamed() (*os.File, error) {
	dir, err := hostfs.CacheDir() // not the temporary directory, which is often in memory
	if err != nil {
		return nil, err
	}
	if file, err := os.OpenFile(dir, os.O_RDWR|hostfs.OpenUnnamed, 0o600); err == nil {
		return file, nil
	}

	// Not every file system supports O_TMPFILE.
	file, err := os.CreateTemp(dir, "disk")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

// format makes an ext4 file system in image. It writes almost nothing, so the image stays sparse until the guest uses
// it. The image may have no path, so mkfs inherits it as descriptor 3.
func format(ctx context.Context, image *os.File, size config.Size, mkfs string, options ...string) error {
	hostfs.DisableCopyOnWrite(image)
	if err := image.Truncate(int64(size)); err != nil {
		return formatError(ctx, err)
	}

	args := slices.Concat(options, []string{
		"-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0",
		"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard", "/proc/self/fd/3",
	})
	cmd := hostcmd.Command(ctx, "/", mkfs, args...)
	cmd.ExtraFiles = []*os.File{image}
	if output, err := cmd.CombinedOutput(); err != nil {
		return formatError(ctx, fmt.Errorf("%w: %s", err, bytes.TrimSpace(output)))
	}
	return nil
}

func formatError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return hint.Wrap(fmt.Errorf("making the guest's disk: %w", err), "check the free space with `vivarium doctor`")
}
