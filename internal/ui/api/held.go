package api

import (
	"context"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// An Origin says which sandbox something belongs to, in a response that may span sandboxes.
type Origin struct {
	SandboxID string `json:"sandbox_id"`
	Sandbox   string `json:"sandbox"`
	// Config is the path of the file that declares the sandbox.
	Config string `json:"config"`
}

// OriginOf returns the Origin of whatever belongs to a sandbox.
func OriginOf(sandbox *overview.Sandbox) Origin {
	return Origin{SandboxID: sandbox.ID, Sandbox: sandbox.Dir.Name, Config: sandbox.Dir.Config}
}

// A HeldItem is a guest's change to a protected file or directory, which is held until the user accepts or rejects it.
// It includes a page of the change's diff.
type HeldItem struct {
	Origin
	project.HeldItem
	// Why is the reason why the item's first file is held.
	Why string `json:"why"`
	// Overtaken means that the user has changed one of the files since the guest wrote its own version.
	Overtaken bool `json:"overtaken,omitempty"`
	Diff      Diff `json:"diff"`
}

// previewOfHeldItem selects the first few files of a held item's diff, which are all that a list of items shows.
var previewOfHeldItem = DiffRequest{PageRequest: PageRequest{Limit: 5}}

func describeHeldItem(sandbox *overview.Sandbox, item project.HeldItem, page DiffRequest) (HeldItem, error) {
	diff, err := readDiff(page, func(request overview.DiffRequest) (overview.Diff, error) {
		return sandbox.HeldDiff(item, request)
	})
	if err != nil {
		return HeldItem{}, err
	}
	return HeldItem{
		Origin:    OriginOf(sandbox),
		HeldItem:  item,
		Why:       item.Files[0].Why, // An item has at least one file.
		Overtaken: slices.ContainsFunc(item.Files, func(c quarantine.Change) bool { return c.Overtaken }),
		Diff:      diff,
	}, nil
}

// previewHeldItems describes items with the start of their diffs. The result is never nil.
func previewHeldItems(sandbox *overview.Sandbox, items []project.HeldItem) ([]HeldItem, error) {
	previews := []HeldItem{}
	for _, item := range items {
		preview, err := describeHeldItem(sandbox, item, previewOfHeldItem)
		if err != nil {
			return nil, err
		}
		previews = append(previews, preview)
	}
	return previews, nil
}

// A HeldList has a page of a sandbox's held items, and all its flagged commits (the guest's commits that change
// protected files).
type HeldList struct {
	Held    []HeldItem          `json:"held"`
	Commits []quarantine.Commit `json:"commits"`
	Page
}

func listHeld(ctx context.Context, s *overview.Session, in SandboxPageRequest) (HeldList, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return HeldList{}, err
	}
	waiting, err := sandbox.Held(ctx)
	if err != nil {
		return HeldList{}, err
	}
	items, page, err := pageOf(waiting.Items(), in.PageRequest)
	if err != nil {
		return HeldList{}, err
	}
	previews, err := previewHeldItems(sandbox, items)
	return HeldList{Held: previews, Commits: waiting.Commits, Page: page}, err
}

// A HeldItemRef names a held item in a path.
type HeldItemRef struct {
	SandboxRef
	Item string `json:"-" path:"item" doc:"The held item's id."`
}

func (ref HeldItemRef) find(ctx context.Context, s *overview.Session) (*overview.Sandbox, project.HeldItem, error) {
	sandbox, err := s.Find(ref.Sandbox)
	if err != nil {
		return nil, project.HeldItem{}, err
	}
	item, err := sandbox.HeldItem(ctx, ref.Item)
	return sandbox, item, err
}

// A HeldItemRequest selects a page of a held item's diff.
type HeldItemRequest struct {
	HeldItemRef
	DiffRequest
}

// GetHeldItem returns a held item.
func GetHeldItem(ctx context.Context, s *overview.Session, in HeldItemRequest) (HeldItem, error) {
	sandbox, item, err := in.find(ctx, s)
	if err != nil {
		return HeldItem{}, err
	}
	return describeHeldItem(sandbox, item, in.DiffRequest)
}

// A rejectRequest names the version of a held item that the user has reviewed. Accepting needs the same fields.
type rejectRequest struct {
	HeldItemRef
	Version string `json:"version" jsonschema:"The version that the user has reviewed."`
}

type acceptRequest struct {
	rejectRequest
	Force bool `json:"force,omitempty" jsonschema:"Also replace files that the user has changed since the guest did."`
}

func acceptHeldItem(ctx context.Context, s *overview.Session, in acceptRequest) (Warned, error) {
	sandbox, item, err := in.find(ctx, s)
	if err != nil {
		return Warned{}, err
	}
	return Warned{}, item.Accept(sandbox.Dir, in.Version, in.Force)
}

func rejectHeldItem(ctx context.Context, s *overview.Session, in rejectRequest) (Warned, error) {
	sandbox, item, err := in.find(ctx, s)
	if err != nil {
		return Warned{}, err
	}
	if err := item.Reject(sandbox.Dir, in.Version); err != nil {
		return Warned{}, err
	}
	var warned Warned
	// If the guest deleted a .git directory, rejecting the deletion restores only the protected files in it.
	rejected := project.Waiting{Files: item.Files}
	for _, dir := range rejected.BrokenRepositories() {
		warning := dir + " has its settings and hooks again, but not its commits; an undo brings them back"
		warned.Warnings = append(warned.Warnings, warning)
	}
	return warned, nil
}

type commitRef struct {
	SandboxRef
	Commit string `json:"-" path:"commit" doc:"The commit's whole id."`
}

func acceptCommit(ctx context.Context, s *overview.Session, in commitRef) (Warned, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Warned{}, err
	}
	return Warned{}, sandbox.AcceptCommit(ctx, in.Commit)
}
