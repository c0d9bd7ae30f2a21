package clone

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// BranchPrefix starts the names that vivarium chooses for branches.
const BranchPrefix = "vivarium/"

// CheckName returns an error if git does not accept branch as the name of a branch.
func CheckName(ctx context.Context, branch string) error {
	_, err := git.Repo{}.Run(ctx, "check-ref-format", "refs/heads/"+branch)
	if err != nil || strings.HasPrefix(branch, "-") || branch == "HEAD" {
		return fmt.Errorf("%q cannot be the name of a branch", branch)
	}
	return nil
}

// CheckBranch returns an error unless the clone's work can go to a new branch with the given name.
func (c *Clone) CheckBranch(ctx context.Context, name string) error {
	if err := CheckName(ctx, name); err != nil {
		return err
	}
	isUsersChoice := !strings.HasPrefix(name, BranchPrefix)
	if c.Plain && isUsersChoice {
		err := errors.New("the workspace is not the top of a repository, so its work comes as a patch")
		return hint.Wrap(err, "leave out --branch")
	}
	return CheckFree(ctx, c.top().Git, name)
}

// CheckFree returns an error if a repository has a branch with the given name, or a branch that conflicts with the
// name. Git cannot have both a branch "a" and a branch "a/b".
func CheckFree(ctx context.Context, repo git.Repo, name string) error {
	// Any branch that conflicts with name starts with the same first part.
	firstPart, _, _ := strings.Cut(name, "/")
	pattern := "refs/heads/" + firstPart

	// For a name such as "vivarium/x", that pattern could list very many branches. Only the branch "vivarium", and the
	// branches at or below name, can conflict with such a name, so look for just those.
	isDirectlyBelowPrefix := firstPart+"/" == BranchPrefix && strings.Count(name, "/") == 1
	if isDirectlyBelowPrefix {
		id, err := repo.Resolve(ctx, "refs/heads/"+firstPart)
		if err != nil {
			return err
		}
		if id != "" {
			err := fmt.Errorf("the branch %s is in the way of %s", firstPart, name)
			return hint.Wrap(err, "rename it, or pass --branch")
		}
		pattern = "refs/heads/" + name
	}

	existing, err := repo.Run(ctx, "for-each-ref", "--format=%(refname:strip=2)", pattern)
	if err != nil {
		return err
	}
	for other := range strings.FieldsSeq(existing) {
		if hostfs.Within("/"+other, "/"+name) || hostfs.Within("/"+name, "/"+other) {
			return hint.Wrap(fmt.Errorf("there is a branch %s already", other), "pass another name to --branch")
		}
	}
	return nil
}
