package checkpoint

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// This file decides what a [Recorder] does when the history is full. To make room, the Recorder may drop a saved
// version of a file that the guest wrote, but never a version that the user wrote. prune.go does the dropping.

const (
	// minJournalLimit lets a guest make ordinary changes however small the limit on the history is.
	minJournalLimit = 8 << 20
	// maxJournalLimit bounds the memory that reading a history takes. It is enough for about a million changed paths.
	maxJournalLimit = 256 << 20
)

// A budget has the limits on the history's size, and remembers the last attempts to make room. Each attempt reads the
// whole history, so it must not be repeated for every change of a guest that keeps writing.
type budget struct {
	// journalLimit bounds the journals, and savedLimit bounds the saved files. Both are in bytes.
	journalLimit, savedLimit int64

	// expiredAt is when old checkpoints were last removed.
	expiredAt time.Time
	// compactionFailedAt is when the journals were last rewritten without making enough room.
	compactionFailedAt time.Time

	// guestVersions has the files whose content the guest wrote before the checkpoint with the ID versionsFor.
	guestVersions map[fileID]*change
	versionsFor   int64
	// mayHaveDroppable is false if the history is known to have no saved version that the guest wrote.
	mayHaveDroppable bool
	// isCrowded means that the last attempt to make room fell short, because the user's versions fill most of the history.
	isCrowded bool
}

// newBudget sets an eighth of a limit aside for the journals, and leaves the rest for the saved files.
func newBudget(limit int64) budget {
	setAside := min(limit/8, maxJournalLimit)
	return budget{journalLimit: max(setAside, minJournalLimit), savedLimit: limit - setAside}
}

// makeRoomForRecords removes old checkpoints, and rewrites the journals if they have reached their limit.
func (r *Recorder) makeRoomForRecords() error {
	const (
		expiryInterval = time.Hour
		retryInterval  = time.Minute
	)
	if time.Since(r.budget.expiredAt) > expiryInterval {
		r.budget.expiredAt = time.Now()
		if err := errors.Join(r.store.expire(), r.catchUp()); err != nil {
			return err
		}
	}

	limit := r.budget.journalLimit
	if r.store.head.JournalSize < limit {
		return nil
	}
	if time.Since(r.budget.compactionFailedAt) > retryInterval {
		goal := limit * 3 / 4
		if err := errors.Join(r.store.compact(goal), r.catchUp()); err != nil {
			return err
		}
		isStillNearlyFull := r.store.head.JournalSize > limit*7/8
		if isStillNearlyFull {
			r.budget.compactionFailedAt = time.Now()
		}
	}
	if r.store.head.JournalSize >= limit {
		return fmt.Errorf("the history has as many changes as undo_limit allows: %w", unix.ENOSPC)
	}
	return nil
}

// saveWithinLimit calls save to save a file whose state is s. If there is no room, it drops versions that the guest
// wrote. If there is still no room and the guest wrote this version too, it marks this version as dropped, and
// succeeds.
func (r *Recorder) saveWithinLimit(s state, save func() error) error {
	err := r.saveIfItFits(s, save)
	if !isNoSpace(err) {
		return err
	}
	isDiskFull := err != errOverLimit

	if err := r.loadGuestVersions(); err != nil {
		return err
	}
	version := r.budget.guestVersions[s.ID]
	isGuestVersion := version != nil && version.matchesGuestFile(s)

	canEverFit := s.DiskSize <= r.budget.savedLimit
	// In a crowded history, another attempt to make room is worth its cost only for a version that the user wrote.
	isWorthAnAttempt := !isGuestVersion || !r.budget.isCrowded
	if canEverFit && r.budget.mayHaveDroppable && isWorthAnAttempt {
		if err := r.dropGuestVersions(s.DiskSize, isDiskFull); err != nil {
			return err
		}
		err = r.saveIfItFits(s, save)
	}
	if isGuestVersion && isNoSpace(err) {
		return markDropped(r.savedPath(s.ID, copySuffix))
	}
	return err
}

// loadGuestVersions fills in r.budget.guestVersions, once for each checkpoint.
func (r *Recorder) loadGuestVersions() error {
	if r.budget.versionsFor == r.store.head.Current {
		return nil
	}
	h, err := r.store.load()
	if err != nil {
		return err
	}
	currentIndex := len(h.checkpoints) - 1
	r.budget.guestVersions = h.guestVersionsBefore(currentIndex)
	r.budget.versionsFor = r.store.head.Current
	r.budget.mayHaveDroppable = true
	r.budget.isCrowded = false
	return nil
}

var errOverLimit = fmt.Errorf("your version of the file does not fit within undo_limit: %w", unix.ENOSPC)

func (r *Recorder) saveIfItFits(s state, save func() error) error {
	if r.store.head.SavedSize+s.DiskSize > r.budget.savedLimit {
		return errOverLimit
	}
	if err := save(); err != nil {
		return fmt.Errorf("saving the file in %s: %w", r.store.dir, err)
	}
	if r.budget.guestVersions[s.ID] != nil { // The version that was just saved may be dropped later.
		r.budget.mayHaveDroppable = true
	}
	return nil
}

func isNoSpace(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

// dropGuestVersions makes room for size bytes, and for a tenth of the limit besides. If the disk itself is full, it
// drops every version that the guest wrote.
func (r *Recorder) dropGuestVersions(size int64, isDiskFull bool) error {
	goal := r.budget.savedLimit - r.budget.savedLimit/10 - size
	if isDiskFull {
		goal = 0
	}
	if err := r.store.dropGuestVersions(goal); err != nil {
		return err
	}
	// The store stops dropping at the goal, so it falls short only if it has nothing left to drop.
	reachedGoal := r.store.head.SavedSize <= goal
	r.budget.mayHaveDroppable = reachedGoal
	r.budget.isCrowded = !reachedGoal
	return nil
}
