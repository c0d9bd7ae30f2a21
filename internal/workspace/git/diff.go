package git

import (
	"context"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
)

// A Status says what happened to a file. The values appear in --json.
type Status string

// These are the values of [Status].
const (
	Added    Status = "added"
	Modified Status = "modified"
	Deleted  Status = "deleted"
)

// SubmoduleMode is the mode of a tree entry that names another repository's commit.
const SubmoduleMode = "160000"

// A Change is one record of git's raw diff format.
type Change struct {
	// Commit is the commit that made the change. It is set only for the output of diff-tree --stdin.
	Commit string
	Path   string
	// ID is the object ID of the new content.
	ID     string
	Status Status
	Kind   pathrule.Kind
	// Executable is true for a regular file whose mode is executable.
	Executable bool
}

// RawDiffsSince returns the raw diffs of the commits that are reachable from revision but not from any ID in known.
// For a merge, the diff lists the files that differ from every parent.
func (r Repo) RawDiffsSince(ctx context.Context, known []string, revision string) (string, error) {
	var excluded strings.Builder
	for _, id := range known {
		excluded.WriteString("^" + id + "\n")
	}
	commits, err := r.RunWithInput(ctx, excluded.String(), "rev-list", "--ignore-missing", revision, "--stdin")
	if err != nil {
		return "", err
	}
	if commits == "" {
		return "", nil
	}

	return r.RunWithInput(ctx, commits+"\n",
		"diff-tree", "--stdin", "-r", "-c", "--root", "-z", "--raw", "--no-renames", "--ignore-submodules=none")
}

// ParseRaw parses the output of a diff command that was given -z, --raw and --no-renames.
func ParseRaw(output string) []Change {
	var changes []Change
	var commit string
	for records := SplitNUL(output); len(records) > 0; records = records[1:] {
		// A change is a header and then a path. With N parents, the header has N colons, N+1 modes, N+1 object IDs and a
		// status; the last mode and the last ID are the result's. Any other record is the ID of the commit whose changes
		// follow.
		header := strings.TrimSpace(records[0])
		parents := len(header) - len(strings.TrimLeft(header, ":"))
		fields := strings.Fields(header[parents:])
		isHeader := parents > 0 && len(fields) == 2*(parents+1)+1
		hasPath := len(records) > 1
		if !isHeader || !hasPath {
			commit = header
			continue
		}

		records = records[1:]
		change := parseRawHeader(fields, parents)
		change.Commit = commit
		change.Path = records[0]
		changes = append(changes, change)
	}
	return changes
}

// parseRawHeader returns the change that the fields of a raw diff header describe, without its commit and its path.
// With one parent, the fields are the old mode, the new mode, the old ID, the new ID and the status. Each further
// parent adds an old mode and an old ID.
func parseRawHeader(fields []string, parents int) Change {
	mode := fields[parents]
	id := fields[2*parents+1]
	statusLetter := fields[len(fields)-1][0]

	status := Modified
	switch statusLetter {
	case 'A':
		status = Added
	case 'D':
		status = Deleted
		mode = fields[0] // a deleted file has only its old mode
	}
	return Change{ID: id, Status: status, Kind: KindOf(mode), Executable: mode == "100755"}
}

// KindOf returns the kind of file that a checkout creates for a tree entry with the given mode.
func KindOf(mode string) pathrule.Kind {
	switch mode {
	case "120000":
		return pathrule.Link
	case SubmoduleMode:
		return pathrule.Directory
	}
	return pathrule.File
}
