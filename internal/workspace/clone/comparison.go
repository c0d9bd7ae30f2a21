package clone

import (
	"bytes"
	"context"
	"errors"
	"path"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Comparison is the difference between two trees of one repository. It can be read a few files at a time, so that a
// large difference costs little more to show than a small one.
type Comparison struct {
	Repo git.Repo
	// From and To are trees or commits.
	From, To string
	// Workspace is the host's directory that the names in a patch are relative to. Path is the repository's place in it.
	Workspace, Path string
}

// Comparisons returns a comparison for each of the guest's working trees. They are valid until [Work.Close] is called.
func (w *Work) Comparisons() []Comparison {
	var comparisons []Comparison
	for _, r := range w.reports {
		comparisons = append(comparisons, Comparison{
			Repo: r.quarantine, From: r.Base.Tree, To: r.current.Tree, Workspace: w.clone.Source, Path: r.Path,
		})
	}
	return comparisons
}

func (c Comparison) workTree() string { return filepath.Join(c.Workspace, c.Path) }

// List returns the changed files. It reads no file's content, and so counts no lines.
func (c Comparison) List(ctx context.Context, rules *pathrule.Rules) ([]Change, error) {
	raw, err := c.Repo.Run(ctx, "diff-tree", "-r", "-z", "--raw", "--no-renames", "--ignore-submodules=none", c.From, c.To)
	return parseChanges(raw, c.workTree(), "", rules), err
}

// Patch returns the unified diff of some files, which are given by their paths on the host. If the diff has more than
// limit bytes, Patch returns its start, and isClipped is true.
func (c Comparison) Patch(ctx context.Context, files []string, limit int) (patch string, isClipped bool, err error) {
	args := append(patchArgs(c.Path), c.From, c.To, "--")
	for _, file := range files {
		args = append(args, ":(literal)"+strings.TrimPrefix(file, c.workTree()+"/"))
	}
	out := clippingBuffer{limit: limit}
	err = c.Repo.Stream(ctx, nil, &out, args...)
	if out.isClipped { // The buffer has made git fail on purpose, so err is expected.
		return out.buffer.String(), true, nil
	}
	return out.buffer.String(), false, err
}

// patchArgs returns the start of the git command that prints the patch of the repository at repoPath in a workspace.
func patchArgs(repoPath string) []string {
	return []string{
		"diff-tree", "-r", "-p", "--ignore-submodules=none", "--submodule=short",
		"--src-prefix=" + path.Join("a", repoPath) + "/",
		"--dst-prefix=" + path.Join("b", repoPath) + "/",
	}
}

// A clippingBuffer keeps the first limit bytes that are written to it, and then fails, which ends the writing command.
type clippingBuffer struct {
	buffer    bytes.Buffer
	limit     int
	isClipped bool
}

func (b *clippingBuffer) Write(p []byte) (int, error) {
	kept, _ := b.buffer.Write(p[:min(len(p), b.limit-b.buffer.Len())])
	if kept < len(p) {
		b.isClipped = true
		return kept, errors.New("the output is too long")
	}
	return kept, nil
}
