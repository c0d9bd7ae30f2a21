package keeper

import (
	"cmp"
	"slices"
	"sync"

	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// A commandList tracks the shells and commands that users are running in the guest, so that apply can name the commands
// that a restart would interrupt.
type commandList struct {
	mu      sync.Mutex
	running []string
}

// add puts a command on the list, and returns a function that takes the command off again.
func (l *commandList) add(args []string) (remove func()) {
	const maxNameLength = 80
	name := termtext.Summary(cmp.Or(termtext.Command(args), "a shell"), maxNameLength)

	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = append(l.running, name)

	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		i := slices.Index(l.running, name) // If several commands have this name, it does not matter which entry goes.
		l.running = slices.Delete(l.running, i, i+1)
	}
}

// list returns the names of the running commands.
func (l *commandList) list() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.running)
}
