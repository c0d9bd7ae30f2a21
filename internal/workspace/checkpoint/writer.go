package checkpoint

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// This file appends records to the current checkpoint, and saves files in that checkpoint's directory.

// The suffixes of the saved files. A file is saved either as a copy of its content, or by "parking" it, which means
// making a hard link to the file in the checkpoint's directory.
const (
	copySuffix   = ".copy"
	parkedSuffix = ".parked"
)

// A writer adds to the current checkpoint of a store, whose lock the caller must hold.
type writer struct {
	store *openStore
	// generation is the store's generation when journal was opened.
	generation int64
	journal    *os.File
	// set summarizes the records that the writer has read or written so far.
	set *changeSet
	// size is the number of bytes that those records take in the journal.
	size int64
}

// catchUp reads whatever other processes have recorded since the writer last had the lock.
func (w *writer) catchUp() error {
	if w.journal == nil || w.generation != w.store.head.Generation {
		if err := w.openJournal(); err != nil {
			return err
		}
	}
	end, err := w.journal.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if end == w.size {
		return nil
	}

	unread := make([]byte, end-w.size)
	if _, err := w.journal.ReadAt(unread, w.size); err != nil {
		return err
	}
	w.size += int64(w.set.read(unread))
	if w.size == end {
		return nil
	}
	return w.journal.Truncate(w.size) // The rest is a record that was only partly written, so discard it.
}

func (w *writer) openJournal() error {
	w.close()
	// The current checkpoint's directory is missing if a process deleted it, and crashed before starting a new checkpoint.
	if _, err := os.Stat(w.store.path(w.store.head.Current, "")); err != nil {
		if err := w.store.startCheckpoint(description{Cause: Background}); err != nil {
			return err
		}
	}
	journal, err := os.OpenFile(w.store.path(w.store.head.Current, journalFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	*w = writer{store: w.store, generation: w.store.head.Generation, journal: journal, set: newChangeSet()}
	return nil
}

func (w *writer) close() {
	if w.journal != nil {
		_ = w.journal.Close() // Each write has been checked.
		w.journal = nil
	}
}

// append writes records to the journal.
func (w *writer) append(records ...record) error {
	encoded := encodeRecords(records)
	if _, err := w.journal.WriteAt(encoded, w.size); err != nil {
		return err
	}
	w.size += int64(len(encoded))
	for _, r := range records {
		w.set.add(r)
	}
	w.store.head.JournalSize += int64(len(encoded))
	return w.store.writeHead()
}

// hasWritten reports whether a file was created or written to in this checkpoint. Such a file need not be saved again:
// an undo wants only the content from the start of the checkpoint, and either the file did not exist then, or that
// content was saved before the first write.
func (w *writer) hasWritten(id fileID) bool {
	file := w.set.files[id]
	return file != nil && file.written
}

// savedPath returns the path under which the current checkpoint saves a file.
func (w *writer) savedPath(id fileID, suffix string) string {
	return w.store.path(w.store.head.Current, savedName(id, suffix))
}

// saveBeforeRemoval saves the regular file at path, which is about to be unlinked or replaced. It makes a hard link to
// the file in the checkpoint's directory. If that fails, as it does across file systems, it copies the content.
func (w *writer) saveBeforeRemoval(t *tree, path string, s state) error {
	dirFD, name, err := t.locate(path)
	if err != nil {
		return err
	}
	switch err := unix.Linkat(dirFD, name, unix.AT_FDCWD, w.savedPath(s.ID, parkedSuffix), 0); err {
	case nil:
		w.store.head.SavedSize += s.DiskSize
		return nil
	case unix.EEXIST: // The file was already saved when another hard link to it was removed.
		return nil
	}
	return w.copyPath(t, path, s)
}

// copyPath saves the content of the regular file at a path.
func (w *writer) copyPath(t *tree, path string, s state) error {
	file, err := t.open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return w.copyFile(file, s)
}

// copyFile saves the content of a regular file.
func (w *writer) copyFile(file *os.File, s state) error {
	source, err := reopen(file, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer source.Close()

	// The copy gets its real name only when it is complete.
	temporary := w.store.path(w.store.head.Current, "incomplete")
	fd, err := unix.Open(temporary, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	target := os.NewFile(uintptr(fd), temporary)
	copyErr := hostfs.CopyContent(target, source)
	if err := errors.Join(copyErr, target.Close()); err != nil {
		_ = os.Remove(temporary)
		return err
	}
	w.store.head.SavedSize += s.DiskSize
	return unix.Rename(temporary, w.savedPath(s.ID, copySuffix))
}

// markDropped records that a version of a file is not in the history, by putting a symbolic link at copyPath, where
// that version's copy belongs. A missing copy would not do: an undo would conclude that the file was not written to in
// this checkpoint, and would restore a later version by mistake.
func markDropped(copyPath string) error {
	temporary := copyPath + ".new"
	_ = os.Remove(temporary) // A crash may have left the link.
	if err := os.Symlink("dropped", temporary); err != nil {
		return err
	}
	return os.Rename(temporary, copyPath)
}
