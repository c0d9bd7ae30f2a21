package project

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// A HeldItem is what the user accepts or rejects in one step: a held file, or all the held files of a directory that
// the guest has added or deleted. A held file is a guest's change to a protected file, kept aside for review.
type HeldItem struct {
	// ID is made from Path. Unlike a path, it is always short and valid UTF-8.
	ID string `json:"id"`
	// Path is the file or the directory, on the host.
	Path string `json:"path"`
	// Version changes whenever the guest or the user changes one of the files.
	Version string              `json:"version"`
	Files   []quarantine.Change `json:"-"`

	store quarantine.Store
}

// Items groups the held files into the items that the user decides on.
func (w Waiting) Items() []HeldItem {
	var items []HeldItem
	indexOf := map[string]int{}
	for _, file := range w.Files {
		path := cmp.Or(file.Group, file.Path) // Group is the added or deleted directory that the file is in, if any.
		if _, isKnown := indexOf[path]; !isKnown {
			indexOf[path] = len(items)
			items = append(items, HeldItem{ID: hostfs.Key(path), Path: path, store: w.store})
		}
		item := &items[indexOf[path]]
		item.Files = append(item.Files, file)
	}
	for i := range items {
		items[i].Version = quarantine.Fingerprint(items[i].Files)
	}
	return items
}

// Accept puts the item's files on the host, but only if the item still has the version that the user has seen. With
// force, it overwrites a file even if the user has edited that file since the guest's change.
func (item HeldItem) Accept(dir state.Dir, seenVersion string, force bool) error {
	if err := item.checkVersion(seenVersion); err != nil {
		return err
	}
	if err := item.store.AcceptSeen(item.Files, force); err != nil {
		return err
	}
	item.asWaiting().waitForGuestCache()
	RecordDecision(dir, "accepted", item.Files)
	return nil
}

// Reject discards the item's files, but only if the item still has the version that the user has seen.
func (item HeldItem) Reject(dir state.Dir, seenVersion string) error {
	if err := item.checkVersion(seenVersion); err != nil {
		return err
	}
	if err := item.asWaiting().Reject(); err != nil {
		return err
	}
	RecordDecision(dir, "rejected", item.Files)
	return nil
}

func (item HeldItem) asWaiting() Waiting { return Waiting{Files: item.Files, store: item.store} }

func (item HeldItem) checkVersion(seenVersion string) error {
	if seenVersion == "" {
		return errkind.BadRequest.Mark(errors.New("the version that you have reviewed is missing"))
	}
	if seenVersion != item.Version {
		err := errkind.VersionChanged.Mark(fmt.Errorf("%s has changed since it was shown", item.Path))
		return hint.Wrap(err, "read the new version, and decide again")
	}
	return nil
}

// RecordDecision writes to a sandbox's audit log that held files were "accepted" or "rejected".
func RecordDecision(dir state.Dir, decision string, files []quarantine.Change) {
	log := dir.Audit()
	for _, file := range files {
		log.Add(audit.Event{Kind: audit.Held, Action: decision, Subject: file.Path})
	}
}
