package web

import (
	"context"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/ui/api"
)

// statusRefreshSeconds is how often a sandbox's pages are reloaded. They must poll, because the API sends no event when
// logs or memory use change.
const statusRefreshSeconds = 2

// A sandboxView has what all the tabs of a sandbox's page show.
type sandboxView struct {
	api.Sandbox
	Tab  string
	Here location
}

// Unforwarded returns the ports on which the guest listens, and that the host cannot reach yet.
func (v sandboxView) Unforwarded() []uint16 {
	return slices.DeleteFunc(slices.Clone(v.Listening), func(port uint16) bool {
		return slices.ContainsFunc(v.Ports, func(forward config.Forward) bool { return forward.Guest == port })
	})
}

func (v sandboxView) page(template string, data any) page {
	return page{Title: v.Name, Section: "sandboxes", RefreshSeconds: statusRefreshSeconds, template: template, data: data}
}

func readSandbox(ctx context.Context, r request, ref api.SandboxRef, tab string) (sandboxView, error) {
	sandbox, err := api.GetSandbox(ctx, r.session, ref)
	return sandboxView{Sandbox: sandbox, Tab: tab, Here: r.here}, err
}

func sandboxesPage(ctx context.Context, r request, in api.PageRequest) (page, error) {
	list, err := api.ListSandboxes(ctx, r.session, in)
	data := struct {
		api.SandboxList
		Here location
	}{list, r.here}
	return page{Title: "Sandboxes", Section: "sandboxes", template: "sandboxes", data: data}, err
}

func sandboxPage(ctx context.Context, r request, in api.LogRequest) (page, error) {
	v, err := readSandbox(ctx, r, in.SandboxRef, "overview")
	if err != nil {
		return page{}, err
	}
	log, err := api.GetLog(ctx, r.session, in)
	if err != nil {
		return page{}, err
	}
	return v.page("sandbox", struct {
		sandboxView
		Log overview.Log
	}{v, log}), nil
}

func networkPage(ctx context.Context, r request, in api.SandboxPageRequest) (page, error) {
	v, err := readSandbox(ctx, r, in.SandboxRef, "network")
	if err != nil {
		return page{}, err
	}
	network, err := api.GetNetwork(ctx, r.session, in)
	if err != nil {
		return page{}, err
	}
	var hosts []api.PendingHost
	for _, pending := range network.Pending.Pending {
		origin := api.Origin{SandboxID: v.ID, Sandbox: v.Name, Config: v.Config}
		hosts = append(hosts, api.PendingHost{Origin: origin, HostRequest: pending})
	}
	return v.page("sandbox-network", struct {
		sandboxView
		Network api.Network
		Hosts   []api.PendingHost
	}{v, network, hosts}), nil
}

func historyPage(ctx context.Context, r request, in api.SandboxPageRequest) (page, error) {
	v, err := readSandbox(ctx, r, in.SandboxRef, "history")
	if err != nil {
		return page{}, err
	}
	history, err := api.ListCheckpoints(ctx, r.session, in)
	if err != nil {
		return page{}, err
	}
	return v.page("sandbox-history", struct {
		sandboxView
		History api.History
	}{v, history}), nil
}

type checkpointRequest struct {
	api.CheckpointDiffRequest
	rowRequest
}

func checkpointPage(ctx context.Context, r request, in checkpointRequest) (page, error) {
	v, err := readSandbox(ctx, r, in.SandboxRef, "history")
	if err != nil {
		return page{}, err
	}
	in.DiffRequest = withPageSize(in.DiffRequest)
	diff, err := api.GetCheckpointDiff(ctx, r.session, in.CheckpointDiffRequest)
	if err != nil {
		return page{}, err
	}
	result := v.page("sandbox-checkpoint", struct {
		sandboxView
		Checkpoint string
		Diff       diffView
	}{v, in.Checkpoint, newDiffView(diff, in.DiffRequest, in.rowRequest, r.here)})
	result.IsStatic = true // Each reload would block a running guest's writes while the diff is read.
	return result, nil
}
