package landing

import (
	"fmt"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A fixture is a repository on the branch main, whose file "text" has the lines 1 to 20.
type fixture struct {
	*testing.T
	dir  string
	work Work
}

// newFixture runs uncommitted, captures its result as a task's base, and then runs the agent's script on the branch
// "task". The working tree is left as uncommitted made it.
func newFixture(t *testing.T, uncommitted, agent string) *fixture {
	testenv.GitHome(t)
	f := &fixture{T: t, dir: t.TempDir()}
	f.sh(`git init -qb main; seq 20 >text; echo ignored >.gitignore; git add -A; git commit -qm first
		git checkout -qb task; ` + uncommitted + `; git add -A; git commit -qm captured --allow-empty; git tag base
		commit() { git add -A; git commit -qm "$1" --author 'Agent <agent@example.com>'; }; ` + agent + `
		git checkout -q main; ` + uncommitted)

	repo, _ := git.Open(f.dir)
	rules := pathrule.Compile([]pathrule.Root{{Path: f.dir, Fresh: true}}, pathrule.Findings{})
	f.work = Work{Repo: repo, Base: f.sh("git rev-parse base"), Tip: f.sh("git rev-parse task"), Rules: rules}
	f.work.BaseIsUncommitted = true
	return f
}

func (f *fixture) sh(script string) string { return testenv.Shell(f, f.dir, script) }

func (f *fixture) plan(squash bool) (*Plan, error) {
	head, err := Head(f.Context(), f.work.Repo)
	testenv.Must(f, err)
	return NewPlan(f.Context(), f.work, head, squash, "squashed")
}

func (f *fixture) land(squash bool) error {
	plan, err := f.plan(squash)
	if err != nil {
		return err
	}
	_, err = plan.Land(f.Context())
	return err
}

// state describes the history, the index and every file of the working tree.
func (f *fixture) state() string {
	return f.sh(`git rev-parse HEAD; git ls-files -s; find . -name .git -prune -o -type f -print | sort | xargs sha1sum`)
}

func TestOnlyTheAgentsChangesLand(t *testing.T) {
	f := newFixture(t, "sed -i 1s/1/mine/ text; echo mine >draft",
		"sed -i 10s/10/theirs/ text; commit one; mkdir d; echo x >'d/a b'; chmod +x d/*; ln -s text link; commit two")
	f.sh("git stash -q; sed -i 20s/20/later/ text; git commit -qam later; git stash pop -q")
	f.sh("echo s >staged; git add staged")

	testenv.Must(t, f.land(false))
	testenv.Equal(t, f.sh("git log --format='%s %an' -2"), "two Agent\none Agent")
	testenv.Equal(t, f.sh("git show HEAD:text | grep '[a-z]' | xargs; grep '[a-z]' text | xargs"),
		"theirs later\nmine theirs later")
	testenv.Equal(t, f.sh("test -x 'd/a b' -a -L link; git status --short"), "A  staged\n M text\n?? draft")

	again, err := f.plan(false)
	testenv.Must(t, err)
	if !again.IsEmpty() {
		t.Errorf("a second landing would change %v", again.Changes)
	}
}

func TestALaterLandingLeavesOutWhatHasLanded(t *testing.T) {
	f := newFixture(t, ":", "sed -i 5s/5/a/ text; commit a; sed -i 5s/a/b/ text; commit b")
	testenv.Must(t, f.land(true))
	f.work.Tip = f.sh("git checkout -q task; sed -i 5s/b/c/ text; git commit -qam c; git rev-parse task")
	f.sh("git checkout -q main")
	testenv.Must(t, f.land(false))
	testenv.Equal(t, f.sh("git log --format=%s | xargs; sed -n 5p text"), "c squashed first\nc")
}

func TestARewrittenBaseIsSquashed(t *testing.T) {
	f := newFixture(t, "echo mine >draft", "echo new >new; git add -A; git commit -q --amend -m rewritten")
	testenv.Must(t, f.land(false))
	testenv.Equal(t, f.sh("git show --format=%s --name-only | xargs"), "squashed new")
}

func TestAConflictOrACollisionChangesNothing(t *testing.T) {
	const conflict, collision = "conflict in:\n", "not committed in:\n"
	for name, test := range map[string]struct{ agent, user, want string }{
		"same line":     {"sed -i 5s/5/a/ text", "sed -i 5s/5/b/ text; git commit -qam b", conflict + "text"},
		"deleted":       {"sed -i 5s/5/a/ text", "git rm -q text; git commit -qm b", conflict + "text"},
		"binary":        {`printf 'a\0' >>text`, `sed -i '1s/^/\x00/' text; git commit -qam b`, conflict + "text"},
		"directory":     {"mkdir new; echo a >new/a", "echo b >new; git add -A; git commit -qm b", conflict + "new"},
		"unstaged":      {"sed -i 5s/5/a/ text", "sed -i 5s/5/b/ text", collision + "text"},
		"staged":        {"sed -i 5s/5/a/ text", "sed -i 15s/15/b/ text; git add text", collision + "text"},
		"removed":       {"rm text", "echo b >>text", collision + "text"},
		"untracked":     {"echo a >new", "echo b >new", collision + "new"},
		"ignored":       {"echo a >ignored; git add -f ignored", "echo b >ignored", collision + "ignored"},
		"ignored above": {"mkdir ignored; echo a >ignored/a; git add -f ignored", ": >ignored", collision + "ignored/a"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, ":", "echo fine >fine; commit fine; "+test.agent+"; commit agent")
			f.sh(test.user)
			before := f.state()
			testenv.ErrorContains(t, f.land(false), test.want)
			testenv.Equal(t, f.state(), before)
		})
	}
}

func TestWorkThatDropsACommitOfTheUsersIsRefused(t *testing.T) {
	f := newFixture(t, ":", "git reset -q --hard main; echo a >a; git add a; git commit -q --amend -m rewritten")
	testenv.ErrorContains(t, f.land(true), "dropped or rewritten your commit")
}

func TestASubmoduleIsNotReplaced(t *testing.T) {
	f := newFixture(t, ":", ":")
	f.work.Base = f.sh(`git init -q sub; git -C sub commit -qm a --allow-empty; echo mine >sub/draft
		git add sub 2>/dev/null; git commit -qm sub; git rev-parse HEAD`)
	f.work.Tip = f.sh(`printf '100644 blob %s\tsub\n' $(git rev-parse HEAD:text) | git mktree |
		xargs git commit-tree -p HEAD -m file`)
	testenv.ErrorContains(t, f.land(false), `nested repository, "sub"`)
	testenv.Equal(t, f.sh("cat sub/draft"), "mine")
}

func TestAFileAndADirectoryReplaceEachOther(t *testing.T) {
	f := newFixture(t, ":", "rm text; mkdir text; echo a >text/a; commit directory")
	testenv.Must(t, f.land(false))
	f.work.Tip = f.sh("git checkout -q task; rm -r text; echo b >text; git add -A; git commit -qm file; git rev-parse @")
	f.sh("git checkout -q main; echo mine >text/ignored")
	testenv.ErrorContains(t, f.land(false), "not committed in:\ntext")

	f.sh("rm text/ignored")
	testenv.Must(t, f.land(false))
	testenv.Equal(t, f.sh("cat text; git status --short"), "b")
}

func TestAnEditDuringSigningIsKept(t *testing.T) {
	f := newFixture(t, "sed -i 1s/1/mine/ text", "sed -i 10s/10/theirs/ text; commit a")
	f.sh(`ssh-keygen -qt ed25519 -N '' -f .git/key; git config user.signingKey "$PWD/.git/key"
		printf '#!/bin/sh\necho later >>%s/text; exec ssh-keygen "$@"' "$PWD" >.git/sign; chmod +x .git/sign
		git config gpg.format ssh; git config gpg.ssh.program "$PWD/.git/sign"; git config commit.gpgSign true`)
	testenv.Must(t, f.land(false))
	testenv.Equal(t, f.sh("grep '[a-z]' text | xargs"), "mine theirs later")
}

func TestAProtectedFileCountsEvenIfItIsTakenBack(t *testing.T) {
	f := newFixture(t, ":", "echo evil >.envrc; commit add; rm .envrc; echo a >a; commit remove")
	for squash, want := range map[bool]int{false: 1, true: 0} {
		plan, err := f.plan(squash)
		testenv.Must(t, err)
		testenv.Equal(t, fmt.Sprint(len(plan.Protected)), fmt.Sprint(want))
	}
}

func TestNothingFromTheBranchRuns(t *testing.T) {
	f := newFixture(t, ":", "echo '* filter=trap merge=trap diff=trap' >.gitattributes; sed -i 5s/5/a/ text; commit a")
	f.sh(`sed -i 15s/15/b/ text; git commit -qam b; sed -i 10s/10/c/ text
		for key in filter.trap.smudge filter.trap.clean merge.trap.driver diff.trap.textconv; do
			git config $key "touch $PWD/.git/ran; cat"
		done
		for hook in reference-transaction post-checkout post-commit post-merge post-index-change; do
			printf '#!/bin/sh\ntouch .git/ran' >.git/hooks/$hook; chmod +x .git/hooks/$hook
		done`)
	plan, err := f.plan(false)
	testenv.Must(t, err)
	_, err = plan.Land(t.Context())
	testenv.Must(t, err)
	testenv.Contains(t, strings.Join(plan.Filtered(t.Context()), " "), "/text")
	testenv.Equal(t, f.sh("test ! -e .git/ran; grep '[a-z]' text | xargs; git add text; ls .git/ran"), "a c b\n.git/ran")
}

func TestAnEmptyFilterNameHidesNoOtherFile(t *testing.T) {
	f := newFixture(t, ":", `printf 'a filter=\nb filter=crypt\n' >.gitattributes; echo 1 >a; echo 1 >b; commit a`)
	plan, err := f.plan(false)
	testenv.Must(t, err)
	_, err = plan.Land(t.Context())
	testenv.Must(t, err)
	filtered := plan.Filtered(t.Context())
	if len(filtered) != 1 || !strings.HasSuffix(filtered[0], "/b") {
		t.Errorf("got %q, want only b", filtered)
	}
}

func TestCommitsAreSignedAsTheUserWants(t *testing.T) {
	f := newFixture(t, ":", "echo a >a; commit a")
	f.sh(`git config gpg.format ssh; git config commit.gpgSign true; git config user.signingKey "$PWD/.git/key"`)
	before := f.state()
	testenv.ErrorContains(t, f.land(false), "commit-tree")
	testenv.Equal(t, f.state(), before)

	f.sh(`ssh-keygen -qt ed25519 -N '' -f .git/key; echo "* $(cat .git/key.pub)" >.git/signers`)
	testenv.Must(t, f.land(false))
	testenv.Equal(t, f.sh(`git -c gpg.ssh.allowedSignersFile=.git/signers log -1 --format=%G?`), "G")
}
