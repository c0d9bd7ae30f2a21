package web

import (
	"context"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/ui/api"
)

type inboxView struct {
	api.Inbox
	Held         []heldView
	HasSandboxes bool
}

// A heldView shows a guest's change to protected files, which is held until the user accepts or rejects it.
type heldView struct {
	api.HeldItem
	Diff diffView
}

// Name returns the item's path relative to its project.
func (v heldView) Name() string { return strings.TrimPrefix(v.Path, filepath.Dir(v.Config)+"/") }

// Address returns the address of the item's own page. With [api.Prefix] in front, it is the item's path in the API.
func (v heldView) Address() string { return "/sandboxes/" + v.SandboxID + "/held/" + v.ID }

func inboxPage(ctx context.Context, r request, _ struct{}) (page, error) {
	inbox, err := api.GetInbox(ctx, r.session, struct{}{})
	if err != nil {
		return page{}, err
	}
	v := inboxView{Inbox: inbox, HasSandboxes: len(r.session.Sandboxes) > 0}
	for _, item := range inbox.Held {
		held := heldView{HeldItem: item}
		// The inbox shows the start of the unfiltered diff, whose links lead to the item's own page.
		held.Diff = newDiffView(item.Diff, api.DiffRequest{}, rowRequest{}, location{path: held.Address()})
		v.Held = append(v.Held, held)
	}
	return page{Title: "Inbox", Section: "inbox", template: "inbox", data: v}, nil
}

type heldItemRequest struct {
	api.HeldItemRequest
	rowRequest
}

func heldItemPage(ctx context.Context, r request, in heldItemRequest) (page, error) {
	in.DiffRequest = withPageSize(in.DiffRequest)
	item, err := api.GetHeldItem(ctx, r.session, in.HeldItemRequest)
	if err != nil {
		return page{}, err
	}
	v := heldView{HeldItem: item, Diff: newDiffView(item.Diff, in.DiffRequest, in.rowRequest, r.here)}
	return page{Title: "Held files", Section: "inbox", template: "held-page", data: v}, nil
}
