//go:build linux

package fileserver

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// This file keeps the path rules, which say whether a path is shared, held or hidden, up to date. The rules come from a
// scan of the host, which the server's parent process runs.

// refreshRules asks for a new scan if the last scan is old and the request depends on the rules. That way
// the host's new links, repositories and settings take effect, and an idle server causes no scans.
func (fs *fileSystem) refreshRules(x *export, want intent) error {
	if !fs.needsScan(x, want) {
		return nil
	}
	result, err := fs.requestScan(fs.forceNextScan)
	if err != nil {
		return unix.EIO
	}

	if !hideSamePaths(result.Findings, fs.lastScan.Findings) {
		fs.longCache.forgetListings()
	}
	fs.lastScan = result
	fs.hasRules = true
	fs.forceNextScan = false
	fs.rulesExpiry = time.Now().Add(result.TTL)
	fs.applyRules(result)
	return nil
}

// hideSamePaths reports whether two scans are sure to hide the same paths. A symlink at a hidden path hides its target.
func hideSamePaths(a, b pathrule.Findings) bool {
	return slices.Equal(a.Hidden, b.Hidden) && slices.Equal(a.Links, b.Links)
}

func (fs *fileSystem) needsScan(x *export, want intent) bool {
	switch {
	case !x.Live:
		return false
	case !fs.hasRules:
		return true
	case want == toRead && !x.mayHide: // With nothing to hide, a read does not wait for fresh rules.
		return false
	default:
		return !time.Now().Before(fs.rulesExpiry)
	}
}

// applyRules gives each export its part of the rules from a scan.
func (fs *fileSystem) applyRules(result scan.Result) {
	mayHide := slices.ContainsFunc(result.Roots, func(root pathrule.Root) bool { return len(root.Hide) > 0 })
	mayHide = mayHide || len(result.Findings.Hidden) > 0
	rules := result.Rules()
	for _, x := range fs.exports {
		switch {
		case x.Objects:
			x.state = objectDirState()
		case x.Live:
			x.state = rules.At(x.Path, pathrule.Directory)
			x.mayHide = mayHide
		}
	}
}

// objectDirState returns the rules for an export of git objects. They hide info/alternates, git's list of further
// object directories, because the guest gets each of those directories at a path of its own.
func objectDirState() pathrule.State {
	// The path is a stand-in for the export's root, so that the same rules serve every such export.
	root := pathrule.Root{Path: "/objects", Hide: []string{"/info/alternates"}}
	return pathrule.Compile([]pathrule.Root{root}, pathrule.Findings{}).At(root.Path, pathrule.Directory)
}

// rescanIfNewRepository forces a scan before the next write, if a file was just renamed to HEAD in the shared directory
// d. Git makes that rename when it creates a bare repository. The rules already hold the new HEAD for review, but only
// a scan finds that the rest of the repository must be held too.
func (fs *fileSystem) rescanIfNewRepository(name string, d *directory) {
	if name == "HEAD" && !d.state.InGit() && d.state.Class() == pathrule.Shared {
		fs.rulesExpiry = time.Time{}
		fs.forceNextScan = true
	}
}
