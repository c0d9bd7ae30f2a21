package clone

import (
	"cmp"
	"context"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// ownIdentity is the environment that makes git use vivarium's own name and email in reflog entries. Git must be able
// to write those entries even if the user has set no identity, and only vivarium reads them.
var ownIdentity = identityEnv(config.Git{})

// identityEnv returns the environment variables that make author both the author and the committer.
// Vivarium's own name and email fill in for empty fields.
func identityEnv(author config.Git) []string {
	name := cmp.Or(author.Name, "vivarium")
	email := cmp.Or(author.Email, "vivarium@localhost")
	return []string{
		"GIT_AUTHOR_NAME=" + name,
		"GIT_AUTHOR_EMAIL=" + email,
		"GIT_COMMITTER_NAME=" + name,
		"GIT_COMMITTER_EMAIL=" + email,
	}
}

// CommitTree creates a commit of tree with no parent and with vivarium as its author, and returns the commit's ID.
func CommitTree(ctx context.Context, r git.Repo, message, tree string) (string, error) {
	return commitTree(ctx, r, config.Git{}, message, tree, "")
}

// commitTree creates a commit of tree and returns the commit's ID. parent may be empty.
func commitTree(ctx context.Context, r git.Repo, author config.Git, message, tree, parent string) (string, error) {
	args := []string{"commit-tree", tree}
	if parent != "" {
		args = append(args, "-p", parent)
	}
	message = strings.ReplaceAll(message, "\x00", "") // git refuses a message with a NUL byte
	return r.WithEnv(identityEnv(author)...).RunWithInput(ctx, message+"\n", args...)
}
