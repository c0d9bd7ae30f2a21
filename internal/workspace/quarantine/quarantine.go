// Package quarantine lists, shows, accepts and rejects a guest's work that waits for the user's review. Some paths,
// such as git hooks, are "held": the host might run them, so a guest's writes to them are kept aside. The guest's
// commits that change such paths wait for review too. The package has nothing to do with git's quarantine of incoming
// objects, which package clone uses.
//
// The layout of a [Store]'s directory is a stored format:
//
//	files/PATH      The guest's version of the host's absolute PATH. Directories are merged with the host's.
//	                A symlink to "vivarium:deleted:CTIME" stands for a deletion.
//	bases/KEY       A symlink whose target is the change time that the host's file had when the guest's version
//	                diverged from it.
//	commits/*.json  One record for each run of a guest. It says where the refs stood when the guest started or, once
//	                the guest has stopped, which of its commits need review.
//	owners/         The file owners that the guest has set, and that package fileserver cannot store on the files.
//	shown.json      A digest of each change as `vivarium diff` last showed it.
package quarantine

import (
	"path/filepath"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

const (
	formatVersion  = 1
	deletionPrefix = "vivarium:deleted:"
)

// A Store is a directory of held work, together with the rules that say why each path is held.
type Store struct {
	Dir string
	// Rules is a function because finding the rules means scanning the shares, which is wasted if there is no held file
	// and no commit to classify. It is called for each path, so it must cache its result. It may be nil for the methods
	// that classify nothing, such as [Store.InUse].
	Rules func() *pathrule.Rules
}

// DeletionMarker returns the target for a symlink that records the guest's deletion of a host file. ctime is the change
// time of the host's file. If the user edits the file later, its change time no longer matches and the deletion is
// discarded, so the user's work is never deleted.
func DeletionMarker(ctime int64) string { return deletionPrefix + strconv.FormatInt(ctime, 10) }

// IsDeletion reports whether a symlink with this target is a [DeletionMarker], and not a symlink that the guest made.
func IsDeletion(target string) bool { return strings.HasPrefix(target, deletionPrefix) }

// FilesDir returns the directory of held files in the store at dir. Its tree mirrors the host's root directory.
func FilesDir(dir string) string { return filepath.Join(dir, "files") }

// BasesDir returns the directory of bases in the store at dir. A base records which version of the host's file the
// guest's version started from. It is a symlink, named by [BaseName], whose target is the change time of that version.
func BasesDir(dir string) string { return filepath.Join(dir, "bases") }

// BaseName returns the name of the symlink in [BasesDir] that belongs to a path of the host.
func BaseName(path string) string { return hostfs.Key(path) }
