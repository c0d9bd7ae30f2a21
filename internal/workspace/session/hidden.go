package session

import (
	"io/fs"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// This file tells the guest which directories of its live shares to keep on its own disk: those that match a hide
// pattern, and the output of a cached setup, such as node_modules. Package hiddendir does the work in the guest.

// setupOutputsOf returns the paths in a share that come from a cached setup.
func (s *Session) setupOutputsOf(share config.Share) []string {
	isWorkspace := share.Name == ""
	if !isWorkspace || share.Mode != config.ReadWrite {
		return nil
	}
	return s.opts.SetupOutputs
}

// setupOutputPaths returns the host's paths that the output of a cached setup covers.
func (s *Session) setupOutputPaths() []string {
	workspace, _ := s.opts.Layout.Workspace()
	var paths []string
	for _, name := range s.setupOutputsOf(workspace) {
		paths = append(paths, filepath.Join(workspace.Source, name))
	}
	return paths
}

// scanForServer is like [Session.scan], but also marks the output of a cached setup as hidden. Only the file server may
// use this result. A guest chose the output's paths, so if scans or the check of commits treated those paths as hidden,
// the guest could make them overlook a held file.
func (s *Session) scanForServer(fresh bool) scan.Result {
	result := s.scan(fresh)
	result.Findings.Hidden = s.setupOutputPaths()
	return result
}

// HiddenDirs returns the request that puts the hidden directories on the guest's disk, or nil if there can be none.
func (s *Session) HiddenDirs() *proto.HiddenDirs {
	var shares []proto.HidingShare
	for _, share := range s.opts.Layout.Shares {
		outputs := s.setupOutputsOf(share)
		// Moving directories that match a pattern needs a guest kernel that intercepts system calls. A container has none, so
		// it keeps only the setup's output on its disk.
		hasPatterns := share.Mode == config.ReadWrite && len(share.Hide) > 0 && s.opts.Capabilities.HasKernel
		if !hasPatterns && len(outputs) == 0 {
			continue
		}
		shares = append(shares, proto.HidingShare{
			Targets:      s.opts.Layout.Targets(share),
			Patterns:     share.Hide,
			SetupOutputs: outputs,
			Existing:     s.existingHiddenDirs(share),
		})
	}
	if shares == nil {
		return nil
	}
	return &proto.HiddenDirs{Shares: shares}
}

// existingHiddenDirs returns the topmost hidden directories that the guest has made in a share.
func (s *Session) existingHiddenDirs(share config.Share) []string {
	const maxDirs = 5000 // A guest can make any number, and a request has a limited size.
	rules := pathrule.Compile(s.opts.Layout.Scope.Roots, pathrule.Findings{Hidden: s.setupOutputPaths()})
	top := rules.At(share.Source, pathrule.Directory)
	layer := filepath.Join(hostfs.Resolve(s.opts.Dir), HiddenDir, share.Source)

	var found []string
	_ = filepath.WalkDir(layer, func(path string, entry fs.DirEntry, err error) error {
		if len(found) == maxDirs {
			return fs.SkipAll
		}
		if err != nil || !entry.IsDir() || path == layer {
			return nil
		}
		name := strings.TrimPrefix(path, layer+"/")
		if top.Walk(name, pathrule.Directory).Class() != pathrule.Hidden {
			return nil
		}
		if utf8.ValidString(name) { // JSON can carry only valid UTF-8.
			found = append(found, name)
		}
		return fs.SkipDir
	})
	return found
}
