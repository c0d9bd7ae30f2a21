package checkpoint

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A savedFile is a file in a checkpoint's directory. It is either a copy of a user's file, or a hard link to that file,
// which is then said to be parked.
type savedFile struct {
	id       fileID
	path     string
	isParked bool
	// isDropped means that the copy was dropped to make room, and only a marker is left; see [markDropped].
	isDropped bool
}

// listSaved returns the saved files of one checkpoint.
func (s *openStore) listSaved(checkpointID int64) ([]savedFile, error) {
	dir, err := os.Open(s.path(checkpointID, ""))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	entries, err := dir.ReadDir(-1)

	var saved []savedFile
	for _, entry := range entries {
		digits, extension, _ := strings.Cut(entry.Name(), ".")
		suffix := "." + extension
		id, err := strconv.ParseUint(digits, 16, 64)
		if err != nil || (suffix != copySuffix && suffix != parkedSuffix) {
			continue
		}
		saved = append(saved, savedFile{
			id:        fileID(id),
			path:      dir.Name() + "/" + entry.Name(),
			isParked:  suffix == parkedSuffix,
			isDropped: !entry.Type().IsRegular(),
		})
	}
	return saved, err
}

func (f savedFile) name() string { return filepath.Base(f.path) }

func (f savedFile) diskSize() int64 {
	s, _ := statAt(unix.AT_FDCWD, f.path) // A file that is gone takes no space.
	return s.DiskSize
}

// drop removes the file's content from the history.
func (f savedFile) drop() error {
	if f.isParked {
		return os.Remove(f.path)
	}
	return markDropped(f.path)
}

// linkSaved gives a saved file a second name. Unlike os.Link on some systems, it does not follow the symbolic link that
// marks a dropped copy.
func linkSaved(from, to string) error { return unix.Linkat(unix.AT_FDCWD, from, unix.AT_FDCWD, to, 0) }

// A savedIndex has the saved files of a checkpoint and of all later checkpoints.
type savedIndex struct {
	// copies has the earliest copy of each file.
	copies map[fileID]savedFile
	// parked has the paths under which each file is parked.
	parked map[fileID][]string
}

func (s *openStore) indexSaved(checkpoints []*checkpoint) (savedIndex, error) {
	index := savedIndex{copies: map[fileID]savedFile{}, parked: map[fileID][]string{}}
	for _, c := range checkpoints {
		saved, err := s.listSaved(c.id)
		if err != nil {
			return index, err
		}
		for _, file := range saved {
			_, hasEarlierCopy := index.copies[file.id]
			if file.isParked {
				index.parked[file.id] = append(index.parked[file.id], file.path)
			} else if !hasEarlierCopy {
				index.copies[file.id] = file
			}
		}
	}
	return index, nil
}

// removeParked removes the parked names of a regular file from every checkpoint.
func (s *openStore) removeParked(file state) error {
	ids, err := s.checkpointIDs()
	for _, id := range ids {
		if unix.Unlink(s.path(id, savedName(file.ID, parkedSuffix))) == nil {
			s.head.SavedSize = max(0, s.head.SavedSize-file.DiskSize)
		}
	}
	return err
}

func savedName(id fileID, suffix string) string { return fmt.Sprintf("%016x%s", id, suffix) }
