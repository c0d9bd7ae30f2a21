package plan

import (
	"errors"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// ErrPersistent is the reason not to drop a persistent disk.
var ErrPersistent = hint.Wrap(errors.New("its disk is persistent"), "drop it with --force")

// A Refusal is a reason why apply does not carry out a plan.
type Refusal struct {
	// Summary is a heading for `vivarium plan`.
	Summary string
	// Err is what apply fails with. Its hint says how to go on.
	Err error
}

// Hazards are the reasons to refuse a boot that the caller has to find out, because this package does no I/O. Some are
// slow to check, so the caller checks only those that the [Plan] asks for, with fields such as MustBeIdle. A nil error
// means that there is no such hazard.
type Hazards struct {
	// PortInUse names a forwarded port that stopping the old guest will not free.
	PortInUse error
	// Busy names a running agent, task or leased VM. See [Plan.MustBeIdle].
	Busy error
	// Undelivered names a task whose work is only on the disk. See [Plan.MustBeDelivered].
	Undelivered error
	// Unpulled says that the guest's clone has work that is not on the host. See [Plan.MustBePulled].
	Unpulled error
}

// Refusals returns every reason not to carry out the plan. Apply fails with the first.
func (p Plan) Refusals(hazards Hazards) []Refusal {
	refusals := slices.Clone(p.refusals)
	add := func(applies bool, summary string, err error) {
		if applies && err != nil {
			refusals = append(refusals, Refusal{Summary: summary, Err: err})
		}
	}
	add(p.Boots(), "A port is in use", hazards.PortInUse)
	add(p.MustBeIdle, "The sandbox is busy", hazards.Busy)
	add(p.MustBeDelivered, "A task's work would be lost", hazards.Undelivered)
	add(p.MustBePulled, "The clone's work would be lost", hazards.Unpulled)
	return refusals
}
