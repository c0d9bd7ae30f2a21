package pathrule

import "slices"

// A rule is a pattern together with its effect on the paths that it matches.
type rule struct {
	pattern
	// hides is true for a rule that hides paths, and false for a rule that holds them.
	hides bool
	// why is the reason for which the rule holds a path.
	why string
	// exempts is true only for the rule that matches [agentWorktrees]. All of .claude is held, but .claude/worktrees
	// contains ordinary checkouts. The rule exempts that directory, so the paths below it are held only if some other rule
	// matches them.
	exempts bool
	// rank orders the rules: if two rules match, the rule with the higher rank decides. Built-in rules have rank 0.
	rank int
}

// A cursor is a partial match of a rule against a path.
type cursor struct {
	*rule
	// next is the index of the segment that has to match the path's next name.
	next int
}

// A matchResult collects the outcome of matching one more name against a set of cursors.
type matchResult struct {
	// cursors are the partial matches that continue below the name.
	cursors []cursor
	// Of the rules that match completely, hide is the highest-ranking rule that hides paths, and protect is the
	// highest-ranking rule that holds them. Either may be nil.
	hide, protect *rule
}

// advance matches a cursor against a name that has been passed through [fold], and records the outcome in m.
func (m *matchResult) advance(c cursor, name string, kind Kind) {
	current := &c.segments[c.next]
	isAnyDepth := current.glob == anyDepth
	if !isAnyDepth && !current.matches(name) {
		return
	}
	if isAnyDepth {
		m.keep(c) // "**" may match more names.
	}

	isLast := c.next == len(c.segments)-1
	rest := cursor{rule: c.rule, next: c.next + 1}
	switch {
	case isLast:
		m.complete(c.rule, kind)
	case isAnyDepth:
		m.advance(rest, name, kind) // "**" may also match no name at all.
	default:
		m.keep(rest)
	}
}

// complete records that every segment of a rule has matched.
func (m *matchResult) complete(r *rule, kind Kind) {
	// A symlink counts as a directory, because it may point to a directory.
	if r.dirsOnly && kind != Directory && kind != Link {
		return
	}

	best := &m.protect
	if r.hides {
		best = &m.hide
	}
	if *best == nil || (*best).rank < r.rank {
		*best = r
	}
}

// keep records a partial match, unless the same match is already recorded.
func (m *matchResult) keep(c cursor) {
	if !slices.Contains(m.cursors, c) {
		m.cursors = append(m.cursors, c)
	}
}
