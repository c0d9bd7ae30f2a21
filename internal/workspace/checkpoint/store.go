package checkpoint

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// This file opens and locks the directory of a sandbox's undo history, and starts checkpoints in it.

const (
	formatVersion = 1

	headFile        = "head"
	descriptionFile = "checkpoint.json"
	journalFile     = "journal"

	// checkpointOverhead is what a checkpoint's directory and description count towards head.JournalSize.
	checkpointOverhead = 4 << 10
)

// A Store is the directory of one sandbox's history. All the guests of the sandbox, and any number of commands, may
// use it at the same time.
type Store struct {
	Dir string
	// BeforeStep, if it is set, is called before each step of an undo. Tests use it to kill the undo there.
	BeforeStep func()
}

// A head is the content of a store's headFile: the little state that must be read before any change is recorded.
type head struct {
	// Generation grows whenever a checkpoint starts or a journal is rewritten. It is the first field, where
	// [Client.Generation] finds it.
	Generation int64
	Version    int64
	// Current is the ID of the checkpoint that takes new changes.
	Current int64
	// SavedSize is the space that the saved files take, and JournalSize is the space that everything else takes.
	SavedSize, JournalSize int64
	// Undo says how far an undo has got, if the current checkpoint records an undo.
	Undo undoPhase
}

// An undoPhase says how far an undo has got. If the undo's process is killed, the phase tells the next holder of the
// lock what to do.
type undoPhase int64

const (
	noUndo undoPhase = iota
	// undoSaving means that no file has changed yet, so the next holder must drop the undo.
	undoSaving
	// undoChanging means that everything has been saved, so the next holder must finish the undo.
	undoChanging
)

// A Cause says what started a checkpoint. The values are stored, and appear in --json.
type Cause string

// The causes.
const (
	Boot   Cause = "boot"
	Exec   Cause = "exec"
	Shell  Cause = "shell"
	Run    Cause = "run"
	Agent  Cause = "agent"
	Prompt Cause = "prompt"
	// Manual is the cause of a checkpoint that the user has named.
	Manual Cause = "checkpoint"
	// HostEdit is the cause of a checkpoint that saves the user's edit of a file that the guest was working on. The
	// guest's changes on both sides of such a checkpoint count as one change set.
	HostEdit Cause = "edit"
	Undo     Cause = "undo"
	Redo     Cause = "redo"
	// Background is the cause of the checkpoint that follows an undo or a redo. It takes the changes of any programs that
	// are still running in the guest.
	Background Cause = "background"
)

// A description is the content of a checkpoint's descriptionFile.
type description struct {
	Time  time.Time `json:"time"`
	Cause Cause     `json:"cause"`
	Label string    `json:"label,omitempty"`
	Names []string  `json:"names,omitempty"`
	// Target is the checkpoint that an undo or a redo goes back to.
	Target int64 `json:"target,omitempty"`
	// Paths are the paths that an undo is limited to. They are bytes, because a path need not be UTF-8.
	Paths [][]byte `json:"paths,omitempty"`
	// Token is random text, which an undo or a redo uses in the names of its temporary files.
	Token string `json:"token,omitempty"`
	// Failed means that an undo or a redo stopped at an error.
	Failed bool `json:"failed,omitempty"`
}

func (d description) isRestore() bool { return d.Cause == Undo || d.Cause == Redo }

// An openStore is a store whose head is open. The caller must call lock before it uses any other method.
type openStore struct {
	dir        string
	file       *os.File
	head       head
	beforeStep func()
}

// Exists reports whether the store has ever been opened for a guest or a named checkpoint.
func (s Store) Exists() bool {
	_, err := os.Stat(filepath.Join(s.Dir, headFile))
	return err == nil
}

// open opens the store, and creates it if necessary.
func (s Store) open() (*openStore, error) {
	if err := os.MkdirAll(s.Dir, 0o700); err != nil {
		return nil, err
	}
	// The saved files are opened through a [tree], which follows no symbolic link, so the store's path must have none.
	dir, err := filepath.EvalSymlinks(s.Dir)
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(filepath.Join(dir, headFile), os.O_RDWR|os.O_CREATE, 0o600)
	store := &openStore{dir: dir, file: file, beforeStep: s.BeforeStep}
	if store.beforeStep == nil {
		store.beforeStep = func() {}
	}
	return store, err
}

// withLock calls use while it holds the store's lock. It first finishes an undo that was killed halfway.
func (s Store) withLock(ctx context.Context, use func(*openStore) error) error {
	store, err := s.open()
	if err != nil {
		return err
	}
	defer store.file.Close() // This releases the lock.

	for {
		err := store.lock(unix.LOCK_NB)
		if err == nil {
			return use(store)
		}
		if err != unix.EWOULDBLOCK {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(time.Millisecond):
		}
	}
}

// lock takes the store's lock, and reads the head. It finishes an undo that was killed halfway. flags is 0 to wait for
// the lock, or unix.LOCK_NB.
func (s *openStore) lock(flags int) error {
	err := unix.Flock(int(s.file.Fd()), unix.LOCK_EX|flags)
	for err == unix.EINTR {
		err = unix.Flock(int(s.file.Fd()), unix.LOCK_EX|flags)
	}
	if err != nil {
		return err
	}

	if err := s.readHead(); err != nil {
		s.unlock()
		return err
	}
	if s.head.Undo == noUndo {
		return nil
	}
	if err := s.resumeUndo(); err != nil {
		s.unlock()
		return fmt.Errorf("finishing an undo that was interrupted: %w", err)
	}
	return nil
}

func (s *openStore) unlock() { _ = unix.Flock(int(s.file.Fd()), unix.LOCK_UN) }

func (s *openStore) readHead() error {
	var isWhole bool
	var err error
	s.head, isWhole, err = readHead(s.file)
	switch {
	case err != nil:
		return err
	case !isWhole: // The store is new, or a power cut has lost its head.
		return s.rebuildHead()
	case s.head.Version > formatVersion:
		return hint.Wrap(fmt.Errorf("%s was written by a later vivarium", s.dir), "upgrade vivarium")
	}
	return nil
}

func readHead(file *os.File) (h head, isWhole bool, err error) {
	encoded := make([]byte, binary.Size(h))
	size, err := unix.Pread(int(file.Fd()), encoded, 0)
	if err != nil {
		return h, false, err
	}
	_, decodeErr := binary.Decode(encoded[:size], binary.LittleEndian, &h)
	return h, decodeErr == nil, nil
}

func (s *openStore) rebuildHead() error {
	ids, err := s.checkpointIDs()
	if err != nil {
		return err
	}
	newestID := slices.Max(append(ids, 0)) // A new store has no checkpoint yet.
	s.head = head{Version: formatVersion, Current: newestID}
	if err := s.startCheckpoint(description{Cause: Boot}); err != nil {
		return err
	}
	return s.measure()
}

func (s *openStore) writeHead() error {
	encoded, _ := binary.Append(nil, binary.LittleEndian, &s.head) // The head has a fixed size.
	_, err := s.file.WriteAt(encoded, 0)
	return err
}

// path returns the path of a file in a checkpoint's directory, or of that directory if name is "".
func (s *openStore) path(id int64, name string) string {
	return filepath.Join(s.dir, strconv.FormatInt(id, 10), name)
}

// checkpointIDs returns the IDs of the checkpoints' directories, oldest first.
func (s *openStore) checkpointIDs() ([]int64, error) {
	entries, err := os.ReadDir(s.dir)
	var ids []int64
	for _, entry := range entries {
		if id, err := strconv.ParseInt(entry.Name(), 10, 64); err == nil {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids, err
}

// startCheckpoint makes a new checkpoint the current checkpoint.
func (s *openStore) startCheckpoint(d description) error {
	id := s.head.Current + 1
	if err := os.MkdirAll(s.path(id, ""), 0o700); err != nil {
		return err
	}
	d.Time = time.Now()
	if err := s.describe(id, d); err != nil {
		return err
	}

	s.head.Current = id
	s.head.Generation++
	s.head.JournalSize += checkpointOverhead
	return s.writeHead()
}

// mark starts a checkpoint. If the current checkpoint has no records and is not an undo or a redo, mark reuses it: that
// checkpoint gets the new description, and keeps the names that the user has given it.
func (s *openStore) mark(d description) error {
	id := s.head.Current
	journal, journalErr := os.Stat(s.path(id, journalFile))
	current, descriptionErr := s.readDescription(id)
	hasRecords := journalErr == nil && journal.Size() > 0
	if hasRecords || descriptionErr != nil || current.isRestore() {
		return s.startCheckpoint(d)
	}
	d.Time = time.Now()
	d.Names = slices.Compact(append(current.Names, d.Names...))
	return s.describe(id, d)
}

func (s *openStore) describe(id int64, d description) error {
	encoded, err := json.Marshal(d)
	if err != nil {
		return err
	}
	return replaceFile(s.path(id, descriptionFile), encoded)
}

func (s *openStore) readDescription(id int64) (description, error) {
	var d description
	encoded, err := os.ReadFile(s.path(id, descriptionFile))
	if err != nil {
		return d, err
	}
	if err := json.Unmarshal(encoded, &d); err != nil {
		// A power cut has emptied the file. The journal may still be intact, so a placeholder keeps the checkpoint usable.
		return description{Cause: Boot}, nil
	}
	return d, nil
}

// replaceFile writes a file atomically. Unlike hostfs.WriteFile it does not sync, which would slow down every exec.
func replaceFile(path string, content []byte) error {
	temporary := path + ".new"
	if err := os.WriteFile(temporary, content, 0o600); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}

// ignoreNotExist returns nil if err says that a file does not exist.
func ignoreNotExist(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
