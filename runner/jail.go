package runner

import (
	"context"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/vm/jails"
)

// A Jail is the place in a guest where one task runs, with a home directory and a workspace of its own.
// [Command.Jail] runs a command in a jail.
type Jail struct {
	// Work is the path at which the guest sees the jail's workspace alone, with no other share mounted inside it.
	Work string

	jail *jails.Jail
}

// JailOptions describe a jail.
type JailOptions struct {
	// ID consists of lower-case letters and digits.
	ID string
	// Number determines the jail's Unix user. Each jail needs its own Number, and must keep it when it is reopened.
	Number int
	Agent  config.Agent
	// Hide lists the paths, relative to the user's home directory, that the jail does not get.
	Hide []string
	// Reopen gives the jail the files that an earlier jail with the same ID left on the disk.
	Reopen bool
}

// OpenJail makes a jail. Nothing runs in the jail yet.
func (m *Machine) OpenJail(ctx context.Context, opts JailOptions) (*Jail, error) {
	jail, err := jails.Open(ctx, m.executor, m.files, jails.Options(opts))
	if err != nil {
		return nil, err
	}
	return &Jail{Work: jail.Work, jail: jail}, nil
}

// EndPrograms kills the jail's processes, and returns a sentence for each limit that they ran into.
func (j *Jail) EndPrograms(ctx context.Context) (notes []string, err error) {
	return j.jail.EndPrograms(ctx)
}

// Close ends the jail. With discard, its files are deleted too.
func (j *Jail) Close(ctx context.Context, discard bool) error { return j.jail.Close(ctx, discard) }
