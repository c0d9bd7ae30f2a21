package clone

import (
	"bufio"
	"context"
	_ "embed" // for collectScript
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file asks the guest to describe a repository, and parses the answer. collect.sh documents the answer's format.

//go:embed collect.sh
var collectScript string

// ErrNothingLeft means that the guest's copy has no files at all.
var ErrNothingLeft = errors.New("nothing is left of its workspace: the guest deleted it, or its disk was dropped")

// ErrNotInRepository means that the guest's work is not in any repository, so no retry will bring it back as a branch.
var ErrNotInRepository = errors.New("git cannot carry the work")

// A report describes the guest's copy of one repository.
type report struct {
	*repo
	// current is the state of the guest's copy.
	current repoState
	// sideRefs maps the names of the guest's other branches, tags, stashes and worktrees to their commits.
	// It leaves out the commits in Tips, which the guest got from the host.
	sideRefs map[string]string
	// strayDirs lists the directories whose work cannot come back in a git commit, such as a submodule that only the guest
	// has checked out. The paths are relative to the workspace.
	strayDirs []string
	// unmerged is true if a merge, rebase or cherry-pick is under way in the guest.
	unmerged bool
	// quarantine is the user's repository with a temporary object directory on top, which has the guest's objects.
	quarantine git.Repo
	// fetchLFS fetches the work's Git LFS objects. It is nil if there is nothing to fetch, for example because the work
	// was already pulled.
	fetchLFS lfsFetcher
}

// objectLinePattern matches a line of a report that names a git object. It captures the object's ID and its label.
// If the label is a ref, it also captures the kind of ref and the rest of the ref's name.
var objectLinePattern = lazy.Regexp(
	`^([0-9a-f]{40}|[0-9a-f]{64}) (tree|HEAD|refs/(heads|tags|stash|worktree)/(.+))$`,
)

// sideRefPrefixes maps a kind of ref to the prefix of its name in report.sideRefs. Branches have no prefix.
var sideRefPrefixes = map[string]string{"tags": "tag-", "stash": "stash-", "worktree": "worktree-"}

// requestReport has the guest describe its copy of r, in the workspace at guestDir.
// If readPack is not nil, the guest also sends a pack of its new objects, which is passed to readPack.
func (c *Clone) requestReport(
	ctx context.Context, r *repo, guest transfer.ExecFunc, guestDir string, readPack func(io.Reader) error,
) (*report, error) {
	packArg := ""
	if readPack != nil {
		packArg = "pack"
	}
	args := []string{path.Join(guestDir, r.Path), packArg, r.startCommit()}
	for _, known := range c.Repos {
		args = append(args, path.Join(guestDir, known.Path))
	}

	result := &report{repo: r, sideRefs: map[string]string{}}
	read := func(stream io.Reader) error {
		output := bufio.NewReader(stream)
		if err := result.parse(output); err != nil {
			return err
		}
		if readPack == nil {
			return nil
		}
		if _, err := output.Peek(1); err == io.EOF {
			return nil // if the repository has lost its .git, collect.sh sends no pack after the report
		}
		return readPack(output)
	}
	if err := guest.Receive(ctx, nil, read, collectScript, args...); err != nil {
		err = fmt.Errorf("reading the guest's work in %s: %w", path.Join("./", r.Path), err)
		return nil, hint.Wrap(err, "look with `vivarium shell`; `vivarium cp` copies files out")
	}
	return result, nil
}

// parse fills in the report from the output of collect.sh, up to and including the empty line that ends the report.
func (r *report) parse(output *bufio.Reader) error {
	const maxLines = 100000
	for range maxLines {
		raw, err := output.ReadSlice('\n') // unlike ReadString, ReadSlice limits the length of a line
		if err != nil {
			return err
		}
		line := strings.TrimSuffix(string(raw), "\n")
		// An empty line ends the report, but only once the tree is known. Before that, parseLine rejects an empty line.
		if line == "" && r.current.Tree != "" {
			return nil
		}
		if err := r.parseLine(line); err != nil {
			return err
		}
	}
	return errors.New("the repository has too many branches")
}

// parseLine adds one line of the output of collect.sh to the report.
func (r *report) parseLine(line string) error {
	if dir, ok := strings.CutPrefix(line, "stray "); ok {
		// Joining dir to "/" first removes any ".." that would lead out of the repository.
		r.strayDirs = append(r.strayDirs, path.Join(r.Path, path.Join("/", dir)))
		return nil
	}

	switch line {
	case "unmerged":
		r.unmerged = true
		return nil
	case "gone":
		return r.handleGone()
	default:
		return r.parseObjectLine(line)
	}
}

// handleGone handles the line "gone", which collect.sh prints if the repository no longer has a .git. That is an error
// for the top repository, but not for a nested repository.
func (r *report) handleGone() error {
	if r.Path != "" {
		// The nested repository has no git directory left to pull from, so treat it as unchanged. Any files that remain have
		// been reported as stray. If the guest deleted a submodule, the parent repository's tree shows the deletion.
		r.current = r.Base
		return nil
	}
	// If the directory still has files, collect.sh prints "stray ." before "gone". So if no stray directory was reported,
	// the files are gone too.
	if len(r.strayDirs) == 0 {
		return ErrNothingLeft
	}
	return fmt.Errorf("its .git is gone, so %w", ErrNotInRepository)
}

// parseObjectLine adds a line that names the guest's tree, its HEAD or one of its refs to the report.
func (r *report) parseObjectLine(line string) error {
	match := objectLinePattern().FindStringSubmatch(line)
	if match == nil {
		return fmt.Errorf("the guest sent the unexpected line %q", line)
	}

	id, label, refKind, refName := match[1], match[2], match[3], match[4]
	switch label {
	case "tree":
		r.current.Tree = id
	case "HEAD":
		r.current.Head = id
	default:
		if !slices.Contains(r.Tips, id) {
			name := sideRefPrefixes[refKind] + refName
			r.sideRefs[name] = id
		}
	}
	return nil
}
