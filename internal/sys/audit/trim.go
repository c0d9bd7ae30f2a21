package audit

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/jsonl"
)

// maxSize is the size in bytes above which an audit log is trimmed. Trimming leaves half of maxSize.
const maxSize = 64 << 20

// A class is the set of events that have the same kind and action. Trimming lets each class keep an equal part of the
// log.
type class struct {
	kind   Kind
	action string
}

// droppedAction is the action of the event that trimming writes to say how many events a class has lost.
const droppedAction = "dropped"

// trim drops the oldest events of the largest classes from the log at path, if the log is larger than limit.
// It changes nothing if another process is already trimming the log.
func trim(path string, limit int64) error {
	lock, err := hostfs.TryLock(path + ".lock")
	if err != nil {
		return err
	}
	defer lock.Close()

	old, err := os.Open(path)
	if err != nil {
		return err
	}
	defer old.Close()

	sizes, total, err := measure(old)
	if err != nil {
		return err
	}
	if total <= limit {
		return nil
	}

	trimmedPath := path + ".new"
	defer func() { _ = os.Remove(trimmedPath) }() // The file is already gone if the rename succeeded.
	copiedUntil, err := writeTrimmed(trimmedPath, old, excess(sizes, limit/2))
	if err != nil {
		return err
	}
	if err := os.Rename(trimmedPath, path); err != nil {
		return err
	}

	// Other processes may have appended to the old file in the meantime. Copy their lines to the new file.
	_, err = jsonl.ReadFrom(old, copiedUntil, func(line []byte) error {
		_, err := appendTo(path, line)
		return err
	})
	return err
}

// measure returns the number of bytes that each class takes up in a log, and the size of the whole log.
func measure(log *os.File) (map[class]int64, int64, error) {
	sizes := map[class]int64{}
	total, err := jsonl.ReadFrom(log, 0, func(line []byte) error {
		var e Event
		if jsonl.Decode(line, &e) {
			sizes[class{e.Kind, e.Action}] += int64(len(line))
		}
		return nil
	})
	return sizes, total, err
}

// excess returns how many bytes each class must lose for all classes to fit in capacity. Each class may keep an equal
// part of capacity. If a small class needs less, the space that is left goes to the larger classes.
func excess(sizes map[class]int64, capacity int64) map[class]int64 {
	smallestFirst := slices.SortedFunc(maps.Keys(sizes), func(a, b class) int {
		return cmp.Compare(sizes[a], sizes[b])
	})

	toDrop := map[class]int64{}
	for i, c := range smallestFirst {
		classesLeft := int64(len(smallestFirst) - i)
		equalPart := capacity / classesLeft
		kept := min(sizes[c], equalPart)
		toDrop[c] = sizes[c] - kept
		capacity -= kept
	}
	return toDrop
}

// writeTrimmed copies the log old to a new file at path, leaving out the first toDrop[c] bytes of each class c.
// It counts toDrop down as it goes, and returns the offset in old up to which it has read.
func writeTrimmed(path string, old *os.File, toDrop map[class]int64) (int64, error) {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY|os.O_TRUNC, 0o600)
	if err != nil {
		return 0, err
	}

	out := bufio.NewWriter(file)
	dropped := map[class]int{}
	end, err := jsonl.ReadFrom(old, 0, func(line []byte) error {
		var e Event
		if !jsonl.Decode(line, &e) {
			return nil
		}
		c := class{e.Kind, e.Action}
		if toDrop[c] <= 0 {
			_, err := out.Write(line)
			return err
		}

		toDrop[c] -= int64(len(line))
		dropped[c]++
		if toDrop[c] > 0 {
			return nil
		}

		// A summary takes the place of the last event that the class loses.
		return json.NewEncoder(out).Encode(Event{
			Version: formatVersion,
			Time:    e.Time,
			Kind:    c.kind,
			Action:  droppedAction,
			Detail:  fmt.Sprintf("%d earlier %q events, because the audit log was full", dropped[c], c.action),
		})
	})
	return end, errors.Join(err, out.Flush(), file.Sync(), file.Close())
}
