package project

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/vm/bootcache"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// Garbage is something that no project uses, and that `vivarium gc` offers to remove.
type Garbage struct {
	What string `json:"what"`
	// Precious is true if the garbage may hold work: a disk, held files, or a running machine.
	Precious bool `json:"precious"`
	// Remove deletes the garbage.
	Remove func(context.Context) error `json:"-"`
}

// FindGarbage lists what deleted projects have left behind, and the cache entries that no sandbox uses.
func FindGarbage(progress func(string)) ([]Garbage, error) {
	hostfs.SweepScratch()
	sandboxes, inUse, err := sandboxGarbage(progress)
	if err != nil {
		return nil, err
	}
	approvals, err := approvalGarbage()
	if err != nil {
		return nil, err
	}
	saved, err := savedGarbage()
	if err != nil {
		return nil, err
	}
	images, err := unusedImages(inUse)
	if err != nil {
		return nil, err
	}
	setups, err := setupGarbage()
	if err != nil {
		return nil, err
	}
	cached, err := unusedCache(inUse)
	return slices.Concat(sandboxes, approvals, saved, images, setups, cached), err
}

// sandboxGarbage lists the abandoned sandboxes. It also returns the paths in the cache that the other sandboxes need.
func sandboxGarbage(progress func(string)) (found []Garbage, inUse []string, err error) {
	dirs, err := state.AllWithHistories() // includes destroyed sandboxes whose undo history is still there
	if err != nil {
		return nil, nil, err
	}
	for _, dir := range dirs {
		if history := dir.History(); history.HasExpired() {
			what := fmt.Sprintf("old checkpoints of sandbox %q of %s", dir.Name, dir.Config)
			found = append(found, Garbage{What: what, Remove: history.Expire})
		}
		last, readErr := dir.Applied()
		reason := whyAbandoned(dir, last)
		switch {
		case reason != "" && readErr == nil:
			precious := holdsWork(dir)
			found = append(found, Garbage{
				What:     fmt.Sprintf("sandbox %q of %s (%s)", dir.Name, dir.Config, reason),
				Precious: precious,
				Remove:   func(ctx context.Context) error { return removeAbandoned(ctx, dir, precious, progress) },
			})
		case last != nil:
			paths, err := cachePathsOf(last)
			if err != nil {
				return nil, nil, err
			}
			inUse = append(inUse, paths...)
		}
	}
	return found, inUse, nil
}

// cachePathsOf returns the paths in the cache that an applied sandbox needs.
func cachePathsOf(applied *state.Applied) ([]string, error) {
	paths, err := agentCacheOf(applied)
	if err != nil {
		return nil, err
	}
	if applied.Image.IsContainerImage() {
		imagePaths, err := imageCacheOf(applied)
		if err != nil {
			return nil, err
		}
		paths = append(paths, imagePaths...)
	}
	imageRoot, imageErr := nix.Root(applied.Files.Flake(), applied.Inputs)
	shellRoot, shellErr := nix.ShellRoot(applied.Sandbox.Dir, applied.Sandbox.Devshell)
	if err := errors.Join(imageErr, shellErr); err != nil {
		return nil, err
	}
	return append(paths, imageRoot, shellRoot), nil
}

// approvalGarbage lists the approvals for configuration files that no longer exist.
func approvalGarbage() ([]Garbage, error) {
	approved, err := trust.ApprovedConfigs()
	if err != nil {
		return nil, err
	}
	var found []Garbage
	for _, path := range approved {
		if isGone(path) {
			found = append(found, Garbage{
				What:   "approvals for " + path,
				Remove: func(context.Context) error { return trust.Revoke(path) },
			})
		}
	}
	return found, nil
}

// holdsWork reports whether removing a sandbox could lose work.
func holdsWork(dir state.Dir) bool {
	return dir.KeeperAlive() ||
		runner.HasDisk(dir.Root) ||
		hasHeldFiles(dir) ||
		hasHistory(dir) ||
		checkTasksFinished(context.Background(), dir) != nil
}

// removeAbandoned removes an abandoned sandbox. The user may have been slow to confirm. So it first checks, under the
// sandbox's lock, that the sandbox is still abandoned and has not gained work since it was listed. wasPrecious is the
// [Garbage.Precious] that the user confirmed.
func removeAbandoned(ctx context.Context, dir state.Dir, wasPrecious bool, progress func(string)) error {
	lock, err := lockSandbox(ctx, dir, progress)
	if err != nil {
		return err
	}
	defer lock.Close()

	last, err := dir.Applied()
	isStillAbandoned := err == nil && whyAbandoned(dir, last) != ""
	hasGainedWork := isStillAbandoned && holdsWork(dir) && !wasPrecious
	if !isStillAbandoned || hasGainedWork {
		return errors.New("it is in use again")
	}
	if err := stop(ctx, dir, true /* discardDisk */, progress); err != nil {
		return err
	}
	return dir.Remove()
}

func isGone(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// whyAbandoned returns the reason why no project uses a state directory, or "" if a project may use it. last is the
// sandbox's last apply, or nil.
func whyAbandoned(dir state.Dir, last *state.Applied) string {
	if dir.Config == "" { // the directory does not say which sandbox it belongs to
		if runner.HasDisk(dir.Root) || last != nil {
			return "" // most likely a later version of vivarium wrote it
		}
		return "never made"
	}
	if isGone(dir.Config) {
		return "the file is gone"
	}

	owner := (&Project{Path: dir.Config}).withLastInputs(dir, last)
	owner.Selected = "" // Load all sandboxes, because selecting one that is not declared is an error.
	declared, err := owner.Sandboxes()
	if err != nil {
		return "" // The file may still declare the sandbox, once its mistakes are fixed.
	}
	if slices.ContainsFunc(declared, func(s *config.Sandbox) bool { return s.Name == dir.Name }) {
		return ""
	}
	return "no longer declared"
}

// unusedCache lists the entries of the cache that can be removed, except for the paths in keep.
func unusedCache(keep []string) ([]Garbage, error) {
	var found []Garbage
	for _, kind := range []string{"nix", "flakes", "unpacked", bootcache.CacheName} {
		dir, err := hostfs.CacheDir(kind)
		if err != nil {
			return nil, err
		}
		label := "cached "
		if kind == bootcache.CacheName {
			label = "snapshot "
		}

		entries, _ := os.ReadDir(dir) // the directory may not exist
		for _, entry := range entries {
			path := filepath.Join(dir, entry.Name())
			if slices.Contains(keep, path) || !isCollectable(kind, entry) {
				continue
			}
			found = append(found, Garbage{
				What:   label + path,
				Remove: func(context.Context) error { return hostfs.RemoveAll(path) },
			})
		}
	}
	return found, nil
}

// isCollectable reports whether a cache entry is old enough to be removed. Nix's GC roots and finished snapshots can be
// removed at any age. Any other entry is quick to make again, but is removed only once it is a day old, because a newer
// entry may belong to a boot that is under way.
func isCollectable(kind string, entry fs.DirEntry) bool {
	const minAge = 24 * time.Hour
	info, err := entry.Info()
	if err != nil {
		return false
	}
	isGCRoot := kind == "nix"
	isFinishedSnapshot := kind == bootcache.CacheName && filepath.Ext(entry.Name()) == ""
	return isGCRoot || isFinishedSnapshot || time.Since(info.ModTime()) > minAge
}
