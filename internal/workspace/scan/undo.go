package scan

import (
	"path/filepath"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// WithRepairedRepositories returns the result as it would be if the guest had not broken any git directory. A scan
// holds a broken git directory as a whole, which would keep an undo from putting back its refs and its index.
//
// A broken directory counts as one of the user's own git directories if it still has a HEAD, or if wasShared says that
// the guest once changed a HEAD there without review. A guest cannot fake either sign, because any HEAD that it writes
// elsewhere is held.
func (r Result) WithRepairedRepositories(wasShared func(path string) bool) Result {
	// Move those directories from Findings.Held to Findings.Git. Both slices are cloned, because the caller shares them.
	r.Findings.Git = slices.Clone(r.Findings.Git)
	r.Findings.Held = slices.DeleteFunc(slices.Clone(r.Findings.Held), func(finding pathrule.Finding) bool {
		hadHead := git.HasHead(finding.Path) || wasShared(filepath.Join(finding.Path, "HEAD"))
		if finding.Why != pathrule.WhyGit || !hadHead {
			return false
		}
		r.Findings.Git = append(r.Findings.Git, finding.Path)
		return true
	})
	return r
}

// HoldsFileAt reports whether the file at a path is a held file, even if only another of its hard links is at a held
// path.
func (r Result) HoldsFileAt(path string) bool {
	inode, exists := InodeAt(path)
	return exists && r.Inodes[inode]
}
