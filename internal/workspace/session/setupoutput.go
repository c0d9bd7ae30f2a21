package session

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"path"
	"strings"
	"sync"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// Tasks get what the sandbox's setup added to the workspace, such as node_modules. This file keeps a copy of that
// output in [proto.InheritedDir]. Everything in the workspace that is not the user's own source counts as output.
// Comparing the workspace before and after the setup would not work: if node_modules is already up to date, for
// example, the setup leaves it unchanged.

const (
	// listWorkspaceScript lists the files and empty directories in $1, unless the copy in $2 exists already.
	listWorkspaceScript = `if [ ! -d "$2" ]; then
	cd "$1"; find . -path ./.git -prune -o \( ! -type d -o -empty \) -print0
fi`
	// copyListedScript copies the listed paths from $1 to $2, completely or not at all. $3 has options for cp.
	copyListedScript = `if [ -d "$2" ]; then exit; fi
rm -rf "$2.new"; mkdir "$2.new"; cd "$1"
xargs -0 --no-run-if-empty cp --archive $3 --parents --target-directory="$2.new"
sync -f "$2.new"; mv "$2.new" "$2"`
	removeDirScript = `if [ -d "$1" ]; then rm -rf "$1"; fi`
)

// setupOutput remembers whether the guest has its copy of the setup's output.
type setupOutput struct {
	mu     sync.Mutex
	cached bool
	// topmost lists the copy's directories and files, but not what is inside those directories. It is empty if an
	// earlier session made the copy.
	topmost topmostPaths
}

// ForgetSetupOutput deletes the copy of an earlier setup's output from the guest's disk.
func (s *Session) ForgetSetupOutput(ctx context.Context, asRoot transfer.ExecFunc) error {
	return asRoot.Script(ctx, nil, nil, removeDirScript, proto.InheritedDir)
}

// IsClone reports whether the workspace is in clone mode.
func (s *Session) IsClone() bool { return s.clone != nil }

// CacheSetupOutput copies the setup's output to [proto.InheritedDir], unless the guest has that copy already. It
// reports whether there is a copy, which is false if the sandbox has no workspace.
func (s *Session) CacheSetupOutput(ctx context.Context, asRoot transfer.ExecFunc) (bool, error) {
	s.setupOutput.mu.Lock()
	defer s.setupOutput.mu.Unlock()
	if s.setupOutput.cached {
		return true, nil
	}
	workspace, hasWorkspace := s.opts.Layout.Workspace()
	if !hasWorkspace {
		return false, nil
	}

	skipped, err := s.sourcePaths(ctx, workspace)
	if err != nil {
		return false, err
	}
	for _, name := range s.extraFiles {
		skipped[name] = true
	}
	for _, share := range s.opts.Layout.Shares { // skip the shares that are mounted inside the workspace too
		if relative, inside := strings.CutPrefix(share.Target, workspace.Target+"/"); inside {
			skipped[relative] = true
		}
	}

	from := workspace.Target
	cpOptions := ""
	if s.clone != nil { // the clone is on the same disk as the copy, so hard links are enough
		from = s.cloneOnDisk()
		cpOptions = "--link"
	}

	// One script in the guest lists the workspace, the host filters that list, and a second script copies what is left.
	// Receive runs the first script, and passes that script's output to copyUnskipped.
	topmost := newTopmostPaths(skipped)
	var filtering sync.WaitGroup
	copyUnskipped := func(listing io.Reader) error {
		filteredReader, filteredWriter := io.Pipe()
		defer filteredReader.Close()
		filtering.Go(func() {
			err := filterListing(filteredWriter, listing, skipped, topmost.add)
			_ = filteredWriter.CloseWithError(err)
		})
		return asRoot.Script(ctx, filteredReader, nil, copyListedScript, from, proto.InheritedDir, cpOptions)
	}
	if err := asRoot.Receive(ctx, nil, copyUnskipped, listWorkspaceScript, from, proto.InheritedDir); err != nil {
		return false, fmt.Errorf("copying what the setup made: %w", err)
	}
	filtering.Wait()
	s.setupOutput.topmost = topmost
	s.setupOutput.cached = true
	return true, nil
}

// sourcePaths returns the paths, relative to the workspace, that are the user's own source.
func (s *Session) sourcePaths(ctx context.Context, workspace config.Share) (map[string]bool, error) {
	if s.clone != nil {
		return s.clone.Paths(ctx)
	}
	// For a live workspace, the source is whatever a clone would have. This clone is never sent to a guest.
	scratch, err := hostfs.NewScratch()
	if err != nil {
		return nil, err
	}
	defer scratch.Close()
	temporary, err := clone.Prepare(ctx, scratch.Dir+"/clone", workspace.Source, s.scan(false /* fresh */).Rules())
	if err != nil {
		return nil, err
	}
	return temporary.Paths(ctx)
}

// filterListing copies a list of NUL-terminated paths, and leaves out each path at or below a skipped path. It calls
// noteKept with each path that it copies.
func filterListing(to io.Writer, from io.Reader, skipped map[string]bool, noteKept func(string)) error {
	reader := bufio.NewReader(from)
	writer := bufio.NewWriter(to)
	for {
		entry, err := reader.ReadSlice(0)
		if err != nil {
			return writer.Flush() // if the listing was cut short, the script that wrote it reports a failure
		}
		name := string(entry[:len(entry)-1])
		if name == "." || isAtOrBelow(name, skipped) {
			continue
		}
		noteKept(name)
		if _, err := writer.Write(entry); err != nil {
			return err
		}
	}
}

func isAtOrBelow(name string, paths map[string]bool) bool {
	for name = path.Clean("/" + name); name != "/"; name = path.Dir(name) {
		if paths[name[1:]] {
			return true
		}
	}
	return false
}
