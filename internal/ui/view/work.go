package view

import (
	"context"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// Diff is the result of `vivarium diff`.
type Diff struct {
	// Waiting has the guest's changes to protected files that await the user's review.
	project.Waiting
	// Changes lists the files that have changed in a clone.
	Changes []clone.Change `json:"changes"`
	// Patch is a unified diff of the changed files and the held files.
	Patch string `json:"diff"`
}

// NewDiff returns a Diff whose lists are empty, and not nil.
func NewDiff() Diff {
	return Diff{
		Waiting: project.Waiting{Files: []quarantine.Change{}, Commits: []quarantine.Commit{}},
		Changes: []clone.Change{},
	}
}

// ReadWork fills in the changed files and the patch of a clone's work. The rules say which files are protected.
func (d *Diff) ReadWork(ctx context.Context, work *clone.Work, rules *pathrule.Rules) error {
	changes, err := work.Changes(ctx, rules)
	if err != nil {
		return err
	}
	const includeBinaries = false
	patch, err := work.Patch(ctx, includeBinaries)
	if err != nil {
		return err
	}
	d.Changes = nonNil(changes)
	d.Patch = patch
	return nil
}

// Pull is the result of `vivarium pull`.
type Pull struct{ project.Pulled }
