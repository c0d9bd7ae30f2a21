package trust

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

const formatVersion = 1

// approvals lists the grants that the user has approved for the configuration file at the path Config.
type approvals struct {
	Config string  `json:"config"`
	Grants []Grant `json:"grants"`
}

// Stored implements [hostfs.Stored].
func (approvals) Stored() {}

// pathFor returns the path of the file that stores the approvals for a configuration file.
func pathFor(configPath string) (string, error) {
	return hostfs.StateDir("trust", hostfs.Key(configPath)+".json")
}

// load returns the path of the file that stores a configuration's approvals, and the approved grants in that file.
func load(configPath string) (path string, approved []Grant, err error) {
	path, err = pathFor(configPath)
	if err != nil {
		return "", nil, err
	}

	stored, err := hostfs.Load[approvals](path, formatVersion)
	if errors.Is(err, fs.ErrNotExist) {
		return path, nil, nil
	}
	if err != nil {
		return path, stored.Grants, err
	}
	if stored.Config != configPath {
		return path, nil, nil // The approvals belong to another configuration file whose path has the same hash.
	}
	return path, stored.Grants, nil
}

// Pending returns the grants that the user has not yet approved for a configuration file.
func Pending(configPath string, grants []Grant) ([]Grant, error) {
	if len(grants) == 0 {
		return nil, nil
	}
	_, approved, err := load(configPath)
	return slices.DeleteFunc(slices.Clone(grants), func(g Grant) bool { return Covered(approved, g) }), err
}

// Approve adds grants to the approvals for a configuration file.
func Approve(configPath string, grants []Grant) error {
	path, approved, err := load(configPath)
	if err != nil {
		return err
	}
	// The git_push setting limits what a secret may do. When the user approves such limits, drop the earlier approvals of
	// that secret and server. Otherwise the configuration could go back to wider limits, or none, without a new approval.
	approved = slices.DeleteFunc(approved, func(old Grant) bool {
		return slices.ContainsFunc(grants, func(g Grant) bool { return g.supersedes(old) })
	})
	all := Sort(append(approved, grants...))
	return hostfs.Save(path, formatVersion, approvals{Config: configPath, Grants: all})
}

// Revoke deletes all the approvals for a configuration file.
func Revoke(configPath string) error {
	path, err := pathFor(configPath)
	if err != nil {
		return err
	}
	return os.RemoveAll(path)
}

// ApprovedConfigs returns the paths of the configuration files that have approvals.
func ApprovedConfigs() ([]string, error) {
	dir, err := hostfs.StateDir("trust")
	if err != nil {
		return nil, err
	}

	var configPaths []string
	entries, _ := os.ReadDir(dir) // The directory may not exist yet.
	for _, entry := range entries {
		stored, err := hostfs.Load[approvals](filepath.Join(dir, entry.Name()), formatVersion)
		if err != nil {
			continue
		}
		configPaths = append(configPaths, stored.Config)
	}
	return configPaths, nil
}
