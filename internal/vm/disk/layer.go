package disk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// This file makes a disk that starts with the content of another disk, its base. The base is in the directory baseDir,
// and never changes.

// CopyBase gives dir a copy of the base, unless dir has a disk already. On a file system such as Btrfs or XFS, the copy
// shares its blocks with the base.
func CopyBase(ctx context.Context, dir, baseDir string) error {
	if isContainerDisk := has(baseDir, DirName); isContainerDisk {
		return hostfs.MakeOnce(ctx, filepath.Join(dir, DirName), func(scratch string) error {
			return copyTree(ctx, scratch, filepath.Join(baseDir, DirName))
		})
	}
	return hostfs.MakeOnce(ctx, filepath.Join(dir, ImageFile), func(scratch string) error {
		image, err := os.OpenFile(scratch, os.O_CREATE|os.O_RDWR, 0o600)
		if err != nil {
			return err
		}
		copyErr := copyImage(image, baseDir)
		return errors.Join(copyErr, image.Sync(), image.Close())
	})
}

func copyTree(ctx context.Context, target, source string) error {
	output, err := hostcmd.Command(ctx, "/", "cp", "-a", "--", source, target).CombinedOutput()
	if err != nil {
		return errors.Join(copyError(fmt.Errorf("%w: %s", err, bytes.TrimSpace(output))), hostfs.RemoveAll(target))
	}
	return nil
}

func copyImage(target *os.File, baseDir string) error {
	base, err := OpenBase(baseDir)
	if err != nil {
		return err
	}
	defer base.Close()
	// The base has copy-on-write disabled too, and Btrfs shares blocks only between files that have the same setting.
	hostfs.DisableCopyOnWrite(target)
	if err := hostfs.CopyContent(target, base); err != nil {
		return copyError(err)
	}
	return nil
}

func copyError(err error) error {
	return hint.Wrap(fmt.Errorf("copying the cached setup: %w", err),
		"check the free space with `vivarium doctor`, or make the setup anew with --fresh")
}

// OpenBase opens the image of a VM's base for reading.
func OpenBase(baseDir string) (*os.File, error) { return os.Open(filepath.Join(baseDir, ImageFile)) }

// CreateUnnamedCopy returns an unlinked copy of a VM's base, for a throwaway VM.
func CreateUnnamedCopy(baseDir string) (*os.File, error) {
	image, err := CreateUnnamed()
	if err != nil {
		return nil, err
	}
	if err := copyImage(image, baseDir); err != nil {
		return nil, errors.Join(err, image.Close())
	}
	return image, nil
}

// KeepOnlyDisk removes everything from dir except the disk, and makes a VM's disk read-only.
func KeepOnlyDisk(dir string) error {
	entries, err := os.ReadDir(dir)
	errs := []error{err}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		switch entry.Name() {
		case ImageFile:
			errs = append(errs, os.Chmod(path, 0o400))
		case DirName: // A container's disk is kept as it is.
		default:
			errs = append(errs, hostfs.RemoveAll(path))
		}
	}
	return errors.Join(errs...)
}
