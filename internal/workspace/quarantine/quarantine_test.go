package quarantine

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// newStore runs a script in a new shared directory, in which .env is hidden.
// It returns an empty store and the shared directory.
func newStore(t *testing.T, script string) (Store, string) {
	testenv.GitHome(t)
	dir := t.TempDir()
	testenv.Shell(t, dir, script)

	rules := pathrule.Compile([]pathrule.Root{{Path: dir, Hide: []string{".env"}}}, pathrule.Findings{})
	return Store{Dir: t.TempDir(), Rules: func() *pathrule.Rules { return rules }}, dir
}

// hold runs a script among the store's held files for dir, as if a guest wrote there, and returns all the changes.
func hold(t *testing.T, store Store, dir, script string) []Change {
	heldDir := FilesDir(store.Dir) + dir
	testenv.Must(t, os.MkdirAll(heldDir, 0o700))
	testenv.Shell(t, heldDir, script)

	changes, err := store.Changes()
	testenv.Must(t, err)
	return changes
}

// runSession runs a script in the repository at dir, as if a guest ran it in a session of its own. It finalizes the
// session, and returns all the flagged commits.
func runSession(t *testing.T, store Store, dir, script string) []Commit {
	repo, _ := git.Open(dir)
	session, err := store.Begin(t.Context(), []git.Repo{repo})
	testenv.Must(t, err)
	testenv.Shell(t, dir, script)
	testenv.Must(t, session.End())
	testenv.Must(t, store.Finalize(t.Context()))

	commits, err := store.Commits(t.Context())
	testenv.Must(t, err)
	return commits
}

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

func TestDeletingADirectorySparesHiddenAndNewerFiles(t *testing.T) {
	store, dir := newStore(t, "mkdir -p .vscode/sub; touch .vscode/{old,.env,sub/edited}")
	info, err := os.Stat(dir + "/.vscode")
	testenv.Must(t, err)
	marker := DeletionMarker(changeTime(info.Sys().(*syscall.Stat_t)))
	hold(t, store, dir, "ln -s "+marker+" .vscode")

	time.Sleep(20 * time.Millisecond) // file times advance in ticks
	testenv.Shell(t, dir, "echo mine >> .vscode/sub/edited")

	changes, err := store.Changes()
	testenv.Must(t, err)
	testenv.Must(t, store.Accept(changes, false))
	testenv.Equal(t, testenv.Shell(t, dir, "find . -type f | sort | xargs"), "./.vscode/.env ./.vscode/sub/edited")
}

func TestANewRepositoryIsAcceptedWhole(t *testing.T) {
	store, dir := newStore(t, "mkdir made elsewhere")
	changes := hold(t, store, dir, "git init -q made")

	// The guest replaces the directory with a symlink between the review and the accept.
	testenv.Shell(t, dir, "rmdir made; ln -s elsewhere made")
	if err := store.Accept(changes, false); err == nil {
		t.Error("the repository was accepted through a symlink")
	}
	testenv.Equal(t, testenv.Shell(t, dir, "ls -A elsewhere; rm made"), "")

	testenv.Must(t, store.Accept(changes, false))
	heldDir := filepath.Join(FilesDir(store.Dir), dir, "made")
	testenv.Equal(t, testenv.Shell(t, dir, "git -C made rev-parse --git-dir; ls -A "+heldDir), ".git")
}

func TestOnlyWhatWasShownOrNamedIsAccepted(t *testing.T) {
	store, dir := newStore(t, "")
	testenv.Must(t, store.MarkShown(hold(t, store, dir, "echo shown > .envrc")))
	changes := hold(t, store, dir, "echo swapped > .envrc; mkdir .vscode; echo unseen > .vscode/tasks.json")

	for _, name := range []string{"/.envrc", "/.vscode"} {
		expectError(t, store.Accept(Select(changes, []string{dir + name}), false), "since you last looked")
	}
	testenv.Must(t, store.Accept(Select(changes, []string{dir + "/.vscode/tasks.json"}), false))
	testenv.Must(t, store.Reject(Select(changes, []string{dir + "/.envrc"})))

	testenv.Equal(t, testenv.Shell(t, dir, "find . -type f"), "./.vscode/tasks.json")
	testenv.Equal(t, testenv.Shell(t, FilesDir(store.Dir), "find . -type f"), "")
}

func TestOnlyForceReplacesTheUsersLaterWork(t *testing.T) {
	store, dir := newStore(t, "echo mine > .envrc; chmod 600 .envrc")
	changes := hold(t, store, dir, "echo theirs > .envrc; chmod 777 .envrc")

	expectError(t, store.Accept(changes, false), "has changed on the host")
	testenv.Must(t, store.Accept(changes, true))
	testenv.Equal(t, testenv.Shell(t, dir, "cat .envrc; stat -c %a .envrc"), "theirs\n711")
}

func TestPatches(t *testing.T) {
	store, dir := newStore(t, "echo old > .envrc")
	changes := hold(t, store, dir, `echo new > .envrc; chmod +x .envrc; printf '\0' > binary`)

	testenv.Equal(t, Patches(changes, filepath.Base), `diff --git a/.envrc b/.envrc
old mode 100644
new mode 100755
--- a/.envrc
+++ b/.envrc
@@ -1 +1 @@
-old
+new
diff --git a/binary b/binary
new file mode 100644
Not shown: the file is binary or over 1 MiB (1 bytes), but the host may still run it
`)
}

func TestNoTrickHidesACommit(t *testing.T) {
	store, dir := newStore(t, "git init -q; git commit -qm first --allow-empty")

	// flaggedAfter runs a script in a session of its own, and returns the start of each flagged commit's subject.
	flaggedAfter := func(script string) string {
		var subjects []string
		for _, commit := range runSession(t, store, dir, script) {
			subjects = append(subjects, fmt.Sprintf("%.20s;", commit.Subject))
		}
		slices.Sort(subjects)
		return strings.Join(subjects, "")
	}

	const commitAndHide = `touch a; git add a; git commit -qm plain
		touch .envrc; git add .envrc; git commit -qm carrier
		git reset -q --hard HEAD~`
	testenv.Equal(t, flaggedAfter(commitAndHide), "")
	testenv.Equal(t, flaggedAfter("git branch back HEAD@{1}"), "carrier;")

	const commitAndBreakHead = `git branch -qD back
		ln -s a .kube; git add .kube; git commit -qm link
		mv .git/HEAD HEAD`
	testenv.Equal(t, flaggedAfter(commitAndBreakHead), "carrier;its history cannot b;")
	testenv.Equal(t, flaggedAfter("mv HEAD .git/HEAD"), "link;")
}

func TestACommitOfWhatTheHostHasIsNotFlagged(t *testing.T) {
	store, dir := newStore(t, "git init -q; git commit -qm first --allow-empty; echo mine > .envrc")
	repo, _ := git.Open(dir)
	session, err := store.Begin(t.Context(), []git.Repo{repo})
	testenv.Must(t, err)
	defer session.End()

	flagged := func() string {
		commits, err := store.Commits(t.Context())
		testenv.Must(t, err)
		var subjects strings.Builder
		for _, commit := range commits {
			subjects.WriteString(commit.Subject + ";")
		}
		return subjects.String()
	}

	testenv.Shell(t, dir, `git add .envrc; git commit -qm same
		git update-index --chmod=+x .envrc; git commit -qm mode
		git update-index --cacheinfo 100644,$(echo theirs | git hash-object -w --stdin),.envrc; git commit -qm content`)
	testenv.Equal(t, flagged(), "content;mode;")

	testenv.Shell(t, dir, "sleep 0.05; git checkout -q .envrc") // file times advance in ticks
	testenv.Equal(t, flagged(), "content;mode;same;")
}

func TestOnlyProtectedChangesThatTheGuestStagedAreFlagged(t *testing.T) {
	const (
		commit    = "touch .kube .hkrc.pkl; git add .; git commit -qm first; "
		userStage = "echo mine > .huskyrc; git add .huskyrc; "
		// The host's working tree never gets a held file, so only the index has .envrc.
		guestStage   = "echo plain > a; echo theirs > .envrc; git add a .envrc; rm .envrc"
		flaggedEnvrc = "staged for the next [.envrc]"
	)
	for name, test := range map[string]struct{ user, guest, want string }{
		"nothing new":       {commit + userStage, "touch a; git add a", ""},
		"no commit yet":     {userStage, guestStage, flaggedEnvrc},
		"a commit":          {commit + userStage, guestStage, flaggedEnvrc},
		"a file named HEAD": {commit + "touch HEAD", guestStage, flaggedEnvrc},
		"a split index":     {commit + "git update-index --split-index", guestStage, flaggedEnvrc},
		"a sparse index":    {commit + "git sparse-checkout set --sparse-index sub", guestStage, flaggedEnvrc},
		"the user's content at another path": {
			commit + userStage, "cp .huskyrc .envrc; git add .envrc; rm .envrc", flaggedEnvrc,
		},
		"content that has a tag": {
			commit + "git tag blob $(echo theirs | git hash-object -w --stdin)", guestStage, flaggedEnvrc,
		},
		"another mode": {commit + userStage, "git update-index --chmod=+x .huskyrc", "staged for the next [.huskyrc]"},
		"another deletion": {
			commit + "git rm -q .kube", "git rm -q --cached .hkrc.pkl", "staged for the next [.hkrc.pkl]",
		},
		"a corrupt index": {commit + userStage, guestStage + "; echo junk > .git/index", "its index cannot be []"},
	} {
		t.Run(name, func(t *testing.T) {
			store, dir := newStore(t, "git init -q; "+test.user)
			var flagged []string
			for _, commit := range runSession(t, store, dir, test.guest) {
				flagged = append(flagged, fmt.Sprintf("%.19s %s", commit.Subject, commit.Paths))
			}
			testenv.Equal(t, strings.Join(flagged, "; "), test.want)
		})
	}
}

func TestTheRulesAreNeededOnlyIfSomethingHasChanged(t *testing.T) {
	store, dir := newStore(t, "git init -q; git commit -qm first --allow-empty")
	rules := store.Rules()
	needed := false
	store.Rules = func() *pathrule.Rules {
		needed = true
		return rules
	}

	flagged := runSession(t, store, dir, "touch untracked")
	testenv.Equal(t, fmt.Sprint(len(flagged), needed), "0 false")

	flagged = runSession(t, store, dir, "touch .envrc; git add .envrc; git commit -qm second")
	testenv.Equal(t, fmt.Sprint(len(flagged), needed), "1 true")
}
