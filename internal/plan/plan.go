// Package plan decides what it takes to get from one applied sandbox to another.
// It is pure, and `plan` and `apply` both go by it.
package plan

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/store"
)

// An Action is what apply does to a sandbox. The values appear in --json.
type Action string

// The actions.
const (
	None    Action = "none"
	Create  Action = "create"
	Start   Action = "start"
	Live    Action = "live"
	Restart Action = "restart"
	Rebuild Action = "rebuild"
)

// Decide compares what is wanted with what was last applied, which may be nil.
func Decide(last, next *store.Applied, running bool) (Action, error) {
	if last == nil {
		return Create, nil
	}
	lastHash, err := last.Files.Flake().Hash()
	if err != nil {
		return "", err
	}
	nextHash, err := next.Files.Flake().Hash()
	switch {
	case err != nil:
		return "", err
	case next.Image == config.NixOSImage && (last.Image != next.Image || lastHash != nextHash || !maps.Equal(last.Inputs, next.Inputs)),
		next.Built != "" && next.Built != last.Built:
		return Rebuild, nil
	case !running:
		return Start, nil
	case fixed(last) != fixed(next) || !slices.Equal(last.Folders, next.Folders) || !slices.Equal(last.Missing, next.Missing):
		return Restart, nil
	case !maps.Equal(last.Files, next.Files):
		return Live, nil
	}
	return None, nil
}

// fixed describes what a machine keeps from boot to teardown. It names only what
// to leave out, so a new setting restarts the machine unless it is listed here.
func fixed(a *store.Applied) string {
	s := *a.Sandbox
	s.Env, s.Network.Forwards, s.Lock, s.ForwardAgent, s.Pool = nil, nil, nil, false, 0
	if s.InContainer() {
		s.Hypervisor, s.Channel = "", ""
	}
	if s.Network.Filtered() {
		s.Network = config.Network{Mode: config.Internet}
	}
	s.Image, s.Tools = a.Image, slices.Concat(a.Sandbox.CommonPackages(), []string{"and for agents"}, a.Sandbox.AgentPackages())
	if s.Agents, s.Providers, s.Profiles = nil, nil, nil; len(a.Sandbox.Agents) > 0 {
		s.Agents = []config.Agent{{}} // the first brings the gateway
	}
	s.Workspace, s.Shares = config.Share{}, a.Shares
	encoded, _ := json.Marshal(s) // it holds nothing that JSON cannot
	return string(encoded) + a.Files[gen.DockerFile]
}
