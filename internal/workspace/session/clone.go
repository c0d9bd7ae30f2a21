package session

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// addClone adds a workspace in clone mode. The guest mounts the clone twice: at the workspace's path, and at
// [clone.GuestDir], where no other share is mounted inside it.
func (s *Session) addClone(ctx context.Context, share config.Share) error {
	if err := s.prepareClone(ctx, share.Source); err != nil {
		return err
	}
	s.mounts = append(s.mounts,
		proto.Mount{Kind: proto.OnDisk, Target: clone.GuestDir, TakesSetupOutput: true},
		proto.Mount{Kind: proto.OnDisk, Target: share.Target},
	)
	s.addAlternates(s.clone.History())
	return nil
}

func (s *Session) prepareClone(ctx context.Context, source string) error {
	scanned, err := s.scanner.Load().Current(ctx, false)
	if err != nil {
		return err
	}
	recordDir := filepath.Join(s.opts.Dir, clone.DirName)
	if !s.opts.HasDisk {
		// The clone's files were on the guest's disk, so without that disk its record is useless. The error is ignored,
		// because Prepare clears the directory again and reports any failure.
		_ = clone.Clear(recordDir)
	}
	s.clone, err = clone.Prepare(ctx, recordDir, source, scanned.Rules())
	return err
}

// addAlternates lets the guest's clones borrow git objects from the host, if the backend has shares.
// Otherwise each clone is sent all the objects that it needs.
func (s *Session) addAlternates(alternates map[string]string) {
	s.alternates = map[string]string{}
	if !s.opts.Capabilities.HasShares {
		return
	}
	for _, target := range slices.Sorted(maps.Keys(alternates)) {
		source := alternates[target]
		// Skip a directory that is gone. The guest must still boot, so that the files on its disk can be copied out.
		if _, err := os.Stat(source); err != nil {
			continue
		}
		s.addExport(proto.Export{Path: hostfs.Resolve(source), Live: true, Objects: true, ForAll: true}, target)
		s.alternates[target] = source
	}
}

// GitAlternates returns the object directories of the host that clones can use as git alternates. It maps each
// directory's path in the guest to its path on the host.
func (s *Session) GitAlternates() map[string]string { return maps.Clone(s.alternates) }

// NeedsSeeding reports whether the workspace is a clone whose files the guest does not have yet.
func (s *Session) NeedsSeeding() bool { return s.clone != nil && !s.clone.Seeded() }

// SeedClone gives the guest its copy of the workspace. It does nothing unless [Session.NeedsSeeding] is true.
func (s *Session) SeedClone(ctx context.Context, asUser transfer.ExecFunc, progress func(string)) error {
	if !s.NeedsSeeding() {
		return nil
	}
	workspace, _ := s.opts.Layout.Workspace()
	if err := s.clone.Seed(ctx, asUser, workspace.Hide, s.opts.Capabilities.HasShares); err != nil {
		return err
	}
	for _, warning := range s.clone.Warnings() {
		progress("warning: " + warning)
	}
	return s.sendExtraFiles(ctx, asUser)
}
