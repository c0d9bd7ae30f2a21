package layout

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// Warnings returns warnings about data that the user may not expect the guest to be able to read.
func (l Layout) Warnings() []string {
	var warnings []string
	for _, share := range l.Shares {
		if share.Mode == config.Clone {
			continue
		}
		repo, ok := git.Open(share.Source)
		if ok && reflogHasCredential(repo) {
			warning := "warning: the guest can read a URL with a credential in " + repo.Dir + "/logs\n" +
				"hint: `git reflog expire --expire=now --all` clears those logs"
			warnings = append(warnings, warning)
		}
	}
	return warnings
}

// reflogHasCredential reports whether the reflog of HEAD has a URL with a credential.
// That happens after `git pull https://user:token@host/repo`, because git logs the arguments as they were typed.
func reflogHasCredential(repo git.Repo) bool {
	reflog := hostfs.ReadHead(repo.Dir + "/logs/HEAD")
	return strings.Contains(reflog, "://") && pathrule.Redact(reflog) != reflog
}

// Problems returns everything that keeps the shares from working as they are declared.
func (l Layout) Problems(ctx context.Context) []config.Problem {
	return append(l.cloneProblems(), l.hideProblems(ctx)...)
}

// cloneProblems returns a problem for each share in clone mode if the host has no git.
func (l Layout) cloneProblems() []config.Problem {
	var problems []config.Problem
	for _, share := range l.Shares {
		if share.Mode != config.Clone {
			continue
		}
		if _, err := hostcmd.Find("git"); err != nil {
			problems = append(problems, config.Problem{
				Setting: "workspace.mode",
				Summary: "The host lacks git",
				Detail:  "Clone mode needs it: " + hint.Of(err) + ".",
			})
		}
	}
	return problems
}

// hideProblems returns a problem for each repository that tracks a hidden file.
func (l Layout) hideProblems(ctx context.Context) []config.Problem {
	if !slices.ContainsFunc(l.Shares, hidesFiles) {
		return nil
	}
	const noHeldDir, force = "", true
	result, _ := scan.New(l.Scope, noHeldDir).Current(ctx, force) // After an error, the result has all that was read.
	rules := result.Rules()

	var problems []config.Problem
	for _, share := range l.Shares {
		if !hidesFiles(share) {
			continue
		}
		for _, repo := range result.Repos {
			if !exposesHistory(share, repo, rules) {
				continue
			}
			hidden := hiddenTrackedFiles(ctx, repo, rules)
			if len(hidden) > 0 {
				problems = append(problems, hiddenTrackedProblem(share, repo, hidden))
			}
		}
	}
	return problems
}

func hidesFiles(share config.Share) bool { return len(share.Hide) > 0 }

// exposesHistory reports whether a share gives the guest a repository's git directory, or a clone of the repository.
// Without the git directory or a clone, the guest can neither read the history nor commit.
func exposesHistory(share config.Share, repo git.Repo, rules *pathrule.Rules) bool {
	if !hostfs.Within(repo.WorkTree, share.Source) {
		return false
	}
	gitDirHidden := rules.At(repo.WorkTree+"/.git", pathrule.Directory).Class() == pathrule.Hidden
	return share.Mode == config.Clone || !gitDirHidden
}

// hiddenTrackedFiles returns the hidden files that a repository tracks, relative to its working tree.
func hiddenTrackedFiles(ctx context.Context, repo git.Repo, rules *pathrule.Rules) []string {
	top := rules.At(repo.WorkTree, pathrule.Directory)
	listing, _ := repo.Run(ctx, "ls-files", "-z", "--stage")

	var hidden []string
	for _, record := range git.SplitNUL(listing) {
		// A record has the form "MODE OBJECT STAGE\tNAME".
		mode, _, _ := strings.Cut(record, " ")
		_, name, _ := strings.Cut(record, "\t")
		if top.Walk(name, git.KindOf(mode)).Class() == pathrule.Hidden {
			hidden = append(hidden, name)
		}
	}
	return hidden
}

// hiddenTrackedProblem describes the hidden files that a repository tracks. hidden must not be empty.
func hiddenTrackedProblem(share config.Share, repo git.Repo, hidden []string) config.Problem {
	first, _ := filepath.Rel(share.Source, filepath.Join(repo.WorkTree, hidden[0]))
	others := ""
	if len(hidden) > 1 {
		others = fmt.Sprintf(" (and %d more)", len(hidden)-1)
	}

	const detail = `Git tracks %s%s. The guest could read it from the history, and would commit its absence as a ` +
		`deletion. Add "!%[1]s" to the list, or untrack it with "git rm --cached" and change any secret in it, ` +
		`since the history keeps it.`
	return config.Problem{
		Setting: share.Setting() + ".hide",
		Summary: "Cannot hide a tracked file",
		Detail:  termtext.Line(fmt.Sprintf(detail, first, others)),
	}
}
