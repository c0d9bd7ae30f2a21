package runner

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/fault"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

// DiskFile is the name of the guest's disk in [Options.Dir]: a sparse, raw ext4
// image. Deleting it while no machine runs gives the next launch a fresh one.
const DiskFile = "disk.img"

// openDisk returns the disk kept in dir, or without a dir one that has no name.
func (s *spec) openDisk(ctx context.Context, dir string) (*os.File, error) {
	if dir == "" {
		return s.scratchDisk(ctx)
	}
	path := filepath.Join(dir, DiskFile)
	err := host.MakeOnce(ctx, path, func(scratch string) error {
		disk, err := os.OpenFile(scratch, os.O_CREATE|os.O_RDWR, 0o600)
		if err != nil {
			return err
		}
		return errors.Join(s.format(ctx, disk), disk.Close(), fault.Step())
	})
	if err == nil {
		err = CheckDisk(dir, s.Sandbox)
	}
	if err == nil {
		err = os.Truncate(path, int64(s.Sandbox.Disk)) // the guest grows its file system to match
	}
	if err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

// CheckDisk returns an error if the disk kept in dir is too large for a sandbox.
func CheckDisk(dir string, sandbox *config.Sandbox) error {
	if info, err := os.Stat(filepath.Join(dir, DiskFile)); err == nil && info.Size() > int64(sandbox.Disk) {
		return text.Hint(fmt.Errorf("the disk is %s, and cannot shrink to %s", config.Size(info.Size()), sandbox.Disk),
			"keep the size, or discard what is on it with `vivarium apply --fresh --force`")
	}
	return nil
}

func (s *spec) scratchDisk(ctx context.Context) (*os.File, error) {
	dir, err := host.CacheDir() // the temporary folder is often in memory
	if err != nil {
		return nil, err
	}
	disk, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil { // not every file system can do that
		if disk, err = os.CreateTemp(dir, "disk"); err != nil {
			return nil, err
		}
		err = os.Remove(disk.Name())
	}
	if err == nil {
		err = s.format(ctx, disk, "-O", "^has_journal") // nothing will be recovered from it
	}
	if err != nil {
		_ = disk.Close()
		return nil, err
	}
	return disk, nil
}

// format makes a file system that writes almost nothing until it is used.
func (s *spec) format(ctx context.Context, disk *os.File, options ...string) error {
	err := disk.Truncate(int64(s.Sandbox.Disk))
	if err == nil {
		cmd := host.Command(ctx, "/", s.Boot.Mkfs, append(options, "-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0",
			"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard", "/proc/self/fd/3")...)
		cmd.ExtraFiles = []*os.File{disk}
		var out []byte
		if out, err = cmd.CombinedOutput(); err != nil {
			err = fmt.Errorf("%w: %s", err, bytes.TrimSpace(out))
		}
	}
	if err != nil {
		return text.Hint(fmt.Errorf("making the guest's disk: %w", cmp.Or(context.Cause(ctx), err)), "check the free space with `vivarium doctor`")
	}
	return nil
}
