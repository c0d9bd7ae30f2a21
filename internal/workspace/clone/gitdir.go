package clone

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file builds the git directories of the guest's copy, as entries of the archive that is sent to the guest.

// copiedConfigKeys matches the settings that the guest's copy takes from the user's configuration.
// They describe the format of the files and of the repository, and the remotes.
const copiedConfigKeys = `^(core\.(autocrlf|eol|filemode|sparsecheckout|sparsecheckoutcone)` +
	`|index\.sparse` +
	`|extensions\.(objectformat|partialclone)` +
	`|remote\..*\.(url|pushurl|fetch|promisor|partialclonefilter)` +
	`|branch\..*\.(remote|merge)` +
	`|submodule\..*\.(url|active))$`

// gitDirOptions say how to build a git directory for the guest.
type gitDirOptions struct {
	// hide has the patterns of the paths that are hidden from the guest, and that the guest's git is to ignore.
	hide []string
	// borrows is true if the guest reads the history from the host's object directories.
	borrows bool
	// skipOwnBranches leaves out the branches whose names start with [BranchPrefix].
	skipOwnBranches bool
}

// sendGitDir sends a git directory for r, with refs but without a HEAD, an index or any objects. It returns the IDs
// that the refs contain, and sets r.Tips to the commits that the refs lead to, without duplicates. The two differ for
// an annotated tag, whose ref contains the ID of a tag object.
func (c *Clone) sendGitDir(
	ctx context.Context, archive transfer.Archive, r *repo, options gitDirOptions,
) ([]string, error) {
	configText, err := c.guestConfig(ctx, r)
	if err != nil {
		return nil, err
	}
	refs, err := listRefs(ctx, r.Git, options.skipOwnBranches)
	if err != nil {
		return nil, err
	}

	var ids, tips []string
	var packedRefs strings.Builder
	for _, ref := range refs {
		ids = append(ids, ref.id)
		tips = append(tips, ref.peeledID)
		packedRefs.WriteString(ref.id + " " + ref.name + "\n")
	}
	slices.Sort(tips)
	r.Tips = slices.Compact(tips)

	var alternates strings.Builder
	if options.borrows {
		for _, dir := range r.Borrowed {
			alternates.WriteString(guestHistoryPath(dir) + "\n")
		}
	}

	gitDir := path.Join(r.Path, ".git")
	err = errors.Join(
		archive.Dir(gitDir+"/refs/heads"),
		archive.Dir(gitDir+"/hooks"),
		archive.Text(gitDir+"/config", configText),
		archive.Text(gitDir+"/packed-refs", packedRefs.String()),
		archive.Text(gitDir+"/objects/info/alternates", alternates.String()),
		archive.Text(gitDir+"/info/exclude", r.guestExcludes(options.hide)),
		sendMatching(archive, gitDir, r.Git.Dir, "info/sparse-checkout"),
		sendMatching(archive, gitDir, r.Git.CommonDir(), "shallow", "info/attributes"),
	)
	return ids, err
}

// guestConfig returns the text of the configuration file for the guest's copy of r, with any secrets redacted.
func (c *Clone) guestConfig(ctx context.Context, r *repo) (string, error) {
	copied, err := r.Git.Config(ctx, copiedConfigKeys)
	if err != nil {
		return "", err
	}

	fixed := []git.Setting{
		{Key: "core.repositoryformatversion", Value: "1"},
		// The index is copied as it is, but every copied file has a new change time.
		// If git compared change times, it would have to read each file again.
		{Key: "core.trustctime", Value: "false"},
	}
	settings := slices.Concat(fixed, copied, c.lfsSettings(r))
	return pathrule.Redact(git.FormatConfig(settings...)), nil
}

// A gitRef is a branch, a remote-tracking branch or a tag.
type gitRef struct {
	name string
	id   string
	// peeledID is the ID of the object that an annotated tag points to. For any other ref it is the same as id.
	peeledID string
}

// listRefs returns the refs that the guest's copy of a repository gets. It leaves out the HEAD of each remote.
func listRefs(ctx context.Context, r git.Repo, skipOwnBranches bool) ([]gitRef, error) {
	const format = "--format=%(objectname) %(refname) %(*objectname)"
	listing, err := r.Run(ctx, "for-each-ref", format, "refs/heads", "refs/remotes", "refs/tags")
	if err != nil {
		return nil, err
	}

	var refs []gitRef
	for line := range strings.SplitSeq(listing, "\n") {
		fields := strings.Split(line, " ")
		if len(fields) != 3 { // the listing is empty
			continue
		}
		ref := gitRef{id: fields[0], name: fields[1], peeledID: cmp.Or(fields[2], fields[0])}
		if strings.HasSuffix(ref.name, "/HEAD") {
			continue
		}
		if skipOwnBranches && strings.HasPrefix(ref.name, "refs/heads/"+BranchPrefix) {
			continue
		}
		refs = append(refs, ref)
	}
	return refs, nil
}

// guestExcludes returns the text of info/exclude for the guest's copy of r.
// The text has the user's own patterns, the patterns in hide, and the nested repositories.
func (r *repo) guestExcludes(hide []string) string {
	lines := []string{hostfs.ReadHead(r.Git.CommonDir() + "/info/exclude")}
	for _, pattern := range hide {
		if relative, ok := patternForRepo(pattern, r.Path); ok {
			lines = append(lines, relative)
		}
	}
	// The work in a nested repository is pulled to a branch of that repository, so that work must not show up in r too.
	for _, dir := range r.nestedRepos {
		lines = append(lines, "/"+pathrule.Literal(dir)+"/")
	}
	return strings.Join(lines, "\n") + "\n"
}

// patternForRepo rewrites a gitignore pattern that is relative to the workspace, for use in the repository at repoPath.
// In the repository "lib", for example, "/lib/.env" becomes "/.env", and "*.key" stays as it is. For "/app/.env", which
// is anchored outside that repository, patternForRepo returns false.
func patternForRepo(line, repoPath string) (string, bool) {
	pattern, negated := strings.CutPrefix(line, "!")
	matchesAtAnyDepth := strings.HasPrefix(pattern, "**/") || !strings.Contains(strings.TrimSuffix(pattern, "/"), "/")
	if repoPath == "" || matchesAtAnyDepth {
		return line, true
	}

	relative, inside := strings.CutPrefix(strings.TrimPrefix(pattern, "/"), repoPath+"/")
	if !inside {
		return "", false
	}
	if negated {
		return "!/" + relative, true
	}
	return "/" + relative, true
}

// sendMatching sends to guestDir the files in hostDir that match any of the glob patterns.
func sendMatching(archive transfer.Archive, guestDir, hostDir string, patterns ...string) error {
	dir, err := os.OpenRoot(hostDir)
	if err != nil {
		return err
	}
	defer dir.Close()

	var errs []error
	for _, pattern := range patterns {
		names, _ := fs.Glob(dir.FS(), pattern) // Glob fails only for a malformed pattern
		for _, name := range names {
			errs = append(errs, archive.File(path.Join(guestDir, name), dir, name))
		}
	}
	return errors.Join(errs...)
}

// sendPack sends one pack with every object of repository i that is reachable from revisions.
// The options are passed to git pack-objects.
func (c *Clone) sendPack(
	ctx context.Context, archive transfer.Archive, i int, revisions []string, options ...string,
) error {
	scratch, err := hostfs.NewScratch()
	if err != nil {
		return err
	}
	defer scratch.Close()

	// Git builds a pack in its object directory and then renames it, and a rename cannot cross file systems. So the
	// scratch directory, which gets the pack, is also made the object directory.
	packer, err := c.withObjectDir(i, scratch.Dir)
	if err != nil {
		return err
	}
	args := []string{"pack-objects", "--quiet", "--revs", "--missing=allow-any"}
	args = append(args, options...)
	args = append(args, scratch.Dir+"/pack/pack")
	if _, err := packer.RunWithInput(ctx, strings.Join(revisions, "\n")+"\n", args...); err != nil {
		return err
	}

	return sendObjectDir(archive, path.Join(c.Repos[i].Path, ".git/objects"), scratch.Dir)
}

// sendObjectDir sends the objects in hostDir to guestDir.
// It leaves out the info directory, whose list of alternates has paths of the host.
func sendObjectDir(archive transfer.Archive, guestDir, hostDir string) error {
	dir, err := os.OpenRoot(hostDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	skipInfo := func(name string, _ fs.FileMode) bool { return name == "info" }
	return archive.Tree(guestDir, dir, ".", skipInfo)
}
