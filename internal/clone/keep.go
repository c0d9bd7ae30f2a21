package clone

import (
	"context"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/guard"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/transfer"
)

// This file keeps work that cannot be a branch. It goes to the state folder, and
// not to a sandbox's own, which destroy removes.

const keptDir = "pulled"

// KeepPatch writes a patch to a file named for its source and its content, and returns the path.
func KeepPatch(name, patch string) (string, error) {
	path, err := host.StateDir(keptDir, name+"-"+host.Key(patch)+".patch")
	if err != nil {
		return "", err
	}
	return path, host.WriteFile(path, []byte(patch))
}

// Rescue copies out a folder of the guest's that git cannot carry, but for the files that the host would run.
func Rescue(ctx context.Context, guest transfer.Guest, dir, name string, limit int64) (string, error) {
	path, err := host.StateDir(keptDir, name+time.Now().Format("-20060102-150405"))
	if err != nil {
		return "", err
	}
	return path, transfer.Copy{Guest: guest, Limit: limit, Rules: guard.Compile(nil, guard.Findings{}), Skipped: func(string, guard.State) {}}.Out(ctx, dir, path)
}
