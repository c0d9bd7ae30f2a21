package keeperapi

import (
	"fmt"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/pool"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// A State is where a sandbox is in its life. The values appear in --json.
type State string

// The states.
const (
	Absent       State = "absent" // it was never applied, or was destroyed
	Starting     State = "starting"
	Running      State = "running"
	Stopping     State = "stopping"
	Stopped      State = "stopped"
	Failed       State = "failed"       // it ended without being told to
	Unresponsive State = "unresponsive" // it has a keeper, and the keeper does not answer
)

// A Status describes a sandbox at one moment. Its fields appear in --json.
type Status struct {
	State State `json:"state"`
	// Reason says why the sandbox failed or is unresponsive.
	Reason string `json:"reason,omitempty"`
	// Keeper is the keeper's process ID, and Since is when the keeper started.
	Keeper int       `json:"keeper,omitempty"`
	Since  time.Time `json:"since,omitzero"`
	// Agents are the agents whose interactive interfaces are open.
	Agents []string `json:"agents,omitempty"`
	// Tasks is the number of running tasks.
	Tasks int         `json:"tasks,omitempty"`
	Pool  pool.Status `json:"pool,omitzero"`
	// Commands are the shells and commands that users are running in the guest.
	Commands []string `json:"commands,omitempty"`
	// The embedded Status describes the sandbox's machine. It is nil unless the sandbox is running.
	*runner.Status

	// LegacyKeeper means that the keeper was started by an older vivarium, which lacks this HTTP API. Such a keeper lists
	// no Commands and sends no events, and this version cannot lease machines from its pool.
	LegacyKeeper bool `json:"-"`
}

// Running reports whether commands can be run in the sandbox.
func (s Status) Running() bool { return s.State == Running }

// Activity says, for people, what the sandbox's agents and pool are doing. It is empty if there is nothing to say.
func (s Status) Activity() string {
	var parts []string
	if s.Tasks > 0 {
		parts = append(parts, fmt.Sprint("tasks running: ", s.Tasks))
	}
	if len(s.Agents) > 0 {
		parts = append(parts, "agents open: "+strings.Join(s.Agents, ", "))
	}
	if s.Pool != (pool.Status{}) {
		parts = append(parts, fmt.Sprintf("pool: %d of %d ready, %d in use", s.Pool.Ready, s.Pool.Size, s.Pool.InUse))
	}
	return strings.Join(parts, "; ")
}
