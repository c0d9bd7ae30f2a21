package clone

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/lfs"
)

// This file makes a git tree of the user's files as they are now, like `git add --all` on a copy of the index.
//
// It runs no git filter, since the guest may have written the filter's command. A file that has a filter cannot be
// added unfiltered either: if the filter encrypts, as git-crypt does, the plain text would end up in a commit. So the
// tree gets the staged version of such a file. Git LFS is the exception, because package lfs does that filter's work
// without running any command.

// lfsFilter is the name of the Git LFS filter in git's attributes and configuration.
const lfsFilter = "lfs"

// snapshot sets r.Base.Tree to the tree of the user's files, and fills in the fields of r that describe those files.
// r.files must list the tracked files already. Git runs in privateRepo, which writes objects to the clone's
// directory, so the user's repository gets no new objects.
func (c *Clone) snapshot(ctx context.Context, r *repo, privateRepo git.Repo, untracked []string) error {
	index := filepath.Join(c.dir, "index")
	defer func() { _ = os.Remove(index) }() // otherwise a later repository that has no index would use this copy
	if err := copyIndex(r.Git.Dir+"/index", index); err != nil {
		return err
	}
	privateRepo = privateRepo.WithEnv("GIT_INDEX_FILE=" + index)

	filters, err := filtersOf(ctx, privateRepo, slices.Concat(r.files, untracked))
	if err != nil {
		return err
	}
	r.LFS = slices.Contains(slices.Collect(maps.Values(filters)), lfsFilter)

	conflicts, err := privateRepo.Run(ctx, "ls-files", "-z", "--unmerged")
	if err != nil {
		return err
	}
	r.Unfinished = r.Git.OperationInProgress()
	if r.Unfinished == "" && conflicts != "" { // `git stash pop` can leave conflicts with no operation in progress
		r.Unfinished = "merge"
	}

	r.LeftOut, err = stage(ctx, privateRepo, untracked, filters, conflicts)
	if err != nil {
		return err
	}
	r.Base.Tree, err = privateRepo.Run(ctx, "write-tree")
	if err != nil {
		return err
	}

	for _, name := range untracked {
		if !slices.Contains(r.LeftOut, name) {
			r.files = append(r.files, name)
		}
	}
	r.storedForms, err = readStoredForms(ctx, privateRepo, r.Base.Tree, r.files, filters)
	return err
}

// copyIndex copies an index file with its modification time. It does nothing if there is no index.
func copyIndex(from, to string) error {
	info, err := os.Stat(from)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}

	content, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	if err := os.WriteFile(to, content, 0o600); err != nil {
		return err
	}
	// Git trusts a file's entry in the index only if the file is older than the index. A copy with a newer time would make
	// git trust entries that it has to check, and so miss changes.
	return os.Chtimes(to, info.ModTime(), info.ModTime())
}

// filtersOf finds the regular files among files that have a git filter, and maps each to its filter's name. As in git,
// a filter is ignored unless the configuration defines it, except that the Git LFS filter always counts.
func filtersOf(ctx context.Context, repo git.Repo, files []string) (map[string]string, error) {
	answers, err := repo.RunWithInput(ctx, strings.Join(files, "\x00"), "check-attr", "-z", "--stdin", "filter")
	if err != nil {
		return nil, err
	}

	settings, err := repo.Config(ctx, `^filter\..*\.(clean|process|required)$`)
	if err != nil {
		return nil, err
	}
	defined := map[string]bool{lfsFilter: true}
	for _, setting := range settings {
		defined[strings.TrimPrefix(setting.Section(), "filter.")] = true
	}

	filters := map[string]string{}
	for answer := range slices.Chunk(strings.Split(answers, "\x00"), 3) { // a path, "filter" and the filter's name
		if len(answer) < 3 {
			continue
		}
		name, filter := answer[0], answer[2]
		if !defined[filter] {
			continue
		}
		info, err := os.Lstat(filepath.Join(repo.WorkTree, name))
		if err == nil && info.Mode().IsRegular() {
			filters[name] = filter
		}
	}
	return filters, nil
}

// stage brings the index up to date with the working tree. It returns the changed files that it left out because they
// have a filter. conflicts is the output of git ls-files --unmerged.
func stage(
	ctx context.Context, repo git.Repo, untracked []string, filters map[string]string, conflicts string,
) ([]string, error) {
	changed, deleted, err := unstagedFiles(ctx, repo, untracked)
	if err != nil {
		return nil, err
	}

	var unfiltered, inLFS, leftOut []string
	for _, name := range changed {
		switch filters[name] {
		case "":
			unfiltered = append(unfiltered, name)
		case lfsFilter:
			inLFS = append(inLFS, name)
		default:
			leftOut = append(leftOut, name)
		}
	}
	pointers, err := pointerEntries(ctx, repo, inLFS)
	if err != nil {
		return nil, err
	}

	if err := updateIndex(ctx, repo, deleted, "--force-remove", "--stdin"); err != nil {
		return nil, err
	}
	entries := append(resolvedEntries(conflicts, leftOut), pointers...)
	if err := updateIndex(ctx, repo, entries, "--index-info"); err != nil {
		return nil, err
	}
	if err := updateIndex(ctx, repo, unfiltered, "--add", "--remove", "--replace", "--stdin"); err != nil {
		return nil, err
	}
	return leftOut, nil
}

// unstagedFiles lists the files that differ between the working tree and the index. changed includes the untracked
// files, is sorted, and has no duplicates.
func unstagedFiles(ctx context.Context, repo git.Repo, untracked []string) (changed, deleted []string, err error) {
	raw, err := repo.Run(ctx, "diff-files", "-z", "--raw", "--no-renames")
	if err != nil {
		return nil, nil, err
	}

	changed = slices.Clone(untracked)
	for _, change := range git.ParseRaw(raw) {
		if change.Status == git.Deleted {
			deleted = append(deleted, change.Path)
		} else {
			changed = append(changed, change.Path)
		}
	}
	slices.Sort(changed)
	return slices.Compact(changed), deleted, nil
}

// updateIndex runs git update-index with records on its standard input, unless there are no records.
func updateIndex(ctx context.Context, repo git.Repo, records []string, options ...string) error {
	if len(records) == 0 {
		return nil
	}
	args := append([]string{"update-index", "-z"}, options...)
	_, err := repo.RunWithInput(ctx, strings.Join(records, "\x00")+"\x00", args...)
	return err
}

// resolvedEntries returns index entries that resolve the conflicts in the given files. Each entry takes the user's side
// of the conflict ("ours") if that side has the file, and otherwise the first side that is listed. conflicts is the
// output of git ls-files --unmerged.
func resolvedEntries(conflicts string, files []string) []string {
	const ourStage = "2"
	entries := map[string]string{}
	for _, record := range git.SplitNUL(conflicts) {
		entry, name, _ := strings.Cut(record, "\t") // a record is "MODE ID STAGE\tNAME"
		if !slices.Contains(files, name) {
			continue
		}
		fields := strings.Fields(entry)
		mode, id, isOurs := fields[0], fields[1], fields[2] == ourStage
		if isOurs || entries[name] == "" {
			entries[name] = mode + " " + id + "\t" + name
		}
	}
	return slices.Collect(maps.Values(entries))
}

// pointerEntries adds files to the repository's Git LFS store, and returns the index entries of their pointers.
func pointerEntries(ctx context.Context, repo git.Repo, files []string) ([]string, error) {
	if len(files) == 0 {
		return nil, nil
	}
	store, err := lfs.StoreOf(ctx, repo)
	if err != nil {
		return nil, err
	}

	var entries []string
	for _, name := range files {
		path := filepath.Join(hostfs.Resolve(repo.WorkTree), name)
		pointer, err := store.Clean(path)
		if err != nil {
			return nil, err
		}
		id, err := repo.RunWithInput(ctx, pointer, "hash-object", "-w", "--stdin")
		if err != nil {
			return nil, err
		}

		mode := "100644"
		if hostcmd.IsExecutable(path) {
			mode = "100755"
		}
		entries = append(entries, mode+" "+id+"\t"+name)
	}
	return entries, nil
}

// A storedForm is the content that git stores for a file that has a filter, such as git-crypt's encrypted text. A guest
// that lacks the filter gets this content. If it got the plain text from the working tree instead, it would commit that
// text unfiltered.
type storedForm struct {
	filter  string
	content string
	// absent is true if git has no stored form of the file. The guest then does not get the file at all.
	absent bool
}

// readStoredForms reads the stored forms of files from tree. It reads only the files that have a filter.
func readStoredForms(
	ctx context.Context, repo git.Repo, tree string, files []string, filters map[string]string,
) (map[string]storedForm, error) {
	var filtered []string
	var request strings.Builder
	for _, name := range files {
		if filters[name] == "" {
			continue
		}
		if strings.Contains(name, "\n") {
			return nil, fmt.Errorf("the filtered file %q has a line break in its name: rename it", name)
		}
		filtered = append(filtered, name)
		request.WriteString(tree + ":" + name + "\n")
	}
	if len(filtered) == 0 {
		return nil, nil
	}

	batch, err := repo.RunWithInput(ctx, request.String(), "cat-file", "--batch=%(objectsize)")
	if err != nil {
		return nil, err
	}

	// For each file, the output has a line with the size, then the content, then a newline.
	forms := map[string]storedForm{}
	for _, name := range filtered {
		header, rest, _ := strings.Cut(batch, "\n")
		size, err := strconv.Atoi(header)
		if err != nil || size > len(rest) {
			// The line says "missing" in place of a size. The tree lacks a file that was only added with
			// `git add --intent-to-add`, because none of its content is staged.
			forms[name] = storedForm{filter: filters[name], absent: true}
			batch = rest
			continue
		}
		forms[name] = storedForm{filter: filters[name], content: rest[:size]}
		batch = strings.TrimPrefix(rest[size:], "\n")
	}
	return forms, nil
}
