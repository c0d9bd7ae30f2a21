package api

import (
	"context"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// inboxLimit is the maximum length of each list in an [Inbox]. The list Hosts is exempt, because the number of servers
// that a guest can ask for at once is limited already.
const inboxLimit = 20

// An Inbox lists what needs the user's attention. It has no further pages: if a list is over [inboxLimit], the omitted
// entries appear as the user deals with the listed ones.
type Inbox struct {
	Questions []Task          `json:"questions"`
	Hosts     []PendingHost   `json:"hosts"`
	Held      []HeldItem      `json:"held"`
	Commits   []FlaggedCommit `json:"commits"`
	Finished  []Task          `json:"finished"`
	// Total counts everything that waits, and Omitted counts the entries that the lists leave out.
	Total   int `json:"total"`
	Omitted int `json:"omitted"`
	Warned
}

// A PendingHost is a server that a guest may not reach until the user allows it.
type PendingHost struct {
	Origin
	runner.HostRequest
}

// A FlaggedCommit is a commit of a guest's that changes protected files.
type FlaggedCommit struct {
	Origin
	quarantine.Commit
}

// GetInbox returns what waits for the user in all sandboxes.
func GetInbox(ctx context.Context, s *overview.Session, _ struct{}) (Inbox, error) {
	// Each sandbox has its own part of the inbox. s.Each fills the parts in parallel, and turns errors into warnings.
	parts := make([]Inbox, len(s.Sandboxes))
	s.Each(ctx, func(i int, sandbox *overview.Sandbox) error { return parts[i].readSandbox(ctx, sandbox) })

	inbox := Inbox{Hosts: []PendingHost{}, Held: []HeldItem{}, Commits: []FlaggedCommit{}}
	for _, part := range parts {
		inbox.Hosts = append(inbox.Hosts, part.Hosts...)
		inbox.Total += part.Total
	}
	slices.SortStableFunc(inbox.Hosts, func(a, b PendingHost) int { return a.Since.Compare(b.Since) })

	// The sandboxes take turns, so that a guest with many items cannot hide the items of the others.
	for i := range inboxLimit {
		for _, part := range parts {
			if i < len(part.Held) && len(inbox.Held) < inboxLimit {
				inbox.Held = append(inbox.Held, part.Held[i])
			}
			if i < len(part.Commits) && len(inbox.Commits) < inboxLimit {
				inbox.Commits = append(inbox.Commits, part.Commits[i])
			}
		}
	}

	listAndCount := func(filter task.Filter) []Task {
		var allSandboxes *overview.Sandbox
		var firstPage overview.Position
		filter.Limit = inboxLimit
		page := s.ListTasks(ctx, allSandboxes, filter, firstPage)
		inbox.Total += len(page.Tasks) + page.Omitted
		return describeTasks(page.Tasks)
	}
	inbox.Questions = listAndCount(overview.Questions())
	inbox.Finished = listAndCount(task.ForReview())

	listed := len(inbox.Questions) + len(inbox.Hosts) + len(inbox.Held) + len(inbox.Commits) + len(inbox.Finished)
	inbox.Omitted = inbox.Total - listed
	inbox.Warnings = s.Warnings()
	return inbox, nil
}

// readSandbox fills in one sandbox's hosts, held items and flagged commits, and counts them.
func (inbox *Inbox) readSandbox(ctx context.Context, sandbox *overview.Sandbox) error {
	for _, request := range sandbox.PendingHosts() {
		inbox.Hosts = append(inbox.Hosts, PendingHost{Origin: OriginOf(sandbox), HostRequest: request})
	}
	inbox.Total = len(inbox.Hosts)

	waiting, err := sandbox.Held(ctx)
	if err != nil {
		return err
	}
	for _, commit := range waiting.Commits {
		inbox.Commits = append(inbox.Commits, FlaggedCommit{Origin: OriginOf(sandbox), Commit: commit})
	}
	items := waiting.Items()
	inbox.Total += len(items) + len(waiting.Commits)
	inbox.Held, err = previewHeldItems(sandbox, items[:min(len(items), inboxLimit)])
	return err
}

func dismissFinishedTasks(ctx context.Context, s *overview.Session, _ struct{}) (Warned, error) {
	s.DismissFinishedTasks(ctx)
	return Warned{Warnings: s.Warnings()}, nil
}
