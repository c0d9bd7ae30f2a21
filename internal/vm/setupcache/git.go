package setupcache

import (
	"context"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// This file asks git which of the workspace's files are source. All paths are relative to the workspace.

// listFiles runs `git ls-files` for paths. ok is false if the workspace is in no repository, or if git fails. It is
// also false if paths is empty, because git would then list every file.
func listFiles(ctx context.Context, workspace string, paths []string, flags ...string) (files []string, ok bool) {
	repo, ok := git.Enclosing(workspace)
	if !ok || len(paths) == 0 {
		return nil, false
	}
	args := slices.Concat([]string{"ls-files", "-z", "--full-name"}, flags, []string{"--"})
	for _, name := range paths {
		args = append(args, filepath.Join(workspace, name))
	}
	listing, err := repo.Run(ctx, args...)
	for _, name := range git.SplitNUL(listing) {
		if relative, err := filepath.Rel(workspace, filepath.Join(repo.WorkTree, name)); err == nil {
			files = append(files, relative)
		}
	}
	return files, err == nil
}

// SplitByTracking divides the outputs of a setup into those that git does not track and those that it does. An output
// counts as tracked if git tracks a file at or below its path.
//
// The guest normally sees the cached copy of an output in place of the user's files at that path. For a tracked output
// it must not, or it would commit an old version of those files, or commit their deletion.
func SplitByTracking(ctx context.Context, workspace string, outputs []string) (untracked, tracked []string) {
	files, _ := listFiles(ctx, workspace, outputs)
	for _, output := range outputs {
		if slices.ContainsFunc(files, func(file string) bool { return hostfs.Within(file, output) }) {
			tracked = append(tracked, output)
		} else {
			untracked = append(untracked, output)
		}
	}
	return untracked, tracked
}

// notIgnored returns the outputs that git ignores neither as a file nor as a directory.
func notIgnored(ctx context.Context, workspace string, outputs []string) []string {
	repo, ok := git.Enclosing(workspace)
	if !ok || len(outputs) == 0 {
		return nil
	}
	var stdin, stdout strings.Builder
	for _, output := range outputs {
		onHost := path.Join(workspace, output)
		stdin.WriteString(onHost + "\x00")  // as a file
		stdin.WriteString(onHost + "/\x00") // as a directory
	}
	// The error is ignored, because `git check-ignore` also fails when none of the paths is ignored.
	_ = repo.Stream(ctx, strings.NewReader(stdin.String()), &stdout, "check-ignore", "--no-index", "--stdin", "-z")
	ignored := git.SplitNUL(stdout.String())

	return slices.DeleteFunc(slices.Clone(outputs), func(output string) bool {
		onHost := path.Join(workspace, output)
		return slices.Contains(ignored, onHost) || slices.Contains(ignored, onHost+"/")
	})
}
