package git

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// A trap is a repository in which every setting that names a command names a script that records that it ran.
type trap struct {
	*testing.T
	Repo
	root string
}

// commandSettings are the settings whose commands git can start without reaching over a network.
var commandSettings = []string{
	"filter.one.clean", "filter.one.smudge", "filter.long.process",
	"diff.one.textconv", "diff.long.command", "diff.external", "merge.one.driver",
	"hook.refs.command", "hook.index.command", "hook.checkout.command", "hook.push.command",
	"core.fsmonitor", "core.alternateRefsCommand", "core.pager", "pager.log", "core.editor", "sequence.editor",
	"gpg.program", "gc.recentObjectsHook", "interactive.diffFilter",
}

func newTrap(t *testing.T) trap {
	testenv.GitHome(t)
	root := t.TempDir()
	script := `root=$PWD
		touch marks
		# mark NAME FILE writes a script to FILE that appends NAME to the marks file, and fails.
		mark() {
			printf '#!/bin/sh\necho %s >> "%s/marks"\nexit 1\n' "$1" "$root" > "$2"
			chmod +x "$2"
		}

		# A submodule and a repository whose files have drivers.
		git init -q lib; cd lib
		echo 1 > file; echo 'file filter=inner' > .gitattributes; git add .; git commit -qm lib
		git init -q ../work; cd ../work
		git submodule -q add ../lib lib
		printf 'a filter=one diff=one merge=one\nb filter=long diff=long\n' > .gitattributes
		echo 1 | tee a > b; git add .; git commit -qm first
		echo 2 | tee a > b; git commit -qam second

		# A signed commit, a remote with a commit to fetch, an alternate, and uncommitted changes.
		git cat-file commit HEAD |
			sed '/^committer/a gpgsig -----BEGIN PGP SIGNATURE-----\n x\n -----END PGP SIGNATURE-----' |
			git hash-object -t commit -w --stdin > .git/refs/heads/signed
		git clone -q --bare . ../remote
		git -C ../remote branch theirs $(git -C ../remote commit-tree -m theirs HEAD^{tree})
		git remote add origin "$root/remote"
		echo "$root/lib/.git/objects" > .git/objects/info/alternates
		echo 3 | tee a b > lib/file; touch -d '1 hour' a b lib/file

		# The scripts, and the settings that name them.
		mark submodule ../inner; git -C lib config filter.inner.clean "$root/inner"
		mkdir ../hooks
		for event in reference-transaction post-index-change post-checkout pre-push; do
			mark hooksPath ../hooks/$event
		done
		git config core.hooksPath "$root/hooks"
		git config hook.refs.event reference-transaction
		git config hook.index.event post-index-change
		git config hook.checkout.event post-checkout
		git config hook.push.event pre-push
		for key in filter.one.required commit.gpgSign push.gpgSign log.showSignature submodule.recurse; do
			git config $key true
		done
		for key in ` + strings.Join(commandSettings, " ") + `; do
			mark $key ../$key
			git config $key "$root/$key"
		done`
	testenv.Shell(t, root, script)
	return trap{T: t, Repo: Repo{Dir: root + "/work/.git", WorkTree: root + "/work"}, root: root}
}

// marks returns the names of the scripts that have run since the last call.
func (t trap) marks() []string {
	return strings.Fields(testenv.Shell(t, t.root, "sort -u marks; : > marks"))
}

// trials has one use of each allowed subcommand, in an order in which they all succeed.
var trials = []string{
	"version",
	"config --list",
	"check-ref-format refs/heads/x",
	"rev-parse HEAD",
	"rev-list --all",
	"for-each-ref",
	"symbolic-ref HEAD",
	"cat-file -p HEAD:a",
	"ls-tree HEAD",
	"mktree",
	"commit-tree -m x HEAD^{tree}",
	"hash-object a",
	"check-attr filter a",
	"check-ignore -nv a",
	"pack-objects --all -q ../pack",
	"index-pack --stdin",
	"worktree list",
	"remote set-url origin ../remote",
	"ls-remote origin",
	"lfs version",
	"log -p signed",
	"diff-tree -p HEAD",
	"diff-index -p HEAD~",
	"diff-files -p",
	"ls-files --modified",
	"status",
	"update-index --add a b lib",
	"write-tree",
	"read-tree --reset -u HEAD",
	"checkout --quiet --detach HEAD~",
	"update-ref refs/heads/new HEAD",
	"branch --move new moved",
	"fetch origin",
	"push origin moved",
	"init --quiet",
	"merge-file --stdout .git/HEAD .git/HEAD .git/HEAD",
	"clone --quiet --bare ../remote ../copy",
}

// forEachGit runs a test with the system's git, and with a git that is new enough to have configured hooks.
func forEachGit(t *testing.T, test func(t *testing.T, hasConfiguredHooks bool)) {
	t.Run("system", func(t *testing.T) { test(t, false) })
	t.Run("newest", func(t *testing.T) {
		dir, err := filepath.Abs("../../../.cache/tools/git/bin")
		testenv.Must(t, err)
		testenv.Binary(dir + "/git")
		t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
		test(t, true)
	})
}

func TestGitStartsNoConfiguredProgram(t *testing.T) {
	forEachGit(t, func(t *testing.T, _ bool) {
		trap := newTrap(t)
		untried := maps.Clone(subcommands)
		for _, trial := range trials {
			args := strings.Fields(trial)
			delete(untried, args[0])

			input := ""
			if args[0] == "index-pack" {
				pack, err := trap.Repo.Run(t.Context(), "pack-objects", "--all", "-q", "--stdout")
				testenv.Must(t, err)
				input = pack + "\n"
			}

			_, err := trap.RunWithInput(t.Context(), input, args...)
			if err != nil && args[0] != "check-ignore" { // check-ignore exits with 1 when nothing is ignored
				t.Errorf("%s: %v", trial, err)
			}
			if ran := trap.marks(); len(ran) > 0 {
				t.Errorf("%s started %v", trial, ran)
			}
		}
		if len(untried) > 0 {
			t.Errorf("no trial for %v", slices.Collect(maps.Keys(untried)))
		}
	})
}

// Without this test, TestGitStartsNoConfiguredProgram could pass merely because the trap does not work.
func TestPlainGitStartsConfiguredCommands(t *testing.T) {
	forEachGit(t, func(t *testing.T, hasConfiguredHooks bool) {
		trap := newTrap(t)
		testenv.Shell(t, trap.WorkTree, `exec 2>/dev/null >/dev/null; set +e
			git -c filter.one.required=false add --update
			git hash-object b
			git cat-file --filters HEAD:a
			git log signed
			git config filter.one.required false
			git config --unset filter.long.process
			git log -p -- a
			git diff HEAD~ -- b
			git update-ref refs/heads/new HEAD
			git fetch origin
			true`)

		want := []string{
			"filter.one.clean", "filter.one.smudge", "filter.long.process", "diff.one.textconv", "diff.long.command",
			"core.fsmonitor", "core.alternateRefsCommand", "gpg.program", "hooksPath",
		}
		if hasConfiguredHooks {
			want = append(want, "hook.refs.command")
		}
		ran := trap.marks()
		for _, command := range want {
			if !slices.Contains(ran, command) {
				t.Errorf("%s is not among %v", command, ran)
			}
		}
	})
}

func TestUnsafeCallsAreRefused(t *testing.T) {
	trap := newTrap(t)
	_, err := trap.Repo.Run(t.Context(), "add", "--update")
	if err == nil || !strings.Contains(err.Error(), "not among the commands") {
		t.Errorf("git add: %v", err)
	}

	testenv.Shell(t, trap.WorkTree, "git config filter.a=b.clean cat")
	_, err = trap.Repo.Run(t.Context(), "status")
	if err == nil || !strings.Contains(err.Error(), "filter.a=b.clean") {
		t.Errorf("a filter that cannot be turned off: %v", err)
	}
}

func TestOnlyThisPackageStartsGit(t *testing.T) {
	const startsGit = `(Run|Command|CommandContext|versionOf)\(.*"git"`
	const sources = `--include='*.go' --exclude='*_test.go' cmd config gen internal runner`
	offenders := testenv.Shell(t, "../../..", `grep -rlE '`+startsGit+`' `+sources+` || true`)
	testenv.Equal(t, offenders, "")
}
