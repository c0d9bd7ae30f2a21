package checkpoint

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// An Op is a kind of change that the file server makes.
type Op uint8

// The kinds of change.
const (
	// Create puts a new file of any type at Path, and may replace a file there.
	Create Op = iota
	// Remove removes Path, which is a file or an empty directory.
	Remove
	// Link makes Path another name of the file at Other.
	Link
	// Rename moves Other to Path, and may replace a file there.
	Rename
	// Exchange swaps Path and Other.
	Exchange
	// HoldDeletion changes nothing on the host. The guest has deleted Path, and that deletion waits for review.
	HoldDeletion
	// SetAttributes changes the mode, the times or the extended attributes of File.
	SetAttributes
	// Write asks for a lease on File. The lease allows any number of writes to File without further requests. It lasts
	// for [WriteLease], or until a new checkpoint starts.
	Write
	// EndWrites ends the lease on File. The changes to File up to Time count as the guest's. If the host has edited the
	// file during the lease, Time is the Unix epoch, so that the file's present state counts as the host's.
	EndWrites
)

// WriteLease is how long the file server may write to a file before it asks again. If the server dies, every change of
// the file during the rest of the lease counts as the guest's, so the lease is short.
const WriteLease = time.Second

// A Change describes one change that the file server makes to the host's files.
type Change struct {
	Op Op
	// Path and Other are absolute paths of the host.
	Path, Other string
	// File, if it is set, is any kind of descriptor of the file that changes. Path is then only the name that the file had
	// when the guest last looked.
	File *os.File
	// ReplacesOpenFile says that the guest has the file at Path open.
	ReplacesOpenFile bool
	// StaysOpen says that the guest gets a lease to write to the file that it creates.
	StaysOpen bool
	// Time is used only by [EndWrites].
	Time time.Time
}

// RecorderOptions configure a [Recorder].
type RecorderOptions struct {
	// Roots are the shared directories whose changes are recorded.
	Roots []string
	// Limit is the most disk space that the history may take, in bytes.
	Limit int64
	// Refused is called with the reason whenever a change is refused.
	Refused func(path string, reason error)
}

// A Recorder saves the state of files before one file server changes them. It is not safe for concurrent use.
type Recorder struct {
	RecorderOptions
	writer
	tree   tree
	budget budget
	// leased has the files whose writes have not ended.
	leased map[fileID]bool
}

// NewRecorder returns a Recorder for the store. The caller must close it.
func (s Store) NewRecorder(opts RecorderOptions) (*Recorder, error) {
	store, err := s.open()
	if err != nil {
		return nil, err
	}
	return &Recorder{
		RecorderOptions: opts,
		writer:          writer{store: store},
		budget:          newBudget(opts.Limit),
		leased:          map[fileID]bool{},
	}, nil
}

// Record saves what a change would destroy, calls apply to make the change, and then records the result. apply gets the
// store's generation, a counter that grows with each new checkpoint. A lease that comes with the change is valid only
// while the generation stays the same. If Record returns an error, it has not called apply.
//
// The store is locked meanwhile, so no undo and no checkpoint can come in between.
func (r *Recorder) Record(c Change, apply func(generation int64)) error {
	err := r.locked(func() error { return r.record(c, apply) })
	if err != nil {
		r.Refused(c.Path, err)
	}
	return err
}

func (r *Recorder) locked(use func() error) error {
	if err := r.store.lock(0); err != nil {
		return err
	}
	defer r.store.unlock()
	defer r.tree.forgetDir()

	if err := r.catchUp(); err != nil {
		return err
	}
	return use()
}

func (r *Recorder) record(c Change, apply func(generation int64)) error {
	if !r.isInRoots(c.Path) || (c.Other != "" && !r.isInRoots(c.Other)) {
		return fmt.Errorf("the path is not in a share: %w", unix.EPERM)
	}
	if c.Op == EndWrites {
		return r.endWrites(c)
	}
	if err := r.makeRoomForRecords(); err != nil {
		return err
	}
	if c.Op == HoldDeletion {
		if err := r.append(record{flags: isHeld, path: c.Path}); err != nil {
			return err
		}
		apply(r.generation)
		return nil
	}

	before, err := r.statesBefore(c)
	if err != nil {
		return err
	}
	if err := r.keepHostEdits(before); err != nil {
		return err
	}
	target := before[0] // statesBefore puts c.Path or c.File first.
	if err := r.saveContent(c, target); err != nil {
		return err
	}

	until := leaseEnd()
	for i := range before {
		before[i].until = until
	}
	records := before
	if c.Op == Write {
		records = append(records, r.lease(target))
	}
	if err := r.append(records...); err != nil {
		return err
	}

	apply(r.generation)
	if c.Op != Write {
		// If this fails, the records above still cover the change, as they do after a crash.
		_ = r.append(r.statesAfter(c, before)...)
	}
	return nil
}

// leaseEnd returns the time by which a change that starts now will be over. It leaves time for a slow last write.
func leaseEnd() int64 { return time.Now().Add(2 * WriteLease).UnixNano() }

func (r *Recorder) isInRoots(path string) bool {
	contains := func(root string) bool { return hostfs.Within(path, root) }
	return filepath.Clean(path) == path && slices.ContainsFunc(r.Roots, contains)
}

// statesBefore returns a record of each path that a change touches. The first record is of c.Path, or of c.File.
func (r *Recorder) statesBefore(c Change) ([]record, error) {
	if c.File != nil {
		s, err := statFile(c.File)
		if err != nil {
			return nil, err
		}
		located := r.locateFile(c.Path, s)
		return []record{located}, r.tree.close() // close undoes any change of permissions that locateFile has made.
	}

	paths, err := r.touchedPaths(c)
	if err != nil {
		return nil, err
	}
	records := make([]record, len(paths))
	for i, path := range paths {
		s, err := r.tree.stat(path)
		if err != nil {
			return nil, err
		}
		records[i] = record{path: path, state: s}
	}
	return records, nil
}

// touchedPaths returns c.Path, c.Other, and every path that appears or disappears if either is a directory that moves.
// For example, a rename of the directory a, which has the file x, to b touches b, a, b/x and a/x.
func (r *Recorder) touchedPaths(c Change) ([]string, error) {
	if c.Other == "" {
		return []string{c.Path}, nil
	}

	var below []string
	for _, top := range []string{c.Path, c.Other} {
		err := r.tree.walk(top, func(path string) { below = append(below, strings.TrimPrefix(path, top)) })
		if err := ignoreMissing(err); err != nil {
			return nil, err
		}
	}
	slices.Sort(below)
	below = slices.Compact(below)

	paths := []string{c.Path, c.Other}
	for _, top := range []string{c.Path, c.Other} {
		for _, rest := range below {
			paths = append(paths, top+rest)
		}
	}
	return paths, nil
}

// locateFile returns the record of an open file whose state is s, under the name that the file has now. The host may
// have moved the file away from lastPath, or the guest may have removed that name and left another hard link. The
// record has no path if the file has no name in the shares. The caller must close the tree.
func (r *Recorder) locateFile(lastPath string, s state) record {
	if s.Links == 0 {
		return record{state: s}
	}
	atPath, err := r.tree.stat(lastPath)
	if errors.Is(err, unix.EACCES) { // The guest has made a parent directory inaccessible, but has the file open.
		r.tree.unlockParents(lastPath)
		atPath, _ = r.tree.stat(lastPath)
	}
	switch {
	case !s.isFile() && atPath.fileType() == s.fileType():
		return record{path: lastPath, state: atPath}
	case s.isFile() && atPath.ID == s.ID:
		return record{path: lastPath, state: s}
	case !s.isFile(): // Only a regular file has an ID to search for.
		return record{state: s}
	case r.hasWritten(s.ID): // The file's first write in this checkpoint has recorded its name, so skip the slow search.
		return record{state: s}
	}

	if names := r.tree.findNames(r.Roots)[s.ID]; len(names) > 0 {
		return record{path: names[0], state: s}
	}
	return record{state: s}
}

// keepHostEdits starts a checkpoint if the host has changed any of the paths since the guest did.
func (r *Recorder) keepHostEdits(before []record) error {
	edited := slices.IndexFunc(before, func(b record) bool { return !r.set.matchesGuestState(b.path, b.state) })
	if edited < 0 {
		return nil
	}
	if err := r.store.startCheckpoint(description{Cause: HostEdit, Label: before[edited].path}); err != nil {
		return err
	}
	return r.catchUp()
}

// saveContent saves the content of the file that target describes, if the change would destroy that content.
func (r *Recorder) saveContent(c Change, target record) error {
	s := target.state
	if !s.isFile() || s.Links == 0 || r.hasWritten(s.ID) {
		return nil
	}
	unlinksPath := c.Op == Create || c.Op == Remove || c.Op == Rename
	switch {
	case c.Op == Write:
		if err := r.saveWithinLimit(s, func() error { return r.copyFile(c.File, s) }); err != nil {
			return err
		}
		// If one of the file's names was removed earlier, the file is parked: the history has a hard link to it. The guest's
		// writes would then make the history grow without limit, so remove that link. The copy takes its place.
		mayBeParked := s.Links > 1 || target.path == ""
		if !mayBeParked {
			return nil
		}
		return r.store.removeParked(s)
	case !unlinksPath:
		return nil
	case c.ReplacesOpenFile:
		// Copy the file instead of linking to it, because a program that deletes its open file expects a link count of zero.
		return r.saveWithinLimit(s, func() error { return r.copyPath(&r.tree, c.Path, s) })
	default:
		return r.saveWithinLimit(s, func() error { return r.saveBeforeRemoval(&r.tree, c.Path, s) })
	}
}

// lease turns a record of a file into the record that lets the guest write to the file.
func (r *Recorder) lease(file record) record {
	r.leased[file.state.ID] = true
	file.flags = isAfter | isWritten | setsUntil
	file.until = leaseEnd()
	return file
}

// statesAfter returns the records of what a change has left. It leaves out a path that cannot be read.
func (r *Recorder) statesAfter(c Change, before []record) []record {
	if c.File != nil && before[0].state.isFile() {
		s, err := statFile(c.File)
		if err != nil {
			return nil
		}
		return []record{{flags: isAfter, path: before[0].path, state: s}}
	}

	r.tree.forgetDir()
	var after []record
	for _, b := range before {
		if b.path == "" {
			continue
		}
		s, err := r.tree.stat(b.path)
		if err != nil {
			continue
		}

		result := record{flags: isAfter, path: b.path, state: s}
		isNewFile := c.Op == Create && s.isFile() && s.ID != b.state.ID
		switch {
		case isNewFile && c.StaysOpen:
			result = r.lease(result)
		case isNewFile:
			result.flags |= isWritten
		}
		after = append(after, result)
	}
	return after
}

// endWrites ends the lease on a file, and records the state in which the guest has left the file.
func (r *Recorder) endWrites(c Change) error {
	s, err := statFile(c.File)
	if err != nil || !r.leased[s.ID] {
		return err
	}
	delete(r.leased, s.ID)

	if s.Changed <= c.Time.UnixNano() {
		return r.append(record{flags: isAfter | setsUntil, state: s})
	}
	// The host has changed the file since the guest's last write, so do not record the present state as the guest's.
	return r.shortenLease(s.ID, c.Time)
}

// shortenLease records that the guest has not written to a file after the given time.
func (r *Recorder) shortenLease(id fileID, end time.Time) error {
	file := r.set.files[id]
	if file == nil { // The lease belongs to an earlier checkpoint, and is about to run out.
		return nil
	}
	return r.append(record{flags: isAfter | setsUntil, state: file.after, until: min(file.until, end.UnixNano())})
}

// Close ends the leases that the file server has left open. Call it once the server can write no more.
func (r *Recorder) Close() error {
	defer r.store.file.Close()
	defer r.close()
	if len(r.leased) == 0 {
		return nil
	}

	now := time.Now()
	return r.locked(func() error {
		for id := range r.leased {
			if err := r.shortenLease(id, now); err != nil {
				return err
			}
		}
		return nil
	})
}
