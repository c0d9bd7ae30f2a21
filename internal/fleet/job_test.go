//go:build linux

package fleet

import (
	"log/slog"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/task"
	"github.com/vivarium-sandbox/vivarium/internal/testenv"
)

// Two workers can both believe that they have a task, and one can die between its push and its word.
func TestOfSeveralTriesOneDelivers(t *testing.T) {
	testenv.GitHome(t)
	t.Setenv("XDG_STATE_HOME", "")
	dir := t.TempDir()
	testenv.WriteFiles(t, dir, map[string]string{"own/vivarium.hcl": "sandbox \"dev\" {\nagent \"a\" {\nkind = \"command\"\ncommand = \"sh\"\n}\n}\n"})
	commit := testenv.Shell(t, dir+"/own", "git init -q; git add .; git commit -qm first; git clone -q --bare . ../remote.git; git rev-parse HEAD")
	policy, err := policyOf(t, "remote "+dir+"/remote")
	testenv.Must(t, err)
	order := Order{ID: "abc", Run: 1, Place: Place{Remote: dir + "/remote.git"}, Commit: commit, File: "vivarium.hcl", Prompts: []string{"x"}, Branch: "work", Tries: 3, Patience: time.Minute}
	open := func(name string) *Job {
		job, err := (&Host{Name: name, Dir: dir + "/" + name, Policy: policy, Log: slog.New(slog.DiscardHandler)}).Open(t.Context(), order)
		testenv.Must(t, err)
		return job
	}
	for _, job := range []*Job{open("first"), open("second")} {
		made := testenv.Shell(t, job.repo.WorkTree, "git commit -q --allow-empty -m "+job.host.Name+"; git rev-parse HEAD")
		job.record.Status = Status{State: task.Succeeded, Worker: job.host.Name, Commit: made}
		status, err := job.deliver(t.Context())
		testenv.Must(t, err)
		testenv.Equal(t, status.Worker, "first")
	}
	testenv.Equal(t, open("third").Delivered.Worker, "first")
	testenv.Equal(t, testenv.Shell(t, dir+"/remote.git", "git for-each-ref --format='%(refname)'; git log -1 --format=%s work"), "refs/heads/main\nrefs/heads/work\nrefs/vivarium/tasks/abc/1\nfirst")
}
