// Package session gives one guest the user's files, for as long as that guest runs. A share is either
// live, which means that the file server shows the host's own directory, or a clone on the guest's disk.
package session

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/layout"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

const (
	// HiddenDir is the name of the directory, next to the guest's disk, that takes the guest's writes to hidden paths.
	HiddenDir = "hidden"
	// ownerTableDir is the name of a directory next to the held files. If the guest changes the owner of a file on a live
	// share, the new owner may be recorded there.
	ownerTableDir = "owners"
)

// Options describe a session.
type Options struct {
	Layout       layout.Layout
	Capabilities caps.Capabilities
	// Dir is the guest's own directory on the host. HasDisk means that the guest's disk already exists there.
	Dir     string
	HasDisk bool
	// SetupOutputs are the paths of a live workspace at which the guest sees what a cached setup has made.
	SetupOutputs []string
	// HeldDir is where the guest's writes to protected paths wait for review.
	HeldDir string
	// History takes the changes to writable shares, within HistoryLimit bytes. If it has no Dir, nothing is recorded.
	History      checkpoint.Store
	HistoryLimit int64
	Audit        *audit.Log
	Log          *slog.Logger
}

// A Session is the shares of one guest.
type Session struct {
	opts    Options
	scanner atomic.Pointer[scan.Scanner] // Refresh replaces the scanner while the file server may be using it.

	exports []proto.Export
	mounts  []proto.Mount
	links   []proto.File
	// alternates has the host's directories that clones borrow git objects from. It maps guest paths to host paths.
	alternates map[string]string

	// clone is nil unless the workspace is in clone mode.
	clone *clone.Clone
	// extraFiles are the inputs of a cached setup that were sent in addition to the clone.
	extraFiles []string
	// serverSocket is the socket that [Session.StartServer] has returned.
	serverSocket *os.File
	// edits signals that the host has changed a share, and that the guest has not been told yet.
	edits chan struct{}
	// commitWatch is nil until [Session.BeginWrites], and stays nil if no share is writable.
	commitWatch *quarantine.Session
	// recorderDone is closed when the guest's last change is in the history. It is nil if no change is recorded.
	recorderDone <-chan struct{}

	setupOutput setupOutput
}

// Open prepares the shares: it creates their private directories, and records the state of a clone's source.
func Open(ctx context.Context, opts Options) (*Session, error) {
	s := &Session{opts: opts, edits: make(chan struct{}, 1)}
	s.resetScanner()

	for _, share := range opts.Layout.Shares {
		if err := s.addShare(ctx, share); err != nil {
			return nil, err
		}
	}

	outsideGit := opts.Layout.Git
	if outsideGit == nil {
		return s, nil
	}
	if target, isLink := opts.Layout.Link(); isLink {
		s.links = append(s.links, proto.File{Path: target, Link: outsideGit.WorkTree})
	}
	if err := s.addLiveShare(outsideGit.Share, outsideGit.Share.Source); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Session) resetScanner() {
	s.scanner.Store(scan.New(s.opts.Layout.Scope, quarantine.FilesDir(s.opts.HeldDir)))
}

// scan returns what is protected in the shares. If fresh is true, it does not use a cached result.
func (s *Session) scan(fresh bool) scan.Result {
	// The error for an unreadable directory is safe to ignore. The scanner read that directory before the guest could make
	// it unreadable, and the scanner keeps its earlier findings.
	result, _ := s.scanner.Load().Current(context.Background(), fresh)
	return result
}

func (s *Session) addShare(ctx context.Context, share config.Share) error {
	if share.Mode == config.Clone {
		return s.addClone(ctx, share)
	}
	if err := s.addLiveShare(share, s.opts.Layout.Targets(share)...); err != nil {
		return err
	}
	// Each task gets a clone of a live workspace, and that clone borrows the workspace's git objects.
	isWorkspace := share.Name == ""
	if isWorkspace && s.opts.Layout.Cloned {
		s.addAlternates(clone.HistoryOf(share.Source, s.scan(false).Rules()))
	}
	return nil
}

func (s *Session) addLiveShare(share config.Share, targets ...string) error {
	export := proto.Export{Path: share.Source, Writable: share.Mode == config.ReadWrite, Live: true}
	// privateDirs points to the fields of export whose directories must be created, and their paths resolved.
	var privateDirs []*string
	// Even a read-only share needs a directory for its hidden paths, for the files of [Session.PlaceReplacements].
	if export.Writable || len(share.Hide) > 0 {
		export.Hidden = filepath.Join(s.opts.Dir, HiddenDir, share.Source)
		privateDirs = append(privateDirs, &export.Hidden)
	}
	if export.Writable {
		export.Recorded = s.opts.History.Dir != "" && !share.NoUndo
		export.Held = quarantine.FilesDir(s.opts.HeldDir) + share.Source
		export.Bases = quarantine.BasesDir(s.opts.HeldDir)
		privateDirs = append(privateDirs, &export.Held, &export.Bases)
	}
	if export.Writable && s.opts.Capabilities.HasKernel { // a container has only one user, and so needs no table of owners
		export.OwnerTable = filepath.Join(s.opts.HeldDir, ownerTableDir)
		privateDirs = append(privateDirs, &export.OwnerTable)
	}
	for _, dir := range privateDirs {
		if err := os.MkdirAll(*dir, 0o700); err != nil {
			return err
		}
		*dir = hostfs.Resolve(*dir)
	}
	s.addExport(export, targets...)
	return nil
}

func (s *Session) addExport(export proto.Export, targets ...string) {
	export.Name = fmt.Sprint("share-", len(s.exports))
	export.Owner = proto.UserID
	s.exports = append(s.exports, export)

	for _, target := range targets {
		s.mounts = append(s.mounts, proto.Mount{
			Kind:     proto.FromHost,
			Export:   export.Name,
			Target:   target,
			ReadOnly: !export.Writable,
		})
	}
}

// Exports returns the directories that the file server must show for the shares.
func (s *Session) Exports() []proto.Export { return s.exports }

// Links returns the symbolic links that the guest needs along with its mounts.
func (s *Session) Links() []proto.File { return s.links }

// Mounts returns the guest's mounts for the shares.
func (s *Session) Mounts() []proto.Mount {
	mounts := slices.Clone(s.mounts)
	for i := range mounts {
		// The clone's ID is filled in only now, because [Session.Refresh] may have replaced the clone.
		if mounts[i].Kind == proto.OnDisk {
			mounts[i].DiskDirName = s.clone.ID
		}
	}
	return mounts
}

// Refresh reads the host's files again, for a guest that was booted ahead of time and has not seen those files yet. It
// fails if the workspace's clone now needs a different set of git object directories than the guest was booted with.
func (s *Session) Refresh(ctx context.Context) error {
	s.resetScanner()
	if s.clone == nil {
		return nil
	}
	alternatesBefore := s.clone.History()
	if err := s.prepareClone(ctx, s.clone.Source); err != nil {
		return err
	}
	if !maps.Equal(alternatesBefore, s.clone.History()) {
		return errors.New("the workspace has other repositories")
	}
	return nil
}

// BeginWrites notes where the refs of the writable repositories stand, so that the guest's commits can be told apart
// from the user's commits. Call it before the guest can write to a share.
func (s *Session) BeginWrites(ctx context.Context) error {
	scanned, err := s.scanner.Load().Current(ctx, false)
	if err != nil {
		return err
	}
	if !s.opts.Layout.HasWritable() {
		return nil
	}
	s.markBoot(ctx)
	store := quarantine.Store{Dir: s.opts.HeldDir, Rules: sync.OnceValue(scanned.Rules)}
	s.commitWatch, err = store.Begin(ctx, s.opts.Layout.WritableRepos(scanned.Repos))
	return err
}

// EndWrites checks whether the guest's commits touch protected files. Call it once the guest can write no more.
func (s *Session) EndWrites() error {
	const timeout = 20 * time.Second // if this is too short, the next command finishes the check
	if s.commitWatch == nil {
		return nil
	}
	s.awaitRecorder()
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()

	endErr := s.commitWatch.End()
	rules := sync.OnceValue(func() *pathrule.Rules { return s.scan(false).Rules() })
	store := quarantine.Store{Dir: s.opts.HeldDir, Rules: rules}
	if err := store.Finalize(ctx); err != nil {
		s.opts.Log.Warn("the guest's commits are not checked yet", "error", err)
	}
	return endErr
}
