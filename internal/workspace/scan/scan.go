// Package scan searches shared directories for files that must be guarded, which means held or hidden. It covers the
// files that no fixed pattern can name: the git directories, the files that their settings name, the files that an
// .envrc loads, and the targets of guarded links.
package scan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Scope is the part of the host's file system that one sandbox guards.
type Scope struct {
	Roots []pathrule.Root
	// Dirs are the directories to search.
	Dirs []string
	// Files configure the sandbox or supply its secrets. They are held whatever their names are.
	Files []string
}

// A Result is everything that a file server needs in order to classify paths.
type Result struct {
	Roots    []pathrule.Root
	Findings pathrule.Findings
	// Inodes identifies the held files, because a hard link or an open descriptor
	// can reach such a file without using a guarded name.
	Inodes map[Inode]bool
	// Repos are the repositories that have a working tree.
	Repos []git.Repo
	// TTL is how long the result may be used before the caller must ask for a new result.
	TTL time.Duration
}

// Rules compiles the result's roots and findings into rules.
func (r Result) Rules() *pathrule.Rules { return pathrule.Compile(r.Roots, r.Findings) }

// An Inode identifies a file. The birth time tells a deleted file apart from a later file that reuses its inode number.
type Inode struct {
	Device, Number uint64
	Born           int64
}

// A Scanner scans one scope again and again. It keeps its findings from one scan to
// the next, so a guest gains nothing by making a directory unreadable for a while.
type Scanner struct {
	scope   Scope
	heldDir string

	mu     sync.Mutex
	result Result
	expiry time.Time
	// seen has a key for each finding so far. See [findingKey].
	seen map[string]bool
	// hasWorkTree has the git directories that are known to have a working tree.
	hasWorkTree map[string]bool
	// configCache has the settings of each git configuration file that has been read.
	configCache map[string]cachedConfig
	// foundMore says that the current pass has added findings, which may call for another pass.
	foundMore bool
	// unreadableErr names a directory that the last pass could not read.
	unreadableErr error
}

// New returns a Scanner for a scope. heldDir, which may be empty, is the directory that keeps the guest's held writes.
func New(scope Scope, heldDir string) *Scanner {
	return &Scanner{
		scope:       scope,
		heldDir:     heldDir,
		result:      Result{Roots: scope.Roots},
		seen:        map[string]bool{},
		hasWorkTree: map[string]bool{},
		configCache: map[string]cachedConfig{},
	}
}

// Current returns the latest result. It scans first if that result has expired or force is set. An error names a
// directory that could not be read, or says that ctx is done. The result is still valid for everything that was read.
func (s *Scanner) Current(ctx context.Context, force bool) (Result, error) {
	s.mu.Lock()
	defer s.mu.Unlock()

	if force || time.Now().After(s.expiry) {
		passDuration := s.scanUntilStable(ctx)
		// The slower the scan, the longer its result is used. A guest that keeps writing thus spends only about a twentieth
		// of its time waiting for scans.
		const ttlFactor = 20
		s.expiry = time.Now().Add(max(time.Second, ttlFactor*passDuration))
	}
	s.result.TTL = time.Until(s.expiry)
	return s.result, errors.Join(s.unreadableErr, context.Cause(ctx))
}

// scanUntilStable makes passes until a pass finds nothing new, and returns how long the last pass took.
func (s *Scanner) scanUntilStable(ctx context.Context) time.Duration {
	for {
		start := time.Now()
		s.scanOnce(ctx)
		if !s.foundMore || ctx.Err() != nil {
			return time.Since(start)
		}
	}
}

// scanOnce makes one pass over the scope.
func (s *Scanner) scanOnce(ctx context.Context) {
	s.unreadableErr = nil
	s.result.Inodes = map[Inode]bool{}

	for _, path := range s.scope.Files {
		s.hold(path, pathrule.WhyConfig)
	}
	if len(s.scope.Dirs) > 0 {
		s.holdIgnoreFile(ctx)
	}
	// Most findings come from the top of a directory. Collecting those findings before the walk saves a second pass.
	for _, dir := range s.scope.Dirs {
		if repo, ok := git.Enclosing(dir); ok {
			s.addRepo(ctx, repo)
		}
		s.readEnvrcsAbove(dir)
		s.readEnvrc(dir)
	}

	// The rules for the walk include all findings so far, so another pass is needed only if the walk itself finds more.
	s.foundMore = false
	rules := s.result.Rules()
	for _, dir := range s.scope.Dirs {
		if !s.isBelowAnotherDir(dir) {
			s.walk(ctx, dir, rules.At(dir, pathrule.Directory))
		}
	}
}

// isBelowAnotherDir reports whether the walk of another directory in the scope covers dir.
func (s *Scanner) isBelowAnotherDir(dir string) bool {
	return slices.ContainsFunc(s.scope.Dirs, func(other string) bool {
		return other != dir && hostfs.Within(dir, other)
	})
}

// findingKey joins the type of a finding and the values that identify the finding.
func findingKey(parts ...string) string { return strings.Join(parts, "\x00") }

// markSeen records a finding by the parts of its key, and reports whether the finding is new.
func (s *Scanner) markSeen(keyParts ...string) bool {
	key := findingKey(keyParts...)
	if s.seen[key] {
		return false
	}
	s.seen[key] = true
	s.foundMore = true
	return true
}

// hold marks a file as held. It first follows any symbolic links in path.
func (s *Scanner) hold(path, why string) {
	s.addHeld(pathrule.Finding{Path: path, Why: why})
}

// addHeld resolves the path of a finding, and adds the finding to the result if it is new.
func (s *Scanner) addHeld(finding pathrule.Finding) {
	finding.Path = s.followLinks(finding.Path)
	isNew := s.markSeen("held", finding.Path, fmt.Sprint(finding.GitConfig))
	if isNew {
		s.result.Findings.Held = append(s.result.Findings.Held, finding)
	}
}

// followLinks resolves a path. It records every path that it passes through in Findings.LinkPaths, because a guest
// could change where the path leads by putting a symbolic link at any of them.
func (s *Scanner) followLinks(path string) string {
	// For a cycle of links, the result is some path in the cycle.
	resolved, _ := hostfs.Follow(path, func(step string, _ bool) error {
		isNew := s.markSeen("step", step)
		if isNew {
			s.result.Findings.LinkPaths = append(s.result.Findings.LinkPaths, step)
		}
		return nil
	})
	return resolved
}
