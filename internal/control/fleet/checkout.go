package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Checkout is the user's own repository, from which tasks are sent and into which their work is pulled.
type Checkout struct {
	git.Repo
	// Found is false outside a repository.
	Found bool
}

// CheckoutAt returns the checkout that contains dir.
func CheckoutAt(dir string) Checkout {
	abs, _ := filepath.Abs(dir) // without a working directory, no checkout is found
	repo, found := git.Enclosing(hostfs.Resolve(abs))
	return Checkout{Repo: repo, Found: found}
}

// Remote returns the address of a remote, without any credentials. typed is what the user gave for --remote: a remote's
// name or an address. If typed is empty, Remote uses the remote that the current branch tracks, or else origin.
func (c Checkout) Remote(ctx context.Context, typed string) (string, error) {
	address := strings.TrimSpace(typed)
	relativeTo := "."
	configured := c.configuredURL(ctx, address)
	if configured != "" {
		address = configured
		relativeTo = c.WorkTree
	}
	if isURL(address) {
		return pathrule.Redact(address), nil
	}

	// The address is a local path, or is empty because there is no default remote.
	if address != "" && !filepath.IsAbs(address) {
		address, _ = filepath.Abs(filepath.Join(relativeTo, address))
	}
	// The path must exist here, unless the user typed an absolute path, which may exist only on the workers.
	if _, err := os.Stat(address); err != nil && !filepath.IsAbs(typed) {
		return "", hint.Wrap(
			fmt.Errorf("this directory has no git remote %q for the workers to fetch from", cmp.Or(typed, "origin")),
			"name one with --remote, by its name or its URL")
	}
	return filepath.Clean(address), nil
}

// configuredURL returns the URL of the remote of that name, or "" if there is no such remote. An empty name stands for
// the default remote. The user's insteadOf settings for git are not applied to the URL, because each worker applies its
// own insteadOf settings.
func (c Checkout) configuredURL(ctx context.Context, name string) string {
	if !c.Found {
		return ""
	}
	branch, _ := c.Run(ctx, "symbolic-ref", "--quiet", "--short", "HEAD")
	tracked, _ := c.Run(ctx, "config", "--get", "branch."+branch+".remote")
	tracked = strings.TrimPrefix(tracked, ".") // "." means that the branch tracks a local branch
	url, _ := c.Run(ctx, "config", "--get", "remote."+cmp.Or(name, tracked, "origin")+".url")
	return url
}

// isURL reports whether git takes an address for a URL or for host:path, and not for a local path.
func isURL(address string) bool {
	colon := strings.IndexByte(address, ':')
	return colon > 0 && !strings.Contains(address[:colon], "/")
}

// Commit resolves the revision typed, or HEAD if typed is empty. It returns a warning if the task will miss
// uncommitted changes, and another if the commit has not been pushed.
func (c Checkout) Commit(ctx context.Context, typed string) (commit string, warnings []string, err error) {
	typed = strings.TrimSpace(typed)
	isFullID := commitPattern().MatchString(strings.ToLower(typed))
	if isFullID {
		return strings.ToLower(typed), nil, nil
	}
	if !c.Found {
		return "", nil, hint.Wrap(errors.New("this directory is in no repository"), "give a commit's whole id with --commit")
	}

	revision := cmp.Or(typed, "HEAD")
	commit, err = c.Resolve(ctx, revision+"^{commit}")
	if err != nil {
		return "", nil, err
	}
	if commit == "" {
		return "", nil, fmt.Errorf("there is no commit %q", revision)
	}

	changes, _ := c.Run(ctx, "status") // Run adds --porcelain, so a clean checkout prints nothing.
	if typed == "" && changes != "" {
		warnings = append(warnings,
			fmt.Sprintf("warning: the task gets commit %.12s, without what you have not committed", commit))
	}
	if !isPushed(ctx, c.Repo, commit) {
		warnings = append(warnings,
			fmt.Sprintf("warning: commit %.12s seems not to be pushed, and a worker refuses an unpushed commit", commit))
	}
	return commit, warnings, nil
}

// Pull fetches a run's branch from the remote into the local branch called name. If name is empty, the local branch is
// named like the run's branch.
//
// An existing local branch is normally only fast-forwarded. But a retry replaces the task's branch on the remote, after
// saving the earlier run's work as BRANCH.run-N. If the local branch points at such saved work, Pull overwrites the
// local branch, which loses nothing.
func (c Checkout) Pull(ctx context.Context, r Run, name string) (clone.Branch, error) {
	branch := clone.Branch{Name: cmp.Or(name, r.Status.Branch), Repository: c.WorkTree}
	if !r.Status.Finished() || r.Status.Commit == "" {
		return branch, fmt.Errorf("task %s has no branch to pull: it is %s", r.Order.ID, r.Status.State)
	}
	if !c.Found {
		return branch, errors.New("this directory is in no repository to pull into")
	}
	ref := "refs/heads/" + branch.Name
	before, err := c.Resolve(ctx, ref)
	if err != nil {
		return branch, err
	}
	if err := r.Order.validate(); err != nil {
		return branch, err
	}

	refspec := "refs/heads/" + r.Status.Branch + ":" + ref
	if c.wasSetAside(ctx, r, before) {
		refspec = "+" + refspec // force the update
	}
	_, err = withObjectChecks(c.Repo).Run(ctx,
		"fetch", "--no-tags", "--no-write-fetch-head", "--", r.Order.Remote, refspec)
	if err != nil && before != "" {
		return branch, hint.Wrap(err, "if your branch "+branch.Name+" is in the way, pass another name to --branch")
	}
	if err != nil {
		return branch, err
	}

	branch.Commit, err = c.Resolve(ctx, ref)
	branch.Moved = branch.Commit != before
	return branch, err
}

// wasSetAside reports whether a commit is the work of an earlier run that the remote keeps on a separate branch,
// BRANCH.run-N.
func (c Checkout) wasSetAside(ctx context.Context, r Run, commit string) bool {
	if commit == "" || r.Order.Run <= 1 {
		return false
	}
	listed, _ := c.Run(ctx, "ls-remote", "--", r.Order.Remote, "refs/heads/"+r.Status.Branch+".run-*")
	return strings.Contains(listed, commit+"\t")
}
