// Package pathrule decides, for each path of the host, whether a guest sees the file and whether the guest's writes
// reach it. The package does no I/O: the caller passes in the facts about the files, as [Findings].
//
// Each path is [Shared], [Held] or [Hidden]. A path that is held or hidden is called guarded.
//
// Two shares may contain the same file, and the guest must not be able to use one share to bypass the hide and protect
// patterns of the other. Rules are therefore keyed by the host's paths, and not by share.
package pathrule

import (
	"io/fs"
	"slices"
	"strings"
)

// A Class says what access the guest has to a path.
type Class uint8

const (
	// Shared means that the guest works directly on the host's file.
	Shared Class = iota
	// Held means that the guest reads the host's file, but the guest's writes wait for review.
	Held
	// Hidden means that the guest cannot see the host's file, and the guest's writes never reach the host.
	Hidden
)

// A Kind is a type of file.
type Kind uint8

// The kinds of file. Link is a symlink, and Special is any other type, such as a pipe or a socket.
const (
	File Kind = iota
	Directory
	Link
	Special
)

// KindOf returns the kind of a file that has the given mode.
func KindOf(mode fs.FileMode) Kind {
	switch mode.Type() {
	case 0:
		return File
	case fs.ModeDir:
		return Directory
	case fs.ModeSymlink:
		return Link
	}
	return Special
}

// A Root is a directory below which the built-in list of held files applies, along with the root's own patterns.
type Root struct {
	// Path, like every path in this package, is absolute and clean, and has no symlink among its parent directories.
	Path string
	// Hide and Protect are lines of gitignore syntax, for the paths to hide and the paths to hold.
	Hide, Protect []string
	// Fresh keeps the root from inheriting the class [Held] from a directory above it. It is set for the project's
	// directory, so that a project inside a held directory is not held as a whole.
	Fresh bool
}

// Findings are the facts that a scan of the host's files adds to the patterns.
type Findings struct {
	// Held lists further paths to hold.
	Held []Finding
	// Links lists the host's symlinks at guarded paths. The rules for such a symlink also apply to its target.
	Links []Symlink
	// LinkPaths lists the paths that are visited while the symlinks in Links are resolved. The guest may not put a symlink
	// at any of these paths, because that would change where the host's symlinks lead.
	LinkPaths []string
	// Git lists the git directories that the host's git can use.
	Git []string
	// Hidden lists further paths to hide. Unlike a pattern, such a path hides only that exact spelling, and not a name
	// that differs in letter case. If the path is a symlink, its target is not hidden.
	Hidden []string
	// DirenvUsesNix is true if an .envrc makes Nix evaluate the project's files.
	DirenvUsesNix bool
}

// A Finding is a path to hold, with the reason for holding it.
type Finding struct {
	Path, Why string
	// GitConfig is true if git reads the file as configuration.
	GitConfig bool
}

// A Symlink is the path of a symlink, and the path that the symlink finally resolves to.
type Symlink struct{ From, To string }

// Rules give each path its [State].
type Rules struct {
	// top is the node of the path "/".
	top node
	// lastRank is the rank of the most recently added rule.
	lastRank int
}

// A node holds what the roots and the findings say about one path. The nodes form a tree, whose keys are file names
// that have been normalized by [fold].
type node struct {
	children map[string]*node

	// unanchored holds the rules that can match at any depth below the path, such as "*.log".
	unanchored []*rule
	// cursors holds the rules whose match continues directly below the path, such as "deploy/keys".
	cursors []cursor

	// why is the reason for which the path is held, or "".
	why string
	// fresh is true if the path is a root with [Root.Fresh] set.
	fresh bool
	// hidden is true if the path is the target of a hidden symlink.
	hidden bool
	// hiddenSpellings are the exact names under which the path is in [Findings.Hidden].
	hiddenSpellings []string
	// git is true if the path is a git directory that the host's git can use.
	git bool
	// gitConfig is true if git reads the path as configuration.
	gitConfig bool
}

// Compile returns the rules for a set of roots and findings. It ignores the patterns that [CheckPattern] would refuse.
func Compile(roots []Root, found Findings) *Rules {
	r := &Rules{}
	for _, root := range roots {
		r.addRoot(root, found.DirenvUsesNix)
	}

	for _, finding := range found.Held {
		n := r.ensureNode(finding.Path)
		n.why = finding.Why
		n.gitConfig = n.gitConfig || finding.GitConfig
	}
	for _, path := range found.LinkPaths {
		// An empty node is enough: State.Step classes a symlink as Held at any path that has a node.
		r.ensureNode(path)
	}
	for _, path := range found.Git {
		r.ensureNode(path).git = true
	}

	r.guardLinkTargets(found.Links)
	// These paths are added after guardLinkTargets, so that they do not hide the targets of symlinks.
	for _, path := range found.Hidden {
		n := r.ensureNode(path)
		baseName := path[strings.LastIndexByte(path, '/')+1:]
		n.hiddenSpellings = append(n.hiddenSpellings, baseName)
	}
	return r
}

// At returns the state of a path.
func (r *Rules) At(path string, kind Kind) State {
	top := State{node: &r.top, unanchored: r.top.unanchored, cursors: r.top.cursors}
	return top.Walk(path, kind)
}

func (r *Rules) addRoot(root Root, direnvUsesNix bool) {
	n := r.ensureNode(root.Path)
	n.fresh = n.fresh || root.Fresh
	n.unanchored = union(n.unanchored, builtinRules())
	if direnvUsesNix {
		n.unanchored = union(n.unanchored, direnvNixRules())
	}
	r.addPatterns(n, root.Hide, true)
	r.addPatterns(n, root.Protect, false)
}

// addPatterns adds the user's patterns to the node of a root. Each new rule outranks all earlier rules.
func (r *Rules) addPatterns(n *node, lines []string, hides bool) {
	for _, line := range lines {
		parsed, err := parsePattern(line)
		if err != nil {
			continue
		}

		r.lastRank++
		added := &rule{pattern: parsed, hides: hides, why: whyUser, rank: r.lastRank}
		if parsed.unanchored {
			n.unanchored = append(n.unanchored, added)
		} else {
			n.cursors = append(n.cursors, cursor{rule: added})
		}
	}
}

// ensureNode returns the node of a path. It creates the node and its ancestors if they are missing.
func (r *Rules) ensureNode(path string) *node {
	n := &r.top
	for name := range strings.FieldsFuncSeq(path, isSlash) {
		name = fold(name)
		if n.children == nil {
			n.children = map[string]*node{}
		}
		if n.children[name] == nil {
			n.children[name] = &node{}
		}
		n = n.children[name]
	}
	return n
}

func isSlash(r rune) bool { return r == '/' }

// guardLinkTargets applies the rules for each symlink to the symlink's target. It repeats until nothing changes,
// because the target of one symlink may contain another symlink, which then becomes guarded too.
func (r *Rules) guardLinkTargets(links []Symlink) {
	for {
		changed := false
		for _, link := range links {
			target := r.ensureNode(link.To)
			targetChanged := target.inherit(r.At(link.From, Link))
			changed = changed || targetChanged
		}
		if !changed {
			return
		}
	}
}

// inherit adds the state of a symlink to n, the node of the symlink's target. It reports whether n changed.
func (n *node) inherit(link State) bool {
	before := *n

	n.hidden = n.hidden || link.hidden
	n.gitConfig = n.gitConfig || link.gitConfig
	// A symlink may only add protection to its target, so the "!" patterns are left out.
	guarding := slices.DeleteFunc(slices.Clone(link.cursors), func(c cursor) bool { return c.negated })
	n.cursors = union(n.cursors, guarding)
	if n.why == "" {
		n.why = link.why
	}

	return n.hidden != before.hidden ||
		n.gitConfig != before.gitConfig ||
		n.why != before.why ||
		len(n.cursors) != len(before.cursors)
}

// union returns the elements of a, followed by the elements of b that are not in a. It modifies neither slice, but the
// result may share memory with one of them.
func union[T *rule | cursor](a, b []T) []T {
	if len(a) == 0 {
		return slices.Clip(b)
	}
	for _, element := range b {
		if !slices.Contains(a, element) {
			a = append(slices.Clip(a), element)
		}
	}
	return a
}
