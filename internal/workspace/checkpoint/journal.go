package checkpoint

import (
	"encoding/binary"
	"maps"
	"slices"
)

// This file defines the records of a checkpoint's journal, and sums them up in a [changeSet]. A change normally has two
// records: a "before" record with the state that it found, and an "after" record with the state that it left. Names and
// regular files are tracked separately, because a file can be renamed, or have several names.

// A record is one entry of a journal.
type record struct {
	flags recordFlags
	// path is "" if the record is only about a regular file, and not about any of the file's names.
	path  string
	state state
	// until is a time in nanoseconds since the Unix epoch, or zero. Any change to the file up to that time counts as the
	// guest's, even if no later record describes it. A "before" record needs this because a crash may keep the "after"
	// record from being written. An "after" record needs it because single writes to an open file are not recorded.
	until int64
}

type recordFlags uint32

const (
	// isAfter marks an "after" record, which has the state that a change has left. A "before" record lacks this flag.
	isAfter recordFlags = 1 << iota
	// isWritten says that the change creates the file or writes to it.
	isWritten
	// setsUntil says that the until of an "after" record replaces the file's earlier until.
	setsUntil
	// isHeld marks a record that has only a path, whose deletion is held for review.
	isHeld
)

// A recordHeader starts each record in the journal. The path and the state's data follow.
type recordHeader struct {
	PathSize, DataSize uint32
	Flags              recordFlags
	Until              int64
	State              fixedState
}

// headerSize is the size of an encoded recordHeader.
var headerSize = binary.Size(recordHeader{})

func encodeRecords(records []record) []byte {
	var encoded []byte
	for _, r := range records {
		header := recordHeader{
			PathSize: uint32(len(r.path)),
			DataSize: uint32(len(r.state.data)),
			Flags:    r.flags,
			Until:    r.until,
			State:    r.state.fixedState,
		}
		encoded, _ = binary.Append(encoded, binary.LittleEndian, &header) // The header has a fixed size.
		encoded = append(encoded, r.path...)
		encoded = append(encoded, r.state.data...)
	}
	return encoded
}

// A changeSet sums up the changes in one checkpoint.
type changeSet struct {
	names map[string]*change
	files map[fileID]*change
	// held has the paths whose deletion was held.
	held map[string]bool
}

// A change is the first and the last state of one name or one regular file in a checkpoint.
type change struct {
	// For a file, before is the zero state if the guest created the file, or has only closed it in this checkpoint.
	before, after state
	// until is the time up to which a change counts as the guest's; see [record]. For a name, each "after" record resets
	// it to zero.
	until int64
	// written says that the file was created or written to.
	written    bool
	isGitIndex bool
}

// wasInterrupted reports whether the last change of a name has no "after" record, so that its outcome is unknown.
func (c *change) wasInterrupted() bool { return c.until != 0 }

func newChangeSet() *changeSet {
	return &changeSet{names: map[string]*change{}, files: map[fileID]*change{}, held: map[string]bool{}}
}

// read adds the complete records in journal to the set, and returns the number of bytes that they take. If a crash has
// left the last record incomplete, that record is not read.
func (set *changeSet) read(journal []byte) int {
	size := 0
	for {
		var header recordHeader
		if _, err := binary.Decode(journal[size:], binary.LittleEndian, &header); err != nil {
			return size
		}
		rest := journal[size+headerSize:]
		textSize := int(header.PathSize) + int(header.DataSize)
		if textSize > len(rest) {
			return size
		}

		set.add(record{
			flags: header.Flags,
			path:  string(rest[:header.PathSize]),
			state: state{fixedState: header.State, data: string(rest[header.PathSize:textSize])},
			until: header.Until,
		})
		size += headerSize + textSize
	}
}

func (set *changeSet) add(r record) {
	if r.flags&isHeld != 0 {
		set.held[r.path] = true
		return
	}
	if r.path != "" {
		set.addToName(r)
	}
	if r.state.isFile() {
		set.addToFile(r)
	}
}

func (set *changeSet) addToName(r record) {
	name := set.names[r.path]
	if name == nil {
		name = &change{before: r.state, after: r.state, isGitIndex: isGitIndex(r.path)}
		set.names[r.path] = name
	}
	if r.flags&isAfter == 0 {
		name.until = r.until
		return
	}
	name.after = r.state
	name.until = 0
}

func (set *changeSet) addToFile(r record) {
	file := set.files[r.state.ID]
	if file == nil {
		file = &change{after: r.state}
		set.files[r.state.ID] = file
	}
	if r.flags&isAfter == 0 {
		// Keep only the first state. A file that was written without a first state is new, and must not get one.
		if !file.before.exists() && !file.written {
			file.before = r.state
		}
		return
	}

	file.after = r.state
	file.written = file.written || r.flags&isWritten != 0
	if r.flags&setsUntil != 0 {
		file.until = r.until
	}
}

// records returns the fewest records that give the same change set again. A name's record also updates the file that
// the name leads to, so each file's first state comes before the names' records, and its last state comes after them.
func (set *changeSet) records() []record {
	var fileStarts, names, fileEnds []record
	for _, file := range set.files {
		end := record{flags: isAfter | setsUntil, state: file.after, until: file.until}
		if file.written {
			end.flags |= isWritten
		}
		start := record{state: file.before}
		if !file.before.exists() { // The file has no first state, so it starts with an "after" record.
			start = end
		}
		fileStarts = append(fileStarts, start)
		fileEnds = append(fileEnds, end)
	}

	for _, path := range slices.Sorted(maps.Keys(set.names)) {
		name := set.names[path]
		names = append(names, record{path: path, state: name.before}, record{flags: isAfter, path: path, state: name.after})
		if name.wasInterrupted() { // End with a "before" record again.
			names = append(names, record{path: path, state: name.after, until: name.until})
		}
	}
	for path := range set.held {
		names = append(names, record{flags: isHeld, path: path})
	}
	return slices.Concat(fileStarts, names, fileEnds)
}

// matchesGuestName reports whether the guest can have left a name in the given state. If not, the host has changed it.
func (c *change) matchesGuestName(s state) bool {
	isFromInterruptedChange := c.wasInterrupted() && s.Changed <= c.until
	return isFromInterruptedChange || c.after.sameName(s) || c.isRefresh(c.after, s)
}

// matchesGuestFile reports whether the guest can have left a file in the given state. If not, the host has changed it.
func (c *change) matchesGuestFile(s state) bool {
	changedDuringLease := s.Changed <= c.until
	return changedDuringLease || c.after.sameVersion(s)
}

// matchesGuestState reports whether the guest can have left a path in the state s. It also returns true if the guest
// has touched neither the path nor its file in this checkpoint.
func (set *changeSet) matchesGuestState(path string, s state) bool {
	name := set.names[path]
	if name != nil && !name.matchesGuestName(s) {
		return false
	}
	file := set.files[s.ID]
	return !s.isFile() || file == nil || file.matchesGuestFile(s)
}

// changesPath reports whether a path is different at the end of the checkpoint. A new timestamp is no difference. The
// path must be in set.names.
func (set *changeSet) changesPath(path string) bool {
	name := set.names[path]
	switch {
	case name.wasInterrupted(): // Assume that the change took effect.
		return true
	case !name.before.sameName(name.after):
		return !name.isRefresh(name.before, name.after)
	case !name.before.isFile():
		return !name.before.sameAttributes(name.after)
	}
	file := set.files[name.before.ID] // The name's record has added the file too.
	return file.written || !file.before.sameAttributes(file.after)
}
