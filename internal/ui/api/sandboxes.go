package api

import (
	"context"
	"errors"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperapi"
	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A SandboxRef names a sandbox in a path.
type SandboxRef struct {
	Sandbox string `json:"-" path:"sandbox" doc:"The sandbox's id, or its name if no other sandbox has that name."`
}

// A Sandbox is what `vivarium status --json` prints for a sandbox, with its ID.
type Sandbox struct {
	ID string `json:"id"`
	view.SandboxStatus
	// DeclaredAgents names the agents that can take tasks.
	DeclaredAgents []string `json:"declared_agents"`
	Warned
}

// A SandboxList is a page of sandboxes.
type SandboxList struct {
	Sandboxes []Sandbox `json:"sandboxes"`
	Page
}

func describeSandbox(ctx context.Context, sandbox *overview.Sandbox) Sandbox {
	applied, _ := sandbox.Dir.Applied() // A sandbox with an unreadable record still has a status.
	return Sandbox{
		ID:             sandbox.ID,
		SandboxStatus:  view.NewSandboxStatus(sandbox.Dir, applied, sandbox.Status(ctx)),
		DeclaredAgents: sandbox.AgentNames(),
	}
}

// ListSandboxes lists the sandboxes of all projects.
func ListSandboxes(ctx context.Context, s *overview.Session, in PageRequest) (SandboxList, error) {
	all := make([]Sandbox, len(s.Sandboxes))
	s.Each(ctx, func(i int, sandbox *overview.Sandbox) error {
		all[i] = describeSandbox(ctx, sandbox)
		return nil
	})
	sandboxes, page, err := pageOf(all, in)
	return SandboxList{Sandboxes: sandboxes, Page: page}, err
}

// GetSandbox returns a sandbox's status, with the ports on which its guest listens.
func GetSandbox(ctx context.Context, s *overview.Session, in SandboxRef) (Sandbox, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Sandbox{}, err
	}
	described := describeSandbox(ctx, sandbox)
	if described.Running() && described.Responding {
		described.Listening = keeperclient.For(sandbox.Dir).ListeningPorts(ctx)
	}
	described.Warnings = s.Warnings()
	return described, nil
}

func startSandbox(ctx context.Context, s *overview.Session, in SandboxRef) (Sandbox, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Sandbox{}, err
	}
	if err := sandbox.Project.EnsureRunning(ctx, sandbox.Dir); err != nil {
		return Sandbox{}, err
	}
	sandbox.Project.WarnIfOutdated(sandbox.Dir)
	return GetSandbox(ctx, s, in)
}

type stopRequest struct {
	SandboxRef
	Force bool `json:"force,omitempty" jsonschema:"Interrupt running agents and tasks. Their work is kept."`
}

func stopSandbox(ctx context.Context, s *overview.Session, in stopRequest) (Sandbox, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Sandbox{}, err
	}
	if err := sandbox.Stop(ctx, in.Force); err != nil {
		return Sandbox{}, err
	}
	return GetSandbox(ctx, s, in.SandboxRef)
}

// A LogRequest selects one of a sandbox's logs.
type LogRequest struct {
	SandboxRef
	Name string `json:"-" query:"name" doc:"sandbox (the default), console, setup, or service-NAME."`
}

// GetLog returns the end of a log.
func GetLog(ctx context.Context, s *overview.Session, in LogRequest) (overview.Log, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return overview.Log{}, err
	}
	return sandbox.Log(ctx, in.Name)
}

type forwardRequest struct {
	SandboxRef
	Guest uint16 `json:"guest" jsonschema:"The port in the guest."`
}

func forwardPort(ctx context.Context, s *overview.Session, in forwardRequest) (view.Forward, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return view.Forward{}, err
	}
	if in.Guest == 0 {
		return view.Forward{}, errkind.BadRequest.Mark(errors.New("the guest's port must be from 1 to 65535"))
	}
	opened, err := keeperclient.For(sandbox.Dir).Forward(ctx, keeperapi.ForwardRequest{Guest: in.Guest})
	return view.Forward{Guest: in.Guest, Host: opened.Host, URL: view.URLOf(opened)}, err
}

// A SandboxPageRequest selects a page of one of a sandbox's lists.
type SandboxPageRequest struct {
	SandboxRef
	PageRequest
}

// Network combines the output of `vivarium net --json` and `vivarium net --pending --json`. Only the destinations are
// paged.
type Network struct {
	view.Net
	view.Pending
	Page
}

// GetNetwork returns a sandbox's network decisions, latest first.
func GetNetwork(ctx context.Context, s *overview.Session, in SandboxPageRequest) (Network, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Network{}, err
	}
	var mode config.NetworkMode
	if settings := sandbox.Settings(); settings != nil {
		mode = settings.Network.Mode
	}
	all, err := keeperclient.For(sandbox.Dir).LastDestinations(ctx)
	if err != nil {
		return Network{}, err
	}
	slices.SortStableFunc(all, func(a, b runner.Destination) int { return b.Last.Compare(a.Last) })
	destinations, page, err := pageOf(all, in.PageRequest)
	if err != nil {
		return Network{}, err
	}
	pending := view.NewPending(sandbox.PendingHosts())
	return Network{Net: view.NewNet(mode, destinations), Pending: pending, Page: page}, nil
}

// A denyRequest names a network rule. Allowing a rule needs the same fields.
type denyRequest struct {
	SandboxRef
	Rule string `json:"rule" jsonschema:"The rule of a pending request, or any other entry of an allow list."`
}

type allowRequest struct {
	denyRequest
	Save bool `json:"save,omitempty" jsonschema:"Also add the rule to vivarium.hcl."`
}

func allowHost(_ context.Context, s *overview.Session, in allowRequest) (Warned, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Warned{}, err
	}
	err = sandbox.AllowHost(in.Rule, in.Save)
	return Warned{Warnings: s.Warnings()}, err
}

func denyHost(_ context.Context, s *overview.Session, in denyRequest) (Warned, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Warned{}, err
	}
	return Warned{}, sandbox.DenyHost(in.Rule)
}
