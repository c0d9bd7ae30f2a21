package overview

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// Held lists the changes to protected files that await the user's review: held files, and flagged commits, which are
// commits that change such files. It also caches their number for countHeld.
func (s *Sandbox) Held(ctx context.Context) (project.Waiting, error) {
	stamp := stampOfTree(s.Dir.Path(state.HeldDir))
	waiting, err := s.Project.Waiting(ctx, s.Dir)
	if err != nil {
		return waiting, err
	}

	overview := s.session.overview
	overview.mu.Lock()
	defer overview.mu.Unlock()
	overview.heldCounts[s.ID] = heldCount{count: len(waiting.Items()) + len(waiting.Commits), stamp: stamp, at: time.Now()}
	return waiting, nil
}

// HeldItem returns the held item with an ID.
func (s *Sandbox) HeldItem(ctx context.Context, id string) (project.HeldItem, error) {
	waiting, err := s.Held(ctx)
	if err != nil {
		return project.HeldItem{}, err
	}
	items := waiting.Items()
	i := slices.IndexFunc(items, func(item project.HeldItem) bool { return item.ID == id })
	if i < 0 {
		return project.HeldItem{}, errkind.NotFound.Mark(errors.New("that change is no longer held"))
	}
	return items[i], nil
}

// AcceptCommit stops flagging the commit with exactly this ID.
func (s *Sandbox) AcceptCommit(ctx context.Context, id string) error {
	waiting, err := s.Held(ctx)
	if err != nil {
		return err
	}
	// Accept accepts everything in waiting, so remove all but this commit.
	waiting.Files = nil
	waiting.Commits = slices.DeleteFunc(waiting.Commits, func(c quarantine.Commit) bool { return c.ID != id })
	if len(waiting.Commits) == 0 {
		return errkind.NotFound.Mark(fmt.Errorf("commit %q is not flagged", id))
	}
	return waiting.Accept(false /* force */)
}

// A heldCount is the number of a sandbox's held items and flagged commits at one moment.
type heldCount struct {
	count int
	// stamp changes whenever a held file does. See [stampOfTree].
	stamp string
	at    time.Time
}

// countHeld returns the number of held items and flagged commits. Listing them scans the shares, so a count is reused
// while the held files are unchanged. A stored count still expires, because the user's own edits and commits can change
// the true number.
func (s *Sandbox) countHeld(ctx context.Context) (int, error) {
	const maxAge = 15 * time.Second
	overview := s.session.overview
	overview.mu.Lock()
	last := overview.heldCounts[s.ID]
	overview.mu.Unlock()
	if time.Since(last.at) < maxAge && last.stamp == stampOfTree(s.Dir.Path(state.HeldDir)) {
		return last.count, nil
	}
	waiting, err := s.Held(ctx)
	return len(waiting.Items()) + len(waiting.Commits), err
}

// Questions returns a filter for the tasks that wait for an answer.
func Questions() task.Filter { return task.Filter{States: []task.State{task.Waiting}} }

// CountWaiting returns how many things wait for the user: questions, requests to reach a server, held items, flagged
// commits and finished tasks.
func (s *Session) CountWaiting(ctx context.Context) int {
	counts := make([]int, len(s.Sandboxes))
	s.Each(ctx, func(i int, sandbox *Sandbox) error {
		held, err := sandbox.countHeld(ctx)
		counts[i] = held + len(sandbox.PendingHosts())
		return err
	})

	total := 0
	for _, count := range counts {
		total += count
	}
	for _, filter := range []task.Filter{Questions(), task.ForReview()} {
		filter.Limit = 1 // Only the number of tasks is needed, and Omitted counts the rest.
		page := s.ListTasks(ctx, nil /* only */, filter, nil /* from */)
		total += len(page.Tasks) + page.Omitted
	}
	return total
}
