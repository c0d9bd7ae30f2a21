package checkpoint

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"
)

// This file keeps a history within its limits on age and size. A version of a file that the user wrote is removed only
// when it is too old, so a guest cannot evict that version by filling the history.

// MaxAge is how long a checkpoint is kept after the last change in it.
const MaxAge = 30 * 24 * time.Hour

// HasExpired reports whether any checkpoint is older than [MaxAge].
func (s Store) HasExpired() bool {
	expired, _ := (&openStore{dir: s.Dir}).expiredIDs()
	return len(expired) > 0
}

// Expire removes the checkpoints that are older than [MaxAge].
func (s Store) Expire(ctx context.Context) error { return s.withLock(ctx, (*openStore).expire) }

// Clear removes every checkpoint.
func (s Store) Clear(ctx context.Context) error {
	if !s.Exists() {
		return nil
	}
	return s.withLock(ctx, func(store *openStore) error {
		ids, err := store.checkpointIDs()
		if err != nil {
			return err
		}
		return store.remove(ids)
	})
}

// expiredIDs returns the oldest checkpoints, up to the last checkpoint that has changes and is older than MaxAge.
func (s *openStore) expiredIDs() ([]int64, error) {
	ids, err := s.checkpointIDs()
	count := 0
	for i, id := range ids {
		journal, err := os.Stat(s.path(id, journalFile))
		if err != nil || journal.Size() == 0 {
			continue
		}
		if time.Since(journal.ModTime()) < MaxAge {
			break
		}
		count = i + 1
	}
	return ids[:count], err
}

func (s *openStore) expire() error {
	ids, err := s.expiredIDs()
	if err != nil || len(ids) == 0 {
		return err
	}
	return s.remove(ids)
}

// remove removes the checkpoints in ids, which must be the oldest ones. It goes from old to new, because an undo to a
// checkpoint needs all later checkpoints.
func (s *openStore) remove(ids []int64) error {
	// A new generation makes every writer open its journal again. Starting a checkpoint would do that too, but creates
	// files, and the disk may be full until the old checkpoints have been removed.
	s.head.Generation++
	if err := s.writeHead(); err != nil {
		return err
	}
	for _, id := range ids {
		// Without its description, a checkpoint that is half removed cannot be the target of an undo.
		if err := ignoreNotExist(os.Remove(s.path(id, descriptionFile))); err != nil {
			return err
		}
		if err := os.RemoveAll(s.path(id, "")); err != nil {
			return err
		}
	}
	if slices.Contains(ids, s.head.Current) {
		if err := s.startCheckpoint(description{Cause: Background}); err != nil {
			return err
		}
	}
	return s.measure()
}

// measure sets the sizes in the head from the files themselves.
func (s *openStore) measure() error {
	ids, err := s.checkpointIDs()
	if err != nil {
		return err
	}
	s.head.SavedSize = 0
	s.head.JournalSize = 0
	for _, id := range ids {
		saved, err := s.listSaved(id)
		if err != nil {
			return err
		}
		for _, file := range saved {
			s.head.SavedSize += file.diskSize()
		}

		s.head.JournalSize += checkpointOverhead
		if journal, err := os.Stat(s.path(id, journalFile)); err == nil {
			s.head.JournalSize += journal.Size()
		}
	}
	return s.writeHead()
}

// guestVersionsBefore returns the files that had content written by the guest when the checkpoint with the given index
// started. It maps each file to its last change, which has the state in which the guest left the file.
func (h *history) guestVersionsBefore(index int) map[fileID]*change {
	versions := map[fileID]*change{}
	for _, c := range h.checkpoints[:index] {
		c.updateGuestVersions(versions)
	}
	return versions
}

// updateGuestVersions applies c's changes to versions, which has the files whose content the guest wrote.
func (c *checkpoint) updateGuestVersions(versions map[fileID]*change) {
	for id, file := range c.files {
		isGuestVersion := c.startsWithGuestVersion(id, versions)
		if file.written { // The writer was the guest, unless c is an undo or a redo.
			isGuestVersion = !c.isRestore()
		}
		if isGuestVersion {
			versions[id] = file
		} else {
			delete(versions, id)
		}
	}
}

// startsWithGuestVersion reports whether the guest wrote the content that a file had before its changes in c.
func (c *checkpoint) startsWithGuestVersion(id fileID, versions map[fileID]*change) bool {
	file, version := c.files[id], versions[id]
	if file == nil || version == nil {
		return false
	}
	hostEditedSince := file.before.exists() && !version.matchesGuestFile(file.before)
	return !hostEditedSince
}

// dropGuestVersions drops saved files whose content the guest wrote, oldest first, until the saved files take at most
// goal bytes or no such file is left.
func (s *openStore) dropGuestVersions(goal int64) error {
	if err := s.measure(); err != nil {
		return err
	}
	h, err := s.load()
	if err != nil {
		return err
	}

	versions := map[fileID]*change{}
	for _, c := range h.checkpoints {
		saved, err := s.listSaved(c.id)
		if err != nil {
			return err
		}
		for _, file := range saved {
			if s.head.SavedSize <= goal || file.isDropped || !c.startsWithGuestVersion(file.id, versions) {
				continue
			}
			s.head.SavedSize -= file.diskSize()
			if err := file.drop(); err != nil {
				return err
			}
		}
		c.updateGuestVersions(versions)
	}
	return s.writeHead()
}

// compact shrinks the journals until they take at most goal bytes, if it can. It rewrites each journal without
// repetitions and temporary files. If that is not enough, it merges checkpoints, oldest first.
func (s *openStore) compact(goal int64) error {
	h, err := s.load()
	if err != nil {
		return err
	}
	s.head.Generation++ // Every writer must open its journal again.
	if err := s.writeHead(); err != nil {
		return err
	}
	for _, c := range h.checkpoints {
		if err := s.rewriteJournal(c, c.id); err != nil {
			return err
		}
	}
	if err := s.measure(); err != nil {
		return err
	}

	// A merge frees space only for the paths that both checkpoints have, so it is not known beforehand how many merges are
	// needed.
	for s.head.JournalSize > goal {
		merged, err := s.mergeOlderHalf(h)
		if err != nil || !merged {
			return err
		}
		h, err = s.load()
		if err := errors.Join(err, s.measure()); err != nil {
			return err
		}
	}
	return nil
}

// rewriteJournal replaces a checkpoint's journal with the fewest records that an undo needs. A journal's modification
// time decides when its checkpoint expires. The new journal takes that time from the checkpoint with the ID ageOf.
func (s *openStore) rewriteJournal(c *checkpoint, ageOf int64) error {
	old, err := os.Stat(s.path(ageOf, journalFile))
	if errors.Is(err, fs.ErrNotExist) {
		old, err = os.Stat(s.path(ageOf, ""))
	}
	if err != nil {
		return err
	}

	// Forget the temporary names and files, which the guest both created and removed within the checkpoint.
	maps.DeleteFunc(c.names, func(_ string, name *change) bool {
		return !name.before.exists() && !name.after.exists() && !name.wasInterrupted()
	})
	isNamed := map[fileID]bool{}
	for _, name := range c.names {
		isNamed[name.before.ID] = true
		isNamed[name.after.ID] = true
	}
	maps.DeleteFunc(c.files, func(id fileID, file *change) bool {
		wasCreated := !file.before.exists() && file.written
		return wasCreated && !isNamed[id]
	})

	path := s.path(c.id, journalFile)
	if err := replaceFile(path, encodeRecords(c.records())); err != nil {
		return err
	}
	return os.Chtimes(path, time.Time{}, old.ModTime())
}

// mergeOlderHalf merges the older half of the checkpoints that can be merged, each into the checkpoint before it. It
// reports whether it merged any.
func (s *openStore) mergeOlderHalf(h *history) (bool, error) {
	var candidates []int
	// The first checkpoint has none before it, and the last checkpoint still takes changes.
	for i := 1; i < len(h.checkpoints)-1; i++ {
		if h.canMerge(i) {
			candidates = append(candidates, i)
		}
	}
	candidates = candidates[:(len(candidates)+1)/2]

	// Each run of consecutive candidates is merged at once, into the checkpoint before the run.
	for rest := candidates; len(rest) > 0; {
		first := rest[0]
		count := 1
		for count < len(rest) && rest[count] == first+count {
			count++
		}
		if err := s.merge(h.checkpoints[first-1], h.checkpoints[first:first+count]); err != nil {
			return false, err
		}
		rest = rest[count:]
	}
	return len(candidates) > 0, nil
}

// canMerge reports whether the checkpoint with the given index can be merged into the checkpoints before it. It cannot
// if it has a name, or if it or the previous checkpoint is an undo or a redo. Nor can it if it has saved the user's
// edit of something that the guest had changed earlier: a merge keeps only the earliest version of each file, so the
// user's version would be lost.
func (h *history) canMerge(index int) bool {
	c := h.checkpoints[index]
	if len(c.Names) > 0 || c.isRestore() || h.checkpoints[index-1].isRestore() {
		return false
	}
	for path, name := range c.names {
		if previous := h.names[path].lastBefore(index); previous != nil && !previous.matchesGuestName(name.before) {
			return false
		}
	}
	for id, file := range c.files {
		previous := h.files[id].lastBefore(index)
		if previous != nil && file.before.exists() && !previous.matchesGuestFile(file.before) {
			return false
		}
	}
	return true
}

// merge adds the changes of the later checkpoints to the earlier checkpoint, and then removes the later checkpoints.
func (s *openStore) merge(earlier *checkpoint, later []*checkpoint) error {
	for _, c := range later {
		// Without its description, c already counts as a part of the checkpoint before it, even if this process crashes.
		if err := ignoreNotExist(os.Remove(s.path(c.id, descriptionFile))); err != nil {
			return err
		}
		if err := s.moveSaved(c, earlier); err != nil {
			return err
		}
		for _, r := range c.records() {
			earlier.add(r)
		}
	}

	if err := s.rewriteJournal(earlier, later[len(later)-1].id); err != nil {
		return err
	}
	for _, c := range later {
		if err := os.RemoveAll(s.path(c.id, "")); err != nil {
			return err
		}
	}
	return nil
}

// moveSaved links the saved files of one checkpoint into an earlier checkpoint. It skips a file that the guest wrote to
// in the earlier checkpoint, because an undo needs only the content from before that write.
func (s *openStore) moveSaved(from, to *checkpoint) error {
	saved, err := s.listSaved(from.id)
	if err != nil {
		return err
	}
	for _, file := range saved {
		if earlier := to.files[file.id]; earlier != nil && earlier.written {
			continue
		}
		// The link fails if the earlier checkpoint has saved the file too. That earlier version is the one to keep.
		err := linkSaved(file.path, s.path(to.id, file.name()))
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}
