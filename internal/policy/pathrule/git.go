package pathrule

import (
	"slices"
	"strings"
)

// In a git directory that the host's git uses, the guest writes directly only to the files that commits need. Those
// files are called shared, and writes to all other files are held for review. The lists in this file name the shared
// files rather than the held files. So if a later version of git starts to obey a new file, that file is held by
// default.

// A gitPlace says where a path lies in a git directory.
type gitPlace uint8

const (
	outsideGit     gitPlace = iota
	gitHeld                 // The path and everything below it are held.
	gitTop                  // The path is a git directory that the host's git uses.
	gitInfo                 // The path is .git/info.
	gitLogs                 // The path is .git/logs.
	gitObjects              // The path is .git/objects.
	gitObjectsInfo          // The path is .git/objects/info.
	gitData                 // The path is shared, and so is almost everything below it.
)

// gitDataDirs gives the place of each directory of objects, refs or logs at the top of a git directory.
var gitDataDirs = map[string]gitPlace{
	"logs":     gitLogs,
	"objects":  gitObjects,
	"refs":     gitData,
	"reftable": gitData,
	"lfs":      gitData,
	"rr-cache": gitData,
}

// The names, and prefixes of names, of the files that are shared at the top of a git directory, as [fold] spells them.
var (
	sharedGitFiles = []string{
		"head", "index", "packed-refs", "packed-refs.new", "shallow", "auto_merge", "gc.pid", "gc.log",
		"commit_editmsg", "tag_editmsg", "squash_msg", "merge_msg", "merge_mode", "merge_rr",
	}
	sharedGitFilePrefixes = []string{"sharedindex", "next-index-", "index.stash."}
)

// step returns the place of an entry of the directory at p. The entry's name must have been passed through [fold].
func (p gitPlace) step(name string, kind Kind) gitPlace {
	if p == outsideGit || p == gitHeld {
		return p
	}
	// Git would write through a symlink, and would block on a pipe.
	if kind != File && kind != Directory {
		return gitHeld
	}

	switch p {
	case gitTop:
		return topEntryPlace(name, kind)
	case gitInfo:
		// git gc writes a list of refs to info/refs.
		return sharedIf(kind == File && strings.HasPrefix(name, "refs"))
	case gitLogs:
		return sharedIf(name == "refs" || (kind == File && strings.HasPrefix(name, "head")))
	case gitObjects:
		if name == "info" {
			return gitObjectsInfo
		}
		// Any other entry is ordinary data, which is decided below.
	case gitObjectsInfo:
		return sharedIf(strings.HasPrefix(name, "packs") || strings.HasPrefix(name, "commit-graph"))
	}

	// The guest must not be able to create a repository among the shared files. Git treats a directory as a repository if
	// it has HEAD and either "refs" or "commondir". HEAD is a valid name for a ref, so the other two names are held.
	return sharedIf(name != "refs" && name != "commondir")
}

// topEntryPlace returns the place of a file or directory at the top of a git directory.
func topEntryPlace(name string, kind Kind) gitPlace {
	if place, ok := gitDataDirs[name]; ok {
		return place
	}
	if name == "info" && kind == Directory {
		return gitInfo
	}
	return sharedIf(kind == File && isSharedGitFile(name))
}

// isSharedGitFile reports whether name, a file at the top of a git directory, is one of the files that commits need. A
// lock file counts as the file that it locks.
func isSharedGitFile(name string) bool {
	name = strings.TrimSuffix(name, ".lock")
	isSpecialHead := strings.HasSuffix(name, "_head") // As in ORIG_HEAD and FETCH_HEAD.
	if slices.Contains(sharedGitFiles, name) || isSpecialHead {
		return true
	}
	return slices.ContainsFunc(sharedGitFilePrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// sharedIf returns the place of a shared path if shared is true, and otherwise the place of a held path.
func sharedIf(shared bool) gitPlace {
	if shared {
		return gitData
	}
	return gitHeld
}

// IsGitData reports whether a name at the top of a git directory names a tree of objects, refs or logs. Such a tree
// contains no settings.
func IsGitData(name string) bool {
	_, ok := gitDataDirs[name]
	return ok
}
