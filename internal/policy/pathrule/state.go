package pathrule

import (
	"cmp"
	"slices"
	"strings"
)

// A State holds the class of one path, and everything that is needed to classify the paths below it. The zero value
// shares every path.
type State struct {
	// unanchored holds the rules that can start to match at any name below the path.
	unanchored []*rule
	// cursors holds the partial matches that continue below the path.
	cursors []cursor
	// node is nil if no root or finding lies at or below the path.
	node *node
	// git says where the path lies in a git directory, if it lies in one.
	git gitPlace

	// why is the reason for which the path is held, or "". The paths below inherit the reason.
	why    string
	hidden bool
	// unprotected is true if a "!" pattern has taken the path off the list of held files.
	unprotected bool
	// couldRedirect is true for a symlink at, or on the way to, a path that may be held or hidden. Such a symlink is held
	// too. Otherwise the guest could point .config at a shared directory, and so supply the held path .config/git.
	couldRedirect bool
	// gitConfig is true if git may read the path as configuration.
	gitConfig bool
}

// Class returns the path's class.
func (s State) Class() Class {
	switch {
	case s.hidden:
		return Hidden
	case s.Reason() != "":
		return Held
	}
	return Shared
}

// Reason says why the path is held. It returns "" if the path is not held.
func (s State) Reason() string {
	if s.couldRedirect {
		return cmp.Or(s.why, whyLink)
	}
	return s.why
}

// Redacted reports whether the guest may read the host's file only after [Redact] has removed its credentials.
func (s State) Redacted() bool { return s.gitConfig && s.Class() == Held }

// Covered reports whether the path is a [Root] or lies below a root.
func (s State) Covered() bool {
	// Every root adds the built-in rules to unanchored, and the paths below it inherit them. Only the state of a hidden
	// path keeps no rules.
	return s.hidden || len(s.unanchored) > 0
}

// InGit reports whether the path is a git directory or lies below a git directory.
func (s State) InGit() bool { return s.git != outsideGit }

// IsGitDir reports whether the path is a git directory that the host's git uses.
func (s State) IsGitDir() bool { return s.git == gitTop }

// SameRulesBelow reports whether the directories s and other are certain to classify their contents alike, so that any
// relative path has the same class below both directories.
func (s State) SameRulesBelow(other State) bool {
	if s.node != nil || other.node != nil { // Some rules apply only to particular paths there.
		return false
	}
	return s.git == other.git &&
		s.Class() == other.Class() &&
		s.unprotected == other.unprotected &&
		slices.Equal(s.cursors, other.cursors) &&
		slices.Equal(s.unanchored, other.unanchored)
}

// Walk is like [State.Step], but takes a relative path of any number of names. kind is the kind of the last name.
func (s State) Walk(path string, kind Kind) State {
	names := strings.FieldsFunc(path, isSlash)
	for i, name := range names {
		if i < len(names)-1 {
			s = s.Step(name, Directory)
		} else {
			s = s.Step(name, kind)
		}
	}
	return s
}

// Step returns the state of an entry of the directory whose state is s.
func (s State) Step(name string, kind Kind) State {
	noRulesBelow := s.node == nil && len(s.unanchored) == 0
	if s.hidden || noRulesBelow {
		return s
	}

	spelling := name
	name = fold(name)
	matched := s.match(name, kind)
	next := State{
		unanchored:  s.unanchored,
		cursors:     matched.cursors,
		git:         s.git.step(name, kind),
		why:         s.why,
		unprotected: s.unprotected,
	}
	if s.node != nil {
		next.node = s.node.children[name]
	}

	hiddenByRule := matched.hide != nil && !matched.hide.negated
	hiddenByPath := next.node != nil && (next.node.hidden || slices.Contains(next.node.hiddenSpellings, spelling))
	if hiddenByRule || hiddenByPath {
		return State{hidden: true}
	}

	next.classify(name, kind, matched.protect)
	if kind == Link && !next.unprotected {
		// A guarded path may lie at or below the symlink if it has a node, or if a pattern is partly matched there.
		isGuarding := func(c cursor) bool { return !c.negated }
		next.couldRedirect = next.node != nil || slices.ContainsFunc(next.cursors, isGuarding)
	}
	return next
}

// match matches the folded name of an entry against all the rules that apply in the directory s.
func (s *State) match(name string, kind Kind) matchResult {
	var result matchResult
	for _, c := range s.cursors {
		result.advance(c, name, kind)
	}
	for _, r := range s.unanchored {
		if r.appliesIn(s.git) {
			result.advance(cursor{rule: r}, name, kind)
		}
	}
	return result
}

// appliesIn reports whether an unanchored rule applies to the entries of a directory at the given place.
//
// As in gitignore, a pattern is not meant for git's own files: "logs" does not mean .git/logs, and hiding "*.pack" does
// not hide git's packs. So in a git directory, a rule applies only where the guest could exploit its absence.
func (r *rule) appliesIn(place gitPlace) bool {
	switch {
	case place == outsideGit:
		return true
	case place == gitTop:
		return false
	case r.hides:
		// The guest can make any directory look like a repository, and its place is then gitHeld. That must not uncover the
		// directory's hidden files, so the rule still applies there.
		return place == gitHeld
	}
	// A rule that holds files applies, because the guest could create such a file in a shared part of the git directory,
	// and then point a symlink at that part.
	return !r.negated
}

// classify decides whether the path is held. On entry, s holds what the path inherits from its parent. matched is the
// highest-ranking protect rule that matches the path, or nil.
func (s *State) classify(name string, kind Kind, matched *rule) {
	n := s.node
	if n == nil {
		n = &node{}
	}
	s.unanchored = union(s.unanchored, n.unanchored)
	s.cursors = union(s.cursors, n.cursors)

	if n.fresh { // The path is the project's directory, which is not held even inside a held directory.
		s.why = ""
		s.git = outsideGit
		s.unprotected = false
		matched = nil
	}
	if matched != nil && matched.exempts { // The path is .claude/worktrees, which holds checkouts and not settings.
		if kind == Directory && s.why == whyAgent {
			s.why = ""
		}
		matched = nil
	}
	if matched != nil {
		s.applyRule(matched)
	}

	s.git = s.finalGitPlace(n, matched)
	isRepoConfig := s.git == gitHeld && strings.HasPrefix(name, "config") // As in .git/config and .git/config.worktree.
	s.gitConfig = n.gitConfig || isRepoConfig
	s.why = s.finalReason(n, name, kind)
}

// applyRule applies a protect rule that matches the path. It holds the path, or stops holding it if the rule starts
// with "!". A built-in rule does not replace the reason that the path has inherited.
func (s *State) applyRule(matched *rule) {
	isBuiltin := matched.rank == 0
	if isBuiltin && s.why != "" {
		return
	}

	s.unprotected = matched.negated
	if s.unprotected {
		s.why = ""
	} else {
		s.why = matched.why
	}
}

// finalGitPlace returns the path's place in a git directory. It takes into account n, the path's node, and matched, the
// protect rule that matches the path. matched is nil if no rule matches.
func (s *State) finalGitPlace(n *node, matched *rule) gitPlace {
	switch {
	case n.git:
		return gitTop
	case s.git == outsideGit && (s.why == WhyGit || n.why == WhyGit):
		return gitHeld // The path is a repository that is not listed in Findings.Git, so all of it is held.
	case s.git != outsideGit && matched != nil && !matched.negated:
		return gitHeld // A protect rule holds a path that git's layout might otherwise share.
	}
	return s.git
}

// finalReason returns the reason for which the path is held, or "". A path keeps the reason that it has so far, except
// for [WhyGit]. That reason is worked out again for each path, because parts of a git directory are shared.
func (s *State) finalReason(n *node, name string, kind Kind) string {
	hasOtherReason := s.why != "" && s.why != WhyGit
	switch {
	case s.unprotected || hasOtherReason:
		return s.why
	case n.why != "":
		return n.why
	case s.git == gitTop, s.git == gitHeld:
		return WhyGit
	case s.git == outsideGit && name == "head" && kind != Directory:
		// A directory is not a repository without a HEAD, so holding HEAD keeps the guest from creating a repository
		// on the host.
		return WhyGit
	}
	return ""
}
