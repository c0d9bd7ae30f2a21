//go:build linux

package fleet

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

const testConfig = `sandbox "dev" {
  agent "a" {
    kind    = "command"
    command = "sh"
  }
}
`

// newRemote creates a bare repository with one commit, and the user's clone of it in ../own. It returns the
// repository's directory, and a function with which a worker of some name opens a job for that commit.
func newRemote(t *testing.T) (remote string, open func(worker string) *Job) {
	testenv.GitHome(t)
	t.Setenv("XDG_STATE_HOME", "")
	dir := t.TempDir()
	testenv.WriteFiles(t, dir, map[string]string{"own/vivarium.hcl": testConfig})
	commit := testenv.Shell(t, dir+"/own", `git init -q; git add .; git commit -qm first
		git clone -q --bare . ../remote.git
		git rev-parse HEAD`)
	policy, err := policyOf(t, "remote "+dir+"/remote")
	testenv.Must(t, err)

	order := Order{
		ID:       "abc",
		Run:      1,
		Place:    Place{Remote: dir + "/remote.git"},
		Commit:   commit,
		File:     "vivarium.hcl",
		Prompts:  []string{"x"},
		Branch:   "work",
		Tries:    3,
		Patience: time.Minute,
	}
	return order.Remote, func(worker string) *Job {
		host := &Host{Name: worker, Dir: dir + "/" + worker, Policy: policy, Log: slog.New(slog.DiscardHandler)}
		job, err := host.Open(t.Context(), order)
		testenv.Must(t, err)
		return job
	}
}

// deliver delivers a job on a simulated clock, which skips the delays between pushes.
// It returns the status, and how long the delivery took on that clock.
func deliver(t *testing.T, job *Job, meanwhile func()) (status Status, took time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		go meanwhile()
		start := time.Now()
		var err error
		status, err = job.deliver(t.Context())
		testenv.Must(t, err)
		took = time.Since(start)
	})
	return status, took
}

func TestACheckoutSharesNoFileWithTheMirror(t *testing.T) {
	_, open := newRemote(t)
	linkCounts := testenv.Shell(t, open("w").repo.Dir, "find objects -type f -printf '%n\\n' | sort -u")
	testenv.Equal(t, linkCounts, "1")
}

func TestARecordCannotNameAnotherBranch(t *testing.T) {
	remote, open := newRemote(t)
	job := open("w")
	record := Record{Run: 1, Status: Status{State: task.Succeeded, Branch: "main", Commit: job.Order.Commit}}
	forged, err := record.commit(t.Context(), job.repo)
	testenv.Must(t, err)
	testenv.Shell(t, job.repo.WorkTree, "git push -q "+remote+" "+forged+":"+job.Order.finalRecordRef())

	status := open("w").Delivered
	if status.State != task.Failed || status.Branch != "" {
		t.Errorf("got %+v", status)
	}
}

func TestWorkArrivesThoughItsTranscriptIsRejected(t *testing.T) {
	remote, open := newRemote(t)
	const rejectLeaks = "#!/bin/sh\nwhile read old new ref; do git grep -q leaked $new && exit 1; done; exit 0"
	testenv.WriteFiles(t, remote, map[string]string{"hooks/pre-receive": rejectLeaks})
	job := open("w")
	const entry = `{"type":"stdout","text":"leaked"}`
	job.record.Status = Status{State: task.Succeeded, Commit: job.Order.Commit}
	job.record.Outcome.Result = "leaked"
	job.record.transcript = entry + "\n"

	status, _ := deliver(t, job, func() {})
	testenv.Equal(t, status.Branch, "work")
	testenv.Equal(t, testenv.Shell(t, remote, "git rev-parse work"), job.Order.Commit)
	testenv.Equal(t, testenv.Shell(t, remote, "cat "+job.keptPath()+".jsonl"), entry)
}

func TestWorkThatNoPushDeliversIsKept(t *testing.T) {
	remote, open := newRemote(t)
	testenv.WriteFiles(t, remote, map[string]string{"hooks/pre-receive": "#!/bin/sh\nexit 1"})
	job := open("w")
	made := testenv.Shell(t, job.repo.WorkTree,
		"git checkout -qb work; git commit -q --allow-empty -m work; git rev-parse HEAD")
	job.record.Status = Status{State: task.Succeeded, Commit: made}

	status, _ := deliver(t, job, func() {})
	testenv.Must(t, job.Close(t.Context()))
	_, kept, _ := strings.Cut(status.Reason, "its repository ")
	testenv.Equal(t, string(status.State), "failed")
	testenv.Equal(t, testenv.Shell(t, remote, "git ls-remote "+kept+" work"), made+"\trefs/heads/work")
}

func TestAPushOutlastsAnOutage(t *testing.T) {
	remote, open := newRemote(t)
	job := open("w")
	job.record.Status = Status{State: task.Succeeded, Commit: job.Order.Commit}
	testenv.Must(t, os.Rename(remote, remote+".away"))

	status, took := deliver(t, job, func() {
		time.Sleep(deliveryTimeout - time.Minute)
		_ = os.Rename(remote+".away", remote)
	})
	if status.State != task.Succeeded || took < deliveryTimeout-time.Minute {
		t.Errorf("got %+v after %v", status, took)
	}
	testenv.Equal(t, testenv.Shell(t, remote, "git rev-parse work"), job.Order.Commit)
}

func TestARemoteThatStaysAwayIsGivenUp(t *testing.T) {
	remote, open := newRemote(t)
	job := open("w")
	job.record.Status = Status{State: task.Succeeded, Commit: job.Order.Commit}
	testenv.Must(t, os.RemoveAll(remote))

	status, took := deliver(t, job, func() {})
	if !strings.HasSuffix(status.Reason, job.keptPath()) || took.Truncate(time.Minute) != deliveryTimeout {
		t.Errorf("got %+v after %v", status, took)
	}
}

func TestClosingAJobRemovesOnlyItsOwnDevShellRoot(t *testing.T) {
	_, open := newRemote(t)
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	createRoot := func(job *Job) string {
		job.sandbox.Devshell = "."
		root, err := nix.ShellRoot(job.sandbox.Dir, job.sandbox.Devshell)
		testenv.Must(t, err)
		testenv.WriteFiles(t, root, map[string]string{"profile": ""})
		return root
	}
	job := open("w")
	own := createRoot(job)
	other := createRoot(open("w"))

	testenv.Must(t, job.Close(t.Context()))
	testenv.Equal(t, testenv.Shell(t, "/", "ls -d "+own+" "+other+" 2>/dev/null || true"), other)
}

// Two workers can both believe that they have a task, and a worker can die between its push and its report.
func TestOfSeveralAttemptsOneDelivers(t *testing.T) {
	remote, open := newRemote(t)
	for _, job := range []*Job{open("first"), open("second")} {
		made := testenv.Shell(t, job.repo.WorkTree,
			"git commit -q --allow-empty -m "+job.host.Name+"; git rev-parse HEAD")
		job.record.Status = Status{State: task.Succeeded, Worker: job.host.Name, Commit: made}
		status, err := job.deliver(t.Context())
		testenv.Must(t, err)
		testenv.Equal(t, status.Worker, "first")
	}

	testenv.Equal(t, open("third").Delivered.Worker, "first")
	refs := testenv.Shell(t, remote, "git for-each-ref --format='%(refname)'")
	testenv.Equal(t, refs, "refs/heads/main\nrefs/heads/work\nrefs/vivarium/tasks/abc/1")
	testenv.Equal(t, testenv.Shell(t, remote, "git log -1 --format=%s work"), "first")
}

// reopen runs a script in the user's clone and pushes main. Then a new worker opens a job for the pushed commit.
func reopen(t *testing.T, job *Job, script string) (*Job, error) {
	order := job.Order
	order.Commit = testenv.Shell(t, order.Remote+"/../own", `exec 3>&1 >&2
		git remote add origin ../remote.git
		`+script+`
		git push -q origin main
		git rev-parse HEAD >&3`)
	worker := *job.host
	worker.Dir += "-again"
	return worker.Open(t.Context(), order)
}

func TestOnlyAHarmlessFlawInTheHistoryIsAccepted(t *testing.T) {
	const editCommit = `
		flawed=$(git cat-file commit HEAD | sed '%s' | git hash-object -t commit -w --literally --stdin)
		git update-ref HEAD $flawed
		git commit -qm next --allow-empty
		git push -qf origin main`
	const badTimezone, missingSpaceBeforeDate = `s/ [-+][0-9]*$/ +051800/`, `/^author/s/> />/`
	for _, flaw := range []string{badTimezone, missingSpaceBeforeDate} {
		_, open := newRemote(t)
		_, err := reopen(t, open("w"), fmt.Sprintf(editCommit, flaw))
		testenv.Must(t, err)
	}

	_, open := newRemote(t)
	if _, err := reopen(t, open("w"), fmt.Sprintf(editCommit, `s/<.*>/no-address/`)); err == nil {
		t.Error("a commit with no email address was accepted")
	}
}

func TestARemoteWithoutAtomicPushIsRefusedAtOnce(t *testing.T) {
	_, open := newRemote(t)
	_, err := reopen(t, open("w"), "git -C ../remote.git config receive.advertiseAtomic false")
	if _, refused := errors.AsType[PermanentError](err); !refused || !strings.Contains(err.Error(), "atomic") {
		t.Errorf("got %v", err)
	}
}

func TestLFSObjectsAreFetchedAndPushed(t *testing.T) {
	remote, open := newRemote(t)
	var contacted atomic.Bool
	decoy := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { contacted.Store(true) }))
	defer decoy.Close()

	job, err := reopen(t, open("w"), `git lfs install; git lfs track '*.bin'
		echo large > a.bin; git add .; git commit -qm large; git push -q origin main
		git config -f .lfsconfig lfs.url `+decoy.URL+`; git add .; git commit -qm decoy
		rm .git/hooks/pre-push`)
	testenv.Must(t, err)
	testenv.Equal(t, fmt.Sprint(job.notes), "[]")
	testenv.Equal(t, testenv.Shell(t, job.repo.WorkTree, "cat .git/lfs/objects/*/*/*"), "large")

	made := testenv.Shell(t, job.repo.WorkTree, `
		git checkout -qb work.side; echo aside > side.bin; git add side.bin; git commit -qm side
		git checkout -qb work HEAD~; echo new > b.bin; git add b.bin; git commit -qm work
		git rev-parse HEAD`)
	job.record.Status = Status{State: task.Succeeded, Commit: made}
	status, _ := deliver(t, job, func() {})
	testenv.Equal(t, string(status.State), "succeeded")
	testenv.Equal(t, testenv.Shell(t, remote, "cat lfs/objects/*/*/* | sort | xargs"), "aside large new")
	if contacted.Load() {
		t.Error("the worker went to the address in .lfsconfig")
	}
}
