package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// Mark starts a checkpoint, unless the sandbox has no history. It takes the same time in a tree of any size. label is a
// command line or a prompt, of which only the start is kept.
//
// If Mark fails, nothing is lost: the guest's changes are saved under the checkpoint before.
func (s Store) Mark(ctx context.Context, cause Cause, label string) error {
	const (
		maxLabelLength = 72
		// A suspended process could hold the lock indefinitely, and that must not block the caller's command.
		timeout = 10 * time.Second
	)
	if !s.Exists() {
		return nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errors.New("another process is using the history"))
	defer cancel()

	const maxScanned = 16 * maxLabelLength // A prompt may be very long, so only its start is split into words.
	words := strings.Fields(label[:min(len(label), maxScanned)])
	label = termtext.Summary(strings.Join(words, " "), maxLabelLength)
	return s.withLock(ctx, func(store *openStore) error { return store.mark(description{Cause: cause, Label: label}) })
}

// validName returns the pattern for a checkpoint's name. Compiling the pattern takes 5 ms and 2 MB, which every process
// would otherwise pay as it starts.
var validName = lazy.Regexp(`^[\pL\pN_][\pL\pM\pN_./ -]{0,63}$`)

// MarkNamed starts a checkpoint that the user can refer to by name, and returns the checkpoint's ID.
func (s Store) MarkNamed(ctx context.Context, name string) (int64, error) {
	isNumber := strings.Trim(name, "0123456789") == ""
	if isNumber || !validName().MatchString(name) {
		return 0, hint.Wrap(fmt.Errorf("%q cannot be the name of a checkpoint", name),
			`use up to 64 letters, digits, spaces and "-_./", such as before-refactor; a number would look like an ID`)
	}
	var id int64
	err := s.withLock(ctx, func(store *openStore) error {
		err := store.mark(description{Cause: Manual, Names: []string{name}})
		id = store.head.Current
		return err
	})
	return id, err
}
