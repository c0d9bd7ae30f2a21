package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Record is the full account of a run. Besides the [Status], it holds what the [Dispatcher] is never told, such as
// the transcript and the agent's result.
//
// It is stored on the task's remote as a commit with no parent, whose files are record.json and transcript.jsonl.
// The commit is at refs/vivarium/tasks/ID/live while the task runs, and at refs/vivarium/tasks/ID/RUN
// once the run has been delivered.
type Record struct {
	Version  int            `json:"version"`
	Run      int            `json:"run"`
	Status   Status         `json:"status"`
	Question string         `json:"question,omitempty"`
	Outcome  task.Outcome   `json:"outcome"`
	Changes  []clone.Change `json:"changes,omitempty"`

	transcript string
}

const recordFile = "record.json"

// recordRefPrefix returns the start of the refs of all a task's records.
func (o Order) recordRefPrefix() string { return "refs/vivarium/tasks/" + o.ID + "/" }

// liveRecordRef returns the ref of the record of a task that is still running.
func (o Order) liveRecordRef() string { return o.recordRefPrefix() + "live" }

// finalRecordRef returns the ref that exists once the order's run has been delivered.
func (o Order) finalRecordRef() string { return o.recordRefPrefix() + strconv.Itoa(o.Run) }

// validatedStatus returns the status in a record that was fetched from the remote. Anybody who can push to the remote
// could have forged the record. So if the status is not plausible for the order, validatedStatus returns a failed
// status instead. Otherwise it removes any free-form text, because the status goes to the [Dispatcher].
func (r Record) validatedStatus(order Order) Status {
	status := r.Status
	if !isPlausible(status, order) {
		return Status{
			State:  task.Failed,
			Reason: "no worker wrote " + order.finalRecordRef() + " on the remote; retry the task",
			Ended:  time.Now(),
		}
	}
	status.Reason = ""
	status.Used = sumByModel(status.Used)
	return status
}

// isPlausible reports whether a worker could have written a status for an order.
func isPlausible(status Status, order Order) bool {
	claimsWork := status.Branch != "" || status.Commit != ""
	if claimsWork {
		isOwnBranch := status.Branch == order.Branch || status.Branch == order.fallbackBranch()
		if !isOwnBranch || !commitPattern().MatchString(status.Commit) {
			return false
		}
	}
	if status.From != "" && !commitPattern().MatchString(status.From) {
		return false
	}
	return slices.Contains(task.States(), status.State) &&
		namePattern().MatchString(status.Worker) &&
		namePattern().MatchString(status.Sandbox) &&
		namePattern().MatchString(status.Agent)
}

// commit writes the record to a repository, and returns the ID of its commit.
func (r Record) commit(ctx context.Context, repo git.Repo) (string, error) {
	r.Version = Version
	encoded, err := json.Marshal(r)
	if err != nil {
		return "", err
	}

	files := []struct{ name, content string }{
		{recordFile, string(encoded)},
		{task.TranscriptFile, r.transcript},
	}
	var listing string
	for _, file := range files {
		blob, err := repo.RunWithInput(ctx, file.content, "hash-object", "-w", "--stdin")
		if err != nil {
			return "", err
		}
		listing += fmt.Sprintf("100644 blob %s\t%s\n", blob, file.name)
	}

	tree, err := repo.RunWithInput(ctx, listing, "mktree")
	if err != nil {
		return "", err
	}
	return clone.CommitTree(ctx, repo, "The record of a task", tree)
}

// fetchRecords fetches a task's records into a repository, and returns them by the number of their run.
// If a run has both a live record and a final record, the final record is returned.
func fetchRecords(ctx context.Context, repo git.Repo, order Order) (map[int]Record, error) {
	pattern := order.recordRefPrefix() + "*"
	refspec := "+" + pattern + ":" + pattern
	if _, err := repo.Run(ctx, "fetch", "--quiet", "--no-tags", "--prune", "--", order.Remote, refspec); err != nil {
		return nil, err
	}

	// The refs are sorted in reverse, which puts "live" before the numbered refs. So in the map below, a run's final
	// record overwrites its live record.
	refs, listErr := repo.Run(ctx, "for-each-ref", "--sort=-refname", "--format=%(refname)", pattern)
	records := map[int]Record{}
	for ref := range strings.FieldsSeq(refs) {
		record, err := readRecord(ctx, repo, ref)
		if err != nil {
			return nil, fmt.Errorf("reading %s: %w", ref, err)
		}
		records[record.Run] = record
	}
	return records, listErr
}

func readRecord(ctx context.Context, repo git.Repo, ref string) (Record, error) {
	encoded, err := repo.Run(ctx, "cat-file", "blob", ref+":"+recordFile)
	if err != nil {
		return Record{}, err
	}
	var record Record
	err = json.Unmarshal([]byte(encoded), &record)
	if record.Version > Version { // a later format is the likely cause of any error in decoding
		return Record{}, hint.Wrap(errors.New("it was written by a later vivarium"), "upgrade vivarium")
	}
	if err != nil {
		return Record{}, err
	}

	var transcript strings.Builder
	if err := repo.Stream(ctx, nil /* stdin */, &transcript, "cat-file", "blob", ref+":"+task.TranscriptFile); err != nil {
		return Record{}, err
	}
	record.transcript = transcript.String()
	return record, nil
}

// deleteRecords deletes all of a task's records from its remote.
func deleteRecords(ctx context.Context, repo git.Repo, order Order) error {
	prefix := order.recordRefPrefix()
	listed, err := repo.Run(ctx, "ls-remote", "--", order.Remote, prefix+"*")
	if err != nil {
		return err
	}

	var refspecs []string
	for field := range strings.FieldsSeq(listed) {
		if strings.HasPrefix(field, prefix) {
			refspecs = append(refspecs, ":"+field) // pushing ":REF" deletes REF
		}
	}
	if len(refspecs) == 0 {
		return nil
	}
	_, err = repo.Run(ctx, append([]string{"push", "--quiet", "--", order.Remote}, refspecs...)...)
	return err
}
