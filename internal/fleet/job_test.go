//go:build linux

package fleet

import (
	"log/slog"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/task"
	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

// newRemote returns its folder, and a function with which a worker opens a task there.
func newRemote(t *testing.T) (string, func(worker string) *Job) {
	testenv.GitHome(t)
	t.Setenv("XDG_STATE_HOME", "")
	dir := t.TempDir()
	testenv.WriteFiles(t, dir, map[string]string{"own/vivarium.hcl": "sandbox \"dev\" {\nagent \"a\" {\nkind = \"command\"\ncommand = \"sh\"\n}\n}\n"})
	commit := testenv.Shell(t, dir+"/own", "git init -q; git add .; git commit -qm first; git clone -q --bare . ../remote.git; git rev-parse HEAD")
	policy, err := policyOf(t, "remote "+dir+"/remote")
	testenv.Must(t, err)
	order := Order{ID: "abc", Run: 1, Place: Place{Remote: dir + "/remote.git"}, Commit: commit, File: "vivarium.hcl", Prompts: []string{"x"}, Branch: "work", Tries: 3, Patience: time.Minute}
	return order.Remote, func(name string) *Job {
		job, err := (&Host{Name: name, Dir: dir + "/" + name, Policy: policy, Log: slog.New(slog.DiscardHandler)}).Open(t.Context(), order)
		testenv.Must(t, err)
		return job
	}
}

func TestACheckoutSharesNoFileWithTheMirror(t *testing.T) {
	_, open := newRemote(t)
	testenv.Equal(t, testenv.Shell(t, open("w").repo.Dir, "find objects -type f -printf '%n\\n' | sort -u"), "1")
}

func TestARecordCannotNameAnotherBranch(t *testing.T) {
	remote, open := newRemote(t)
	job := open("w")
	forged, err := Record{Run: 1, Status: Status{State: task.Succeeded, Branch: "main", Commit: job.Order.Commit}}.commit(t.Context(), job.repo)
	testenv.Must(t, err)
	testenv.Shell(t, job.repo.WorkTree, "git push -q "+remote+" "+forged+":"+finalRecord(job.Order))
	if status := open("w").Delivered; status.State != task.Failed || status.Branch != "" {
		t.Errorf("got %+v", status)
	}
}

func TestWorkArrivesThoughItsTranscriptIsRejected(t *testing.T) {
	remote, open := newRemote(t)
	testenv.WriteFiles(t, remote, map[string]string{"hooks/pre-receive": "#!/bin/sh\nwhile read old new ref; do git grep -q leaked $new && exit 1; done; exit 0"})
	job := open("w")
	const end = `{"type":"end","state":"succeeded"}` + "\n"
	job.record.Status, job.record.transcript = Status{State: task.Succeeded, Commit: job.Order.Commit}, `{"type":"stdout","text":"leaked"}`+"\n"+end
	status, err := job.deliver(t.Context())
	testenv.Must(t, err)
	testenv.Equal(t, testenv.Shell(t, remote, "git rev-parse "+status.Branch), job.Order.Commit)
	testenv.Equal(t, task.Describe(testenv.Shell(t, remote, "git show "+finalRecord(job.Order)+":transcript.jsonl")+"\n"), "! the rest of this run's transcript is left out\n= succeeded\n")
}

// Two workers can both believe that they have a task, and one can die between its push and its word.
func TestOfSeveralTriesOneDelivers(t *testing.T) {
	remote, open := newRemote(t)
	for _, job := range []*Job{open("first"), open("second")} {
		made := testenv.Shell(t, job.repo.WorkTree, "git commit -q --allow-empty -m "+job.host.Name+"; git rev-parse HEAD")
		job.record.Status = Status{State: task.Succeeded, Worker: job.host.Name, Commit: made}
		status, err := job.deliver(t.Context())
		testenv.Must(t, err)
		testenv.Equal(t, status.Worker, "first")
	}
	testenv.Equal(t, open("third").Delivered.Worker, "first")
	testenv.Equal(t, testenv.Shell(t, remote, "git for-each-ref --format='%(refname)'; git log -1 --format=%s work"), "refs/heads/main\nrefs/heads/work\nrefs/vivarium/tasks/abc/1\nfirst")
}
