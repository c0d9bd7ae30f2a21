package clone

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/lfs"
)

// This file saves the work of a guest whose disk is not kept, so that it can be pulled after the guest is gone. Each
// piece of saved work has a directory in vivarium's state directory. Its layout is a stored format:
//
//	saved.json   The [Saved] record, which is written last.
//	clone.json   The [Clone] record.
//	objects-N/   The git objects that the user's repository N lacks.
//	lfs/         The Git LFS objects that the user's repositories lack.

const (
	savedDir  = "saved"
	savedFile = "saved.json"

	// SavedPrefix starts the ID of saved work. Its dash tells such an ID apart from a task's ID, which never has one.
	SavedPrefix = "run-"
)

// Saved is a guest's work that is stored on the host, but is not yet in the user's repository.
type Saved struct {
	ID   string    `json:"id"`
	Time time.Time `json:"time"`
	// Branch is the branch that a pull puts the work on by default.
	Branch string `json:"branch"`
	// Author and Message are the values of [Work.Author] and [Work.Message].
	Author  config.Git `json:"author"`
	Message string     `json:"message,omitempty"`
	// Source is the workspace's path on the host.
	Source string `json:"source"`
	// Pulled is true if the work has been put on a branch since it was saved.
	Pulled bool `json:"pulled,omitempty"`
	// Repos describes the repositories, in the same order as [Clone.Repos].
	Repos []savedRepo `json:"repos"`

	dir string
}

// A savedRepo is the stored part of the guest's report on one repository.
type savedRepo struct {
	Current  repoState         `json:"now"`
	SideRefs map[string]string `json:"sides,omitempty"`
}

// Stored implements [hostfs.Stored].
func (Saved) Stored() {}

// Save stores the work, completely or not at all, and returns its ID. The workspace must be a repository.
func (w *Work) Save(ctx context.Context, branch string) (string, error) {
	const idLength = 8
	id := SavedPrefix + strings.ToLower(rand.Text()[:idLength])
	dir, err := hostfs.StateDir(savedDir, id)
	if err != nil {
		return "", err
	}

	saved := &Saved{
		ID:      id,
		Time:    time.Now(),
		Branch:  branch,
		Author:  w.Author,
		Message: w.Message,
		Source:  w.clone.Source,
		dir:     dir,
	}
	if err := saved.write(ctx, w); err != nil {
		return "", errors.Join(err, saved.Remove())
	}
	return id, nil
}

// write fills the saved work's directory: first the objects, then clone.json, and last saved.json.
func (s *Saved) write(ctx context.Context, w *Work) error {
	savedClone := *w.clone
	savedClone.dir = s.dir
	for i, r := range w.reports {
		if err := r.saveObjects(ctx, savedClone.objectsDir(i), s.lfsStore()); err != nil {
			return err
		}
		s.Repos = append(s.Repos, savedRepo{Current: r.current, SideRefs: r.sideRefs})
	}

	if err := savedClone.save(); err != nil {
		return err
	}
	return s.save()
}

// saveObjects copies each object that the guest's work needs, unless the user's repository already has the object. Git
// objects go to objectsDir, and Git LFS objects go to store.
func (r *report) saveObjects(ctx context.Context, objectsDir string, store lfs.Store) error {
	// Create objectsDir, with the user's object directory as its alternate.
	if _, err := r.Git.WithObjectDir(objectsDir, r.ownObjectDir()); err != nil {
		return err
	}

	revisions := []string{r.Base.Tree, r.Base.Head, r.current.Tree, r.current.Head}
	revisions = slices.AppendSeq(revisions, maps.Values(r.sideRefs))
	revisions = slices.DeleteFunc(revisions, func(id string) bool { return id == "" })
	if err := r.copyNewObjects(ctx, objectsDir, revisions...); err != nil {
		return err
	}

	missing, _, err := r.missingLFS(ctx, revisions...)
	if err != nil {
		return err
	}
	if len(missing) == 0 {
		return nil
	}
	return r.fetchLFS(ctx, missing, store)
}

func (s *Saved) lfsStore() lfs.Store { return lfs.Store{Dir: hostfs.Resolve(s.dir) + "/lfs"} }

func (s *Saved) save() error { return hostfs.Save(filepath.Join(s.dir, savedFile), formatVersion, s) }

// AllSaved lists the saved work of every project.
func AllSaved() ([]*Saved, error) {
	parent, err := hostfs.StateDir(savedDir)
	if err != nil {
		return nil, err
	}
	entries, _ := os.ReadDir(parent) // the directory may not exist yet

	var all []*Saved
	for _, entry := range entries {
		if saved, ok := loadSaved(parent, entry); ok {
			all = append(all, saved)
		}
	}
	return all, nil
}

// loadSaved returns the saved work in one entry of the directory parent, or a placeholder if its record is unreadable.
// It returns false if the entry is gone, or if another process may still be saving the work.
func loadSaved(parent string, entry os.DirEntry) (*Saved, bool) {
	dir := filepath.Join(parent, entry.Name())
	saved, loadErr := hostfs.Load[Saved](filepath.Join(dir, savedFile), formatVersion)
	if loadErr != nil {
		info, err := entry.Info()
		if err != nil {
			return nil, false
		}
		mayBeInProgress := errors.Is(loadErr, os.ErrNotExist) && time.Since(info.ModTime()) < time.Hour
		if mayBeInProgress {
			return nil, false
		}
		saved = Saved{ID: entry.Name(), Time: info.ModTime(), Source: "an unreadable record"}
	}
	saved.dir = dir
	return &saved, true
}

// FindSaved returns the saved work whose ID starts with id. It fails unless there is exactly one match.
func FindSaved(id string) (*Saved, error) {
	all, err := AllSaved()
	if err != nil {
		return nil, err
	}

	matches := slices.DeleteFunc(all, func(s *Saved) bool { return !strings.HasPrefix(s.ID, id) })
	if len(matches) == 0 {
		err := fmt.Errorf("there is no saved work %q", id)
		return nil, hint.Wrap(err, "`vivarium gc --dry-run` lists all saved work")
	}
	if len(matches) > 1 {
		err := fmt.Errorf("%d pieces of saved work start with %s", len(matches), id)
		return nil, hint.Wrap(err, "give the whole ID; `vivarium gc --dry-run` lists them")
	}
	return matches[0], nil
}

// Open loads the saved work, so that it can be reviewed or pulled. The caller must close the result.
func (s *Saved) Open() (*Work, error) {
	c, err := Load(s.dir)
	if err != nil {
		return nil, err
	}
	if c == nil || len(c.Repos) != len(s.Repos) {
		return nil, fmt.Errorf("the saved work in %s is incomplete", s.dir)
	}

	work, err := c.newWork(func(i int, quarantineDir string) (*report, error) {
		quarantine, err := c.withObjectDir(i, quarantineDir)
		if err != nil {
			return nil, err
		}
		return &report{
			repo:       c.Repos[i],
			current:    s.Repos[i].Current,
			sideRefs:   s.Repos[i].SideRefs,
			quarantine: quarantine,
			fetchLFS:   lfsFromStore(s.lfsStore()),
		}, nil
	})
	if err != nil {
		return nil, err
	}
	work.Author = s.Author
	work.Message = s.Message
	return work, nil
}

// AdoptPulls copies the record of pulls from a task's saved work to c, which is the task's own clone. Call it after
// pulling the saved work, because such a pull updates only the saved work's copy of clone.json.
func (c *Clone) AdoptPulls(saved *Work) error {
	for i, r := range saved.clone.Repos {
		c.Repos[i].Pulled = r.Pulled
	}
	return c.save()
}

// MarkPulled records that the work is on a branch, so that `vivarium gc` may remove the saved copy without asking.
func (s *Saved) MarkPulled() error {
	s.Pulled = true
	return s.save()
}

// Remove deletes the saved work.
func (s *Saved) Remove() error { return os.RemoveAll(s.dir) }
