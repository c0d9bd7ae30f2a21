package clone

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file rescues work that cannot become a branch.

// keptDir is where rescued work goes. It is in vivarium's state directory, and not in a sandbox's own directory,
// which `vivarium destroy` removes.
const keptDir = "pulled"

// KeepPatch writes a patch to a file whose name is made of name and a hash of the patch, and returns the file's path.
func KeepPatch(name, patch string) (string, error) {
	path, err := hostfs.StateDir(keptDir, name+"-"+hostfs.Key(patch)+".patch")
	if err != nil {
		return "", err
	}
	return path, hostfs.WriteFile(path, []byte(patch))
}

// Rescue copies the guest's directory dir to the host, for work that cannot become a branch. It accepts at most limit
// bytes, and returns a sentence that tells the user where the files are.
//
// It makes two copies, whose names start with name. The first is a tar archive with everything. The second is a
// directory without the protected files, which the host might run. If Rescue fails, it leaves neither copy.
func Rescue(ctx context.Context, guest transfer.ExecFunc, dir, name string, limit int64) (string, error) {
	path, err := hostfs.StateDir(keptDir, name+time.Now().Format("-20060102-150405.000"))
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return "", err
	}
	archive, err := os.OpenFile(path+".tar", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return "", err
	}

	copier := transfer.Copy{
		Exec:    guest,
		Limit:   limit,
		Archive: archive,
		Rules:   pathrule.Compile(nil, pathrule.Findings{}),
		Skipped: func(string, pathrule.State) {},
	}
	copyErr := copier.Out(ctx, dir, path)
	syncErr := archive.Sync()
	closeErr := archive.Close()
	if err := errors.Join(copyErr, syncErr, closeErr); err != nil {
		removeDirErr := hostfs.RemoveAll(path)
		removeArchiveErr := os.Remove(archive.Name())
		return "", errors.Join(err, removeDirErr, removeArchiveErr)
	}

	const where = "the guest's whole workspace is in %s, and its files, except for the protected ones, are in %s"
	return fmt.Sprintf(where, archive.Name(), path), nil
}

// IsDiskFull reports whether an error comes from a write to a full disk on the host.
func IsDiskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// RetryWhileFull calls try again and again for as long as it fails because of a full disk, or until ctx is done. It
// calls warn once, before the first wait. Use it when a guest that is about to be discarded has the only copy of some
// work.
func RetryWhileFull(ctx context.Context, warn func(string), try func() error) error {
	const retryDelay = 3 * time.Second
	for attempt := 0; ; attempt++ {
		err := try()
		if !IsDiskFull(err) {
			return err
		}
		if attempt == 0 {
			warn(fullDiskWarning(ctx))
		}

		select {
		case <-ctx.Done():
			return err
		case <-time.After(retryDelay):
		}
	}
}

func fullDiskWarning(ctx context.Context) string {
	warning := "the host's disk is full, and the guest has the only copy of its work; " +
		"vivarium keeps trying, so free some space"
	if deadline, ok := ctx.Deadline(); ok {
		warning += fmt.Sprint(" within ", time.Until(deadline).Round(time.Second))
	}
	return warning
}
