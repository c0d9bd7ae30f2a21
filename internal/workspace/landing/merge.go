package landing

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file merges trees without `git merge`, which would run the merge drivers that a branch's .gitattributes names.
// The price is that a rename is not followed: it conflicts with any other change to the renamed file.

// A merger merges in a repository, and never touches the repository's index or working tree.
type merger struct {
	repo git.Repo
	// scratch is a directory for temporary files.
	scratch string
}

// A version is one side of a file in a merge. The zero value means that the side has no such file.
type version struct{ mode, id string }

func (v version) isRegular() bool { return strings.HasPrefix(v.mode, "100") }

// mergeTrees does a three-way merge: it applies the changes between base and theirs to ours, and returns the resulting
// tree. If any paths conflict, it returns those paths instead.
func (m merger) mergeTrees(
	ctx context.Context, base, ours, theirs string,
) (tree string, conflicts []string, err error) {
	index := filepath.Join(m.scratch, "index")
	if err := os.RemoveAll(index); err != nil {
		return "", nil, err
	}
	repo := m.repo.WithEnv("GIT_INDEX_FILE=" + index)
	if _, err := repo.Run(ctx, "read-tree", "-i", "-m", "--aggressive", base, ours, theirs); err != nil {
		return "", nil, err
	}
	listing, err := repo.Run(ctx, "ls-files", "--unmerged", "-z")
	if err != nil {
		return "", nil, err
	}

	allPaths, err := repo.Run(ctx, "ls-files", "-z")
	if err != nil {
		return "", nil, err
	}
	inResult := setOf(git.SplitNUL(allPaths))

	var resolved strings.Builder
	for path, sides := range parseUnmerged(listing) {
		merged, isClean, err := m.mergeVersions(ctx, sides)
		if err != nil {
			return "", nil, err
		}
		if !isClean {
			conflicts = append(conflicts, path)
		}
		if merged == (version{}) {
			delete(inResult, path)
			zeroID := strings.Repeat("0", len(theirs)) // All the IDs of a repository have the same length.
			merged = version{mode: "0", id: zeroID}    // Mode 0 makes update-index remove the path.
		}
		resolved.WriteString(merged.mode + " " + merged.id + "\t" + path + "\x00")
	}
	conflicts = append(conflicts, filesThatAreDirectories(inResult)...)
	if len(conflicts) > 0 {
		slices.Sort(conflicts)
		return "", slices.Compact(conflicts), nil
	}

	if _, err := repo.RunWithInput(ctx, resolved.String(), "update-index", "-z", "--index-info"); err != nil {
		return "", nil, err
	}
	tree, err = repo.Run(ctx, "write-tree")
	return tree, nil, err
}

// filesThatAreDirectories returns each path of a set that is also a directory of another path in the set, such as "a"
// if the set has both "a" and "a/b". A tree cannot have both.
func filesThatAreDirectories(isFile map[string]bool) []string {
	var found []string
	for path := range isFile {
		for dir := filepath.Dir(path); dir != "."; dir = filepath.Dir(dir) {
			if isFile[dir] {
				found = append(found, dir)
			}
		}
	}
	return found
}

// parseUnmerged maps each path in the output of `git ls-files --unmerged -z` to its base, our and their version.
func parseUnmerged(listing string) map[string][3]version {
	unmerged := map[string][3]version{}
	for _, record := range git.SplitNUL(listing) {
		header, path, _ := strings.Cut(record, "\t")
		var side version
		var stage int
		if _, err := fmt.Sscan(header, &side.mode, &side.id, &stage); err != nil || stage < 1 || stage > 3 {
			continue
		}
		sides := unmerged[path]
		sides[stage-1] = side
		unmerged[path] = sides
	}
	return unmerged
}

// mergeVersions merges a file that git has left unmerged. If isClean is false, the two sides conflict.
func (m merger) mergeVersions(ctx context.Context, sides [3]version) (merged version, isClean bool, err error) {
	base, ours, theirs := sides[0], sides[1], sides[2]
	// Git usually resolves a change on only one side by itself, but not if a file has replaced a directory or vice versa.
	if ours == base {
		return theirs, true, nil
	}
	if theirs == base {
		return ours, true, nil
	}

	var contents [3][]byte
	for i, side := range sides {
		if !side.isRegular() {
			return version{}, false, nil
		}
		contents[i], err = m.readBlob(ctx, side.id)
		if err != nil {
			return version{}, false, err
		}
	}
	text, isClean, err := m.mergeText(ctx, contents[0], contents[1], contents[2])
	if err != nil || !isClean {
		return version{}, false, err
	}

	// Take the mode from the side that has changed it.
	merged.mode = theirs.mode
	if theirs.mode == base.mode {
		merged.mode = ours.mode
	}
	merged.id, err = m.repo.RunWithInput(ctx, string(text), "hash-object", "-w", "--stdin")
	return merged, true, err
}

func (m merger) readBlob(ctx context.Context, id string) ([]byte, error) {
	// RunWithInput bounds the size of the output, but also strips a final line feed. --batch adds a line feed after the
	// content, so only that extra line feed is stripped.
	output, err := m.repo.RunWithInput(ctx, id+"\n", "cat-file", "--batch")
	header, content, _ := strings.Cut(output, "\n")
	if err == nil && !strings.Contains(header, " blob ") {
		return nil, fmt.Errorf("the repository lacks the object %s", id)
	}
	return []byte(content), err
}

// mergeText merges the lines of a file. isClean is false if lines conflict, or if the file is binary.
func (m merger) mergeText(ctx context.Context, base, ours, theirs []byte) (merged []byte, isClean bool, err error) {
	args := []string{"merge-file", "--stdout"}
	for i, content := range [][]byte{ours, base, theirs} {
		path := filepath.Join(m.scratch, fmt.Sprint("side-", i))
		if err := os.WriteFile(path, content, 0o600); err != nil {
			return nil, false, err
		}
		args = append(args, path)
	}

	// The exit status is the number of conflicts, or 255 for a binary file.
	var output bytes.Buffer
	err = m.repo.Stream(ctx, nil, &output, args...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		return nil, false, nil
	}
	isClean = err == nil
	return output.Bytes(), isClean, err
}
