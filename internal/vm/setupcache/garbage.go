package setupcache

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// maxIdleTime is how long a sandbox's most recently used layer may go unused before it is garbage.
const maxIdleTime = 30 * 24 * time.Hour

// Garbage is a part of the cache that can be removed.
type Garbage struct {
	What   string
	Remove func() error
}

// FindGarbage lists all that is in the cache, except for each sandbox's most recently used layer. That layer is garbage
// too if its project is gone, or if it has not been used for maxIdleTime.
func FindGarbage() ([]Garbage, error) {
	top, err := hostfs.CacheDir(cacheName)
	if err != nil {
		return nil, err
	}
	sandboxes, _ := os.ReadDir(top) // The directory may not exist.
	var found []Garbage
	for _, sandbox := range sandboxes {
		dir := filepath.Join(top, sandbox.Name())
		if !hostfs.IsLocked(filepath.Join(dir, lockFile)) {
			found = append(found, garbageIn(dir)...)
		}
	}
	return found, nil
}

func garbageIn(dir string) []Garbage {
	var found []Garbage
	layers := layersIn(dir)
	for i, layer := range layers {
		_, err := os.Stat(layer.ProjectDir)
		projectIsGone := errors.Is(err, fs.ErrNotExist)
		isMostRecent := i == 0
		if !isMostRecent || projectIsGone || time.Since(layer.lastUsed()) > maxIdleTime {
			what := fmt.Sprintf("cached setup of sandbox %q in %s", layer.Sandbox, layer.ProjectDir)
			found = append(found, Garbage{What: what, Remove: layer.Remove})
		}
	}

	// Any directory that is not a layer was left behind by a process that was killed.
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		isLayer := slices.ContainsFunc(layers, func(layer *Layer) bool { return layer.Dir == path })
		if entry.IsDir() && !isLayer {
			remove := func() error { return removeLeftover(path) }
			found = append(found, Garbage{What: "unfinished setup " + path, Remove: remove})
		}
	}
	return found
}

// removeLeftover removes a directory that is not a layer. It fails if another process has begun to make a layer since
// the directory was listed, because that process may be using the directory.
func removeLeftover(path string) error {
	lock, err := hostfs.TryLock(filepath.Join(filepath.Dir(path), lockFile))
	if err != nil {
		return err
	}
	defer lock.Close()
	return hostfs.RemoveAll(path)
}
