package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file reads the whole history of a guest's changes into memory, lists it, and works out where undo and redo lead.

// A history is the content of a store.
type history struct {
	// checkpoints are in order, oldest first. The other fields refer to a checkpoint by its index here.
	checkpoints []*checkpoint
	names       map[string]timeline
	files       map[fileID]timeline
}

// A checkpoint is one checkpoint with the changes that were made after it.
type checkpoint struct {
	id int64
	description
	*changeSet
	// isMerging means that the checkpoint has no description, and counts as a part of the checkpoint before it.
	isMerging bool
}

// A timeline has the changes of one name or one file, oldest first.
type timeline []event

// An event is the change of one name or one file in the checkpoint with the given index.
type event struct {
	index int
	*change
}

// since returns the events of the checkpoint with the given index, and of later checkpoints.
func (t timeline) since(index int) timeline {
	start, _ := slices.BinarySearchFunc(t, index, func(e event, index int) int { return cmp.Compare(e.index, index) })
	return t[start:]
}

// before returns the events of the checkpoints before the given index.
func (t timeline) before(index int) timeline { return t[:len(t)-len(t.since(index))] }

// lastBefore returns the last change before the checkpoint with the given index, or nil.
func (t timeline) lastBefore(index int) *change {
	earlier := t.before(index)
	if len(earlier) == 0 {
		return nil
	}
	return earlier.last().change
}

func (t timeline) last() event { return t[len(t)-1] }

func (s *openStore) load() (*history, error) {
	ids, err := s.checkpointIDs()
	if err != nil {
		return nil, err
	}
	h := &history{names: map[string]timeline{}, files: map[fileID]timeline{}}
	for _, id := range ids {
		if id > s.head.Current { // A process made this directory, but crashed before it updated the head.
			break
		}
		c, err := s.loadCheckpoint(id)
		if err != nil {
			return nil, err
		}
		h.add(c)
	}
	return h, nil
}

func (s *openStore) loadCheckpoint(id int64) (*checkpoint, error) {
	d, err := s.readDescription(id)
	lacksDescription := errors.Is(err, fs.ErrNotExist)
	if err != nil && !lacksDescription {
		return nil, err
	}
	c := &checkpoint{id: id, description: d, changeSet: newChangeSet(), isMerging: lacksDescription}
	journal, err := os.ReadFile(s.path(id, journalFile)) // A checkpoint without changes may have no journal.
	c.read(journal)
	return c, ignoreNotExist(err)
}

func (h *history) add(c *checkpoint) {
	index := len(h.checkpoints)
	h.checkpoints = append(h.checkpoints, c)
	for path, name := range c.names {
		h.names[path] = append(h.names[path], event{index, name})
	}
	for id, file := range c.files {
		h.files[id] = append(h.files[id], event{index, file})
	}
}

// none is the index of no checkpoint.
const none = -1

// indexOf returns the index of the checkpoint with an ID, or none.
func (h *history) indexOf(id int64) int {
	compareID := func(c *checkpoint, id int64) int { return cmp.Compare(c.id, id) }
	index, found := slices.BinarySearchFunc(h.checkpoints, id, compareID)
	if !found || h.checkpoints[index].isMerging {
		return none
	}
	return index
}

// find returns the index of the checkpoint with an ID or a name. Of several with the same name, the newest counts.
func (h *history) find(idOrName string) (int, error) {
	for index, c := range slices.Backward(h.checkpoints) {
		if !c.isMerging && (strconv.FormatInt(c.id, 10) == idOrName || slices.Contains(c.Names, idOrName)) {
			return index, nil
		}
	}
	err := errkind.NotFound.Mark(fmt.Errorf("there is no checkpoint %q", idOrName))
	return none, hint.Wrap(err, "`vivarium history` lists the checkpoints")
}

// countChanges returns the number of changed files in the checkpoint. A changed directory counts only if none of its
// entries has changed.
func (c *checkpoint) countChanges() int {
	changed := maps.Clone(c.held)
	for path := range c.names {
		if c.changesPath(path) {
			changed[path] = true
		}
	}
	changedParents := map[string]bool{}
	for path := range changed {
		if parent := filepath.Dir(path); changed[parent] {
			changedParents[parent] = true
		}
	}
	return len(changed) - len(changedParents)
}

func (c *checkpoint) hasChanges() bool {
	for path := range c.names {
		if c.changesPath(path) {
			return true
		}
	}
	return len(c.held) > 0
}

// A position says where undo and redo lead, as in an editor: each undo goes one group of changes further back, and each
// redo takes back one undo. A group is a checkpoint together with the [HostEdit] checkpoints that directly follow it.
type position struct {
	// undoTargets has, for each checkpoint, where an undo would have led when that checkpoint started. The last element
	// says where an undo leads now.
	undoTargets []int
	// undos has the indexes of the undos that have not been redone, oldest first.
	undos []int
}

// position replays the checkpoints from the oldest, and tracks where an undo would lead after each.
func (h *history) position() position {
	var p position
	undoTarget, groupStart, lastGuestChange := none, none, none
	for index, c := range h.checkpoints {
		p.undoTargets = append(p.undoTargets, undoTarget)
		continuesGroup := c.isMerging || (c.Cause == HostEdit && groupStart != none)
		if !continuesGroup {
			groupStart = index
		}

		// An undo or a redo goes back to the checkpoint target, so the next undo leads where an undo would have led then.
		// The target of a redo is the checkpoint of the undo that it takes back.
		target := h.indexOf(c.Target)
		switch {
		case c.Cause == Undo:
			p.undos = append(p.undos, index)
			restoredEverything := !c.Failed && len(c.Paths) == 0
			if restoredEverything {
				undoTarget = p.undoTargetAt(target)
			}
		case c.Cause == Redo && !c.Failed:
			p.undos = slices.DeleteFunc(p.undos, func(undo int) bool { return undo == target })
			undoTarget = p.undoTargetAt(target)
			// If the guest changed files between the undo and this redo, the files are now in a state that they never had
			// before. The next undo then takes back only the redo.
			if lastGuestChange > target {
				undoTarget = index
			}
		case !c.isRestore() && c.hasChanges():
			undoTarget = groupStart
			lastGuestChange = index
		}
	}
	p.undoTargets = append(p.undoTargets, undoTarget)
	return p
}

func (p position) undoTargetAt(index int) int {
	if index == none {
		return none
	}
	return p.undoTargets[index]
}

// A Checkpoint describes a checkpoint to the user.
type Checkpoint struct {
	ID    int64     `json:"id"`
	Time  time.Time `json:"time"`
	Cause Cause     `json:"cause"`
	// Label is the start of the command or the prompt, or the path that the user edited.
	Label string   `json:"label,omitempty"`
	Names []string `json:"names,omitempty"`
	// Target is the ID of the checkpoint that an undo or a redo went back to.
	Target int64 `json:"target,omitempty"`
	// Files is the number of files that changed between this checkpoint and the next.
	Files int `json:"files"`
}

func (c *checkpoint) summary() Checkpoint {
	return Checkpoint{
		ID:     c.id,
		Time:   c.Time,
		Cause:  c.Cause,
		Label:  c.Label,
		Names:  c.Names,
		Target: c.Target,
		Files:  c.countChanges(),
	}
}

// A Listing is a history as the user sees it.
type Listing struct {
	// Checkpoints has the checkpoints after which something changed, newest first.
	Checkpoints []Checkpoint `json:"checkpoints"`
	// Size is the disk space that the history takes, in bytes.
	Size int64 `json:"size"`
}

// Summary returns the number of checkpoints and their size, as in "3 checkpoints, 12 MiB".
func (l Listing) Summary() string {
	const mebibyte = 1 << 20
	noun := "checkpoints"
	if len(l.Checkpoints) == 1 {
		noun = "checkpoint"
	}
	return fmt.Sprintf("%d %s, %d MiB", len(l.Checkpoints), noun, (l.Size+mebibyte-1)/mebibyte)
}

// List returns the history. A checkpoint after which nothing changed is left out, and passes its names on to the next.
func (s Store) List(ctx context.Context) (Listing, error) {
	listing := Listing{Checkpoints: []Checkpoint{}}
	if !s.Exists() {
		return listing, nil
	}
	err := s.withLock(ctx, func(store *openStore) error {
		h, err := store.load()
		if err != nil {
			return err
		}
		listing.Size = store.head.SavedSize + store.head.JournalSize

		var unlistedNames []string
		for _, c := range h.checkpoints {
			unlistedNames = append(unlistedNames, c.Names...)
			summary := c.summary()
			if summary.Files > 0 && !c.isMerging {
				summary.Names = unlistedNames
				unlistedNames = nil
				listing.Checkpoints = append(listing.Checkpoints, summary)
			}
		}
		return nil
	})
	slices.Reverse(listing.Checkpoints)
	return listing, err
}
