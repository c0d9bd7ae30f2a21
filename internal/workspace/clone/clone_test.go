package clone

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// ordinary creates a repository with staged, unstaged, untracked, ignored and hidden files,
// and with a password in the URL of its remote.
const ordinary = `git init -q work; cd work
	echo one > a; echo ignored > .gitignore; commit first
	git remote add origin https://me:hunter2@example.com/r
	echo staged >> a; git add a; echo unstaged >> a
	touch untracked ignored secret.txt $'odd\n\xff name'; ln -s a link`

// A guest that has no shares is sent every object that it would otherwise borrow, including the staged ones.
func TestSeedWithoutBorrowing(t *testing.T) {
	f := newFixture(t, `git init -q work; cd work
		echo 1 > a; commit first; git tag -am tag v1
		git checkout -qb side; echo 2 > b; commit side; git checkout -q main
		echo staged > a; git add a; echo later > a`)
	f.sendHistory = true
	f.seed()

	got := f.guest("cat .git/objects/info/alternates; git fsck --no-dangling; git show :a side:b v1:a; cat a")
	testenv.Equal(t, got, "staged\n2\n1\nlater")
}

func TestTheGuestStartsWhereTheUserIs(t *testing.T) {
	workspaces := map[string]string{
		"ordinary":    ordinary,
		"no commit":   `git init -q work; cd work; touch a b secret; git add a`,
		"sha256":      strings.Replace(ordinary, "init -q", "init -q --object-format=sha256", 1),
		"split index": ordinary + "; git update-index --split-index",
		"detached":    ordinary + "; git checkout -q --detach",
		"tagged":      ordinary + "; git tag -am note v1 $(git commit-tree -m aside HEAD^{tree})",
		"in conflict": `git init -q work; cd work; echo 1 > a; commit 1
			git checkout -qb b; echo 2 > a; commit 2
			git checkout -q main; echo 3 > a; commit 3
			git merge b || true`,
		"linked worktree": `git init -q main; cd main; touch a; commit first
			git worktree add -q ../work; echo x > ../work/a`,
		"borrowing": `git init -q main; cd main; touch a; commit first
			git clone -q --shared . ../work`,
		"shallow": `git init -q main; cd main; touch a; commit 1; touch b; commit 2
			git clone -q --depth 1 file://$PWD ../work`,
		"filtered": `git init -q work; cd work
			for way in clean smudge; do git config filter.rot.$way "tr a-z n-za-m"; done
			echo "a* filter=rot" > .gitattributes; echo plain | tee a a2; commit first`,
		"sparse": `git init -q work; cd work; mkdir in out; touch in/a out/a; commit first
			git sparse-checkout set in`,
	}
	const status = `git --no-optional-locks status --short | grep -v secret || true
		git log --oneline 2>&1 || true
		git branch --show-current`
	const statusAndIndex = status + "; cat $(git rev-parse --git-path index) | sha1sum"
	const findLeaks = `ls | grep 'secret\|ignored' || true
		grep -c hunter2 .git/config || true
		find .git/objects -type f`

	for name, script := range workspaces {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, script)
			testenv.Equal(t, f.guest(status), f.host(status))
			testenv.Equal(t, f.guest(findLeaks), "0\n.git/objects/info/alternates")
			f.expectUnpulled(false)
			testenv.Equal(t, f.pull(), "")

			before := f.host(statusAndIndex)
			f.guest("echo work > new; touch secret2")
			f.expectUnpulled(true)
			changes, err := f.work().Changes(t.Context(), f.rules)
			testenv.Must(t, err)
			testenv.Equal(t, fmt.Sprint(changes), "[{"+f.dir+"/work/new added   1 0}]")

			testenv.Equal(t, f.pull(), "work:v/dev")
			testenv.Equal(t, f.host("git fsck --no-dangling --no-progress; git show v/dev:new"), "work")
			testenv.Equal(t, f.host(statusAndIndex), before)
			f.expectUnpulled(false)
			testenv.Equal(t, f.pull(), "")
		})
	}
}

func TestPullLosesNothing(t *testing.T) {
	f := newFixture(t, ordinary)
	f.guest(`git commit -qam second
		git checkout -qb side; echo x > .envrc; git add .envrc; git commit -qm aside; git checkout -q main
		git tag only-tagged $(git commit-tree -m tagged HEAD^{tree})
		git worktree add -q --detach ../tree; echo elsewhere > ../tree/file
		for n in 1 2; do echo $n >> a; git stash -q; done
		git init -q made; echo inner > made/file
		git init -q made/deeper; echo deep > made/deeper/file`)

	changes, err := f.work().Changes(t.Context(), f.rules)
	testenv.Must(t, err)
	want := Change{Path: f.dir + "/work/.envrc", Status: "added", Why: "a shell's environment", Branch: "side"}
	f.expectContains(fmt.Sprint(changes), fmt.Sprint(want))

	testenv.Equal(t, f.pull(), "work:v/dev work:v/dev.worktree-tree work:v/dev.tag-only-tagged "+
		"work:v/dev.stash-1 work:v/dev.stash-0 work:v/dev.side")
	pulled := f.host("git show v/dev:made/file v/dev:made/deeper/file v/dev.side:.envrc v/dev.worktree-tree:file")
	testenv.Equal(t, pulled, "inner\ndeep\nx\nelsewhere")
	f.expectUnpulled(false)
}

func TestPullReplacesOnlyItsOwnCommits(t *testing.T) {
	f := newFixture(t, ordinary+"; git branch v/dev")
	f.guest("echo 1 > new")
	testenv.Equal(t, f.pull(), "branch v/dev has commits that no pull put there")
	f.host("git branch -D v/dev")
	testenv.Equal(t, f.pull(), "work:v/dev")

	f.guest("echo 2 > new")
	f.host("git worktree add -q ../look v/dev")
	testenv.Equal(t, f.pull(), "branch v/dev is checked out")
	f.host("git worktree remove ../look")
	testenv.Equal(t, f.pull(), "work:v/dev")

	f.seed()
	f.guest("echo 3 > new")
	testenv.Equal(t, f.pull(), "branch v/dev holds an earlier sandbox's work, which is not merged")
	f.host("git branch kept v/dev")
	testenv.Equal(t, f.pull(), "work:v/dev")

	f.host("git branch -f v/dev $(git commit-tree -m mine -p v/dev v/dev^{tree})")
	f.guest("echo 4 > new")
	testenv.Equal(t, f.pull(), "branch v/dev has commits that no pull put there")
}

func TestSubmodulesAndNestedRepositories(t *testing.T) {
	f := newFixture(t, `git init -q lib; cd lib; echo one > file; commit lib
		git init -q ../work; cd ../work
		for name in sub unused; do git submodule -q add "$OLDPWD" deps/$name; done; commit first
		git submodule -q deinit deps/unused
		git clone -q ../lib nested
		git worktree add -q linked`)
	f.expectUnpulled(false)
	copied := f.guest("git status --short; git submodule status | cut -c1,43-53; git -C nested log --format=%s; ls")
	testenv.Equal(t, copied, "deps/sub (h\n-deps/unused\nlib\ndeps\nnested")

	f.guest("echo two >> deps/sub/file; echo three >> nested/file")
	patch, err := f.work().Patch(t.Context(), false)
	testenv.Must(t, err)
	f.expectContains(patch, "+++ b/deps/sub/file")

	testenv.Equal(t, f.pull(), "work:v/dev work/deps/sub:v/dev work/nested:v/dev")
	pulled := f.host("git -C deps/sub show $(git rev-parse v/dev:deps/sub):file; git status --short deps")
	testenv.Equal(t, pulled, "one\ntwo")
	f.expectUnpulled(false)
	testenv.Equal(t, f.pull(), "")

	// Work that has no repository on the host to go to stays unpulled.
	f.guest("git submodule -q update --init deps/unused")
	f.expectUnpulled(false)
	f.guest("touch deps/unused/new; rm -rf nested/.git")
	wantDirs := []string{f.dir + "/work/deps/unused", f.dir + "/work/nested"}
	testenv.Equal(t, fmt.Sprint(f.work().UnpullableDirs()), fmt.Sprint(wantDirs))
	f.pull()
	f.expectUnpulled(true)
}

func TestAPlainDirectoryComesBackAsAPatch(t *testing.T) {
	setups := map[string]string{
		"alone":           "mkdir work; echo ignored > work/.gitignore",
		"in a repository": "git init -q; echo ignored > .gitignore; mkdir work",
	}
	for name, setup := range setups {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, setup+`; cd work
				echo one > a; touch b ignored secret
				git init -q inner; touch inner/c`)
			testenv.Equal(t, f.guest("git status --short; ls . inner | xargs"), ".: a b inner inner: c")
			f.expectUnpulled(false)

			f.guest(`echo two >> a; git commit -qam x; rm b; printf '\0\1' > binary`)
			work := f.work()
			patch, err := work.Patch(t.Context(), true)
			testenv.Must(t, err)
			testenv.Must(t, work.MarkPatchSaved())
			f.expectUnpulled(false)

			testenv.Must(t, os.WriteFile(f.dir+"/patch", []byte(patch), 0o600))
			patched := f.host("GIT_DIR=/nonexistent git apply ../patch; cat a; ls | xargs; test ! -e .git")
			testenv.Equal(t, patched, "one\ntwo\na binary ignored inner secret")
		})
	}
}

// fakeGit returns a shell function named git, which runs a script in place of one of git's subcommands.
func fakeGit(subcommand, script string) string {
	return fmt.Sprintf("git() { if [ $1 = %s ]; then %s; else command git \"$@\"; fi; }\n", subcommand, script)
}

func TestAHostileGuestGetsNothingIn(t *testing.T) {
	tests := map[string]struct{ script, prelude, wantErr string }{
		"a tree whose checkout would write into .git": {
			script: `blob=$(echo evil | git hash-object -w --stdin)
				inner=$(printf "100755 blob $blob\tconfig" | git mktree)
				tree=$(printf "040000 tree $inner\t.GIT" | git mktree)
				git update-ref refs/heads/evil $(git commit-tree -m x $tree)`,
			wantErr: "hasDotgit",
		},
		"a branch that points to a tree": {
			script:  "git rev-parse HEAD^{tree} > .git/refs/heads/evil",
			prelude: fakeGit("for-each-ref", "echo $(cat .git/refs/heads/evil) refs/heads/evil"),
			wantErr: "did not send",
		},
		"an option in place of an object ID": {
			prelude: fakeGit("write-tree", "echo --output=/tmp/x"),
			wantErr: "unexpected line",
		},
		"an empty pack": {
			script:  "echo x > new",
			prelude: fakeGit("pack-objects", `command git "$@" </dev/null`),
			wantErr: "did not send",
		},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, ordinary)
			f.guest(test.script)
			f.prelude = test.prelude
			before := f.host("find .git -type f | sort")

			_, err := f.Collect(t.Context(), f.run, GuestDir, sizeLimit)
			f.expectContains(fmt.Sprint(err), test.wantErr)

			testenv.Equal(t, f.host("find .git -type f | sort"), before)
			leftovers, _ := filepath.Glob(os.Getenv("HOME") + "/.cache/vivarium/scratch/*")
			if len(leftovers) > 0 {
				t.Errorf("left behind: %v", leftovers)
			}
		})
	}
}

func TestPatternForRepo(t *testing.T) {
	tests := []struct{ pattern, repoPath, want string }{
		{"/lib/key", "", "/lib/key"},
		{"*.pem", "lib", "*.pem"},
		{"!keys/", "lib", "!keys/"},
		{"**/a/b", "lib", "**/a/b"},
		{"/lib/key", "lib", "/key"},
		{"!lib/a/key", "lib", "!/a/key"},
		{"library/key", "lib", ""},
	}
	for _, test := range tests {
		got, ok := patternForRepo(test.pattern, test.repoPath)
		if got != test.want || ok != (test.want != "") {
			t.Errorf("%q in %q: got %q, %v; want %q", test.pattern, test.repoPath, got, ok, test.want)
		}
	}
}
