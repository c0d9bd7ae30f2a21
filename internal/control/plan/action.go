package plan

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
)

// An Action is what apply does to a sandbox. The values appear in --json.
type Action string

// The actions.
const (
	None    Action = "none"    // the sandbox runs, and is up to date
	Create  Action = "create"  // the sandbox was never applied
	Start   Action = "start"   // the sandbox is not running
	Live    Action = "live"    // the running guest takes the change
	Restart Action = "restart" // the change needs a new guest
	Rebuild Action = "rebuild" // the change needs a new image, and then a new guest
)

// decideAction compares the wanted settings with the last applied settings, which may be nil.
func decideAction(last, next *state.Applied, running bool) (Action, error) {
	if last == nil {
		return Create, nil
	}
	rebuild, err := needsRebuild(last, next)
	switch {
	case err != nil:
		return "", err
	case rebuild:
		return Rebuild, nil
	case !running:
		return Start, nil
	case bootSettings(last) != bootSettings(next) || !slices.Equal(last.BootInputs, next.BootInputs):
		return Restart, nil
	case next.Sandbox.InspectsRequests() && !last.Sandbox.InspectsRequests():
		return Restart, nil // The host starts to read the guest's HTTPS requests, so the guest needs a new CA certificate.
	case replacesAgent(last, next):
		return Restart, nil
	case changesTools(last, next) && !onlyAddsTools(last, next):
		return Restart, nil
	case changesTools(last, next) || !maps.Equal(last.Files, next.Files): // Files are generated from the settings.
		return Live, nil
	default:
		return None, nil
	}
}

// needsRebuild reports whether next needs another image than last. Built identifies an image, and next.Built is empty
// while that image is not known yet.
func needsRebuild(last, next *state.Applied) (bool, error) {
	if next.Built != "" && next.Built != last.Built {
		return true, nil
	}
	if next.Image.IsContainerImage() {
		isUnpinned := next.Built == "" // The image has to be pulled to learn what it is.
		return isUnpinned, nil
	}
	if next.Image != config.NixOSImage {
		return false, nil // The host image is not built.
	}
	lastHash, err := last.Files.Flake().Hash()
	if err != nil {
		return false, err
	}
	nextHash, err := next.Files.Flake().Hash()
	if err != nil {
		return false, err
	}
	return last.Image != next.Image || lastHash != nextHash || !maps.Equal(last.Inputs, next.Inputs), nil
}

// replacesAgent reports whether next replaces an agent that vivarium has installed, either with another version or with
// the host's own copy.
func replacesAgent(last, next *state.Applied) bool {
	for npmPackage, version := range last.InstalledAgents {
		if next.InstalledAgents[npmPackage] != version {
			return true
		}
	}
	return false
}

// changesTools reports whether the agents' needs in the guest have changed: either their packages, or whether they need
// the gateway.
func changesTools(last, next *state.Applied) bool {
	hadAgents := len(last.Sandbox.Agents) > 0
	hasAgents := len(next.Sandbox.Agents) > 0
	return hadAgents != hasAgents ||
		!slices.Equal(last.Sandbox.Packages(), next.Sandbox.Packages()) ||
		!slices.Equal(last.Missing, next.Missing)
}

// onlyAddsTools reports whether a change of tools can be made without a restart: no tool is removed, and the new tools
// can be copied into the running guest.
func onlyAddsTools(last, next *state.Applied) bool {
	if !last.CanAddTools || !next.CanAddTools {
		return false
	}
	lastPackages := last.Sandbox.Packages()
	nextPackages := next.Sandbox.Packages()
	for _, name := range lastPackages {
		goneFromHost := slices.Contains(next.Missing, name) && !slices.Contains(last.Missing, name)
		if goneFromHost || !slices.Contains(nextPackages, name) {
			return false
		}
	}
	// The package nix comes with a daemon and a store, which only a boot sets up.
	addsNix := !slices.Contains(lastPackages, "nix") && slices.Contains(nextPackages, "nix")
	return !addsNix
}

// bootSettings encodes the settings that cannot change while a machine runs. If the results for two applies differ, the
// machine must restart.
//
// The function encodes all settings except those that it clears. So a setting that is new to the configuration causes a
// restart by default, which is safe.
func bootSettings(applied *state.Applied) string {
	s := *applied.Sandbox

	// These settings change live, or do not affect the guest.
	s.Env = nil
	s.Agents = nil
	s.Providers = nil
	s.MCPServers = nil
	s.Verify = nil
	s.Notify = nil
	s.Profiles = nil
	s.Lock = nil
	s.ImagePins = nil // The image's ID covers the pins that matter.
	s.AgentPins = nil // See replacesAgent.
	s.ForwardAgent = false
	s.Pool = 0
	s.Network.Forwards = nil
	if s.Network.Filtered() { // The rules of a filtered network can change live, so all such networks compare as equal.
		s.Network = config.Network{Mode: config.Internet}
	}
	if s.InContainer() { // These settings apply only to a VM.
		s.Hypervisor = ""
		s.Channel = ""
	}

	// For these settings, compare the values that were resolved against the host, and not the values in the file.
	s.Image = applied.Image
	s.Tools = s.CommonPackages()
	s.Workspace = config.Share{} // applied.Shares includes the workspace.
	s.Shares = applied.Shares

	encoded, _ := json.Marshal(s) // a Sandbox holds nothing that JSON cannot encode
	return string(encoded) + applied.Files[gen.DockerFile]
}
