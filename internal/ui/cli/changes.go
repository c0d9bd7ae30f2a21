package cli

import (
	"fmt"
	"iter"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/clone"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/quarantine"
)

// This file formats lists of the files that a guest has changed.

var statusLetters = map[git.Status]string{git.Added: "A", git.Modified: "M", git.Deleted: "D"}

// formatChanges returns an indented line for each file that has changed in a clone.
func formatChanges(changes []clone.Change) string {
	var out strings.Builder
	for _, change := range changes {
		out.WriteString("  " + statusLetters[change.Status] + " " + displayPath(change.Path))
		if change.Branch != "" {
			out.WriteString(" (on " + termtext.Line(change.Branch) + ")")
		}
		if change.Why != "" { // Why is the reason that the file is protected.
			out.WriteString("  ! could run on the host: " + change.Why)
		}
		out.WriteString("\n")
	}
	return out.String()
}

func warnOfProtectedChanges(changes []clone.Change) {
	progress("warning: read these before you check the work out:\n" + strings.TrimSuffix(formatChanges(changes), "\n"))
}

// formatHeld lists the held files and the flagged commits. It returns "" if there are none.
func formatHeld(held project.Waiting) string {
	var out strings.Builder
	if len(held.Files) > 0 {
		out.WriteString("Held, for `vivarium accept` or `vivarium reject`:\n")
	}
	for name, change := range groupByDirectory(held.Files) {
		fmt.Fprintf(&out, "  %s %s  (%s)", statusLetters[change.Status], name, change.Why)
		if change.Overtaken {
			out.WriteString("  ! yours has changed since")
		}
		out.WriteString("\n")
	}

	if len(held.Commits) > 0 {
		out.WriteString("Commits that would bring held files to your next checkout:\n")
	}
	for _, commit := range held.Commits {
		fmt.Fprintf(&out, "  %s\n", termtext.Line(strings.TrimSpace(shortCommit(commit.ID)+" "+commit.Subject)))
		for _, path := range commit.Paths {
			fmt.Fprintf(&out, "    %s\n", displayPath(commit.Repository+"/"+path))
		}
	}
	return out.String()
}

// groupByDirectory yields each change with a name to print. The files of a new or deleted directory are consecutive,
// and have that directory as their Group. They are yielded as one entry: a name such as "dir/, 3 files", with the first
// file's change.
func groupByDirectory(changes []quarantine.Change) iter.Seq2[string, quarantine.Change] {
	return func(yield func(string, quarantine.Change) bool) {
		for rest := changes; len(rest) > 0; {
			first := rest[0]
			count := 1 // the number of consecutive changes in first's group
			for first.Group != "" && count < len(rest) && rest[count].Group == first.Group {
				count++
			}

			name := displayPath(first.Path)
			if count > 1 {
				name = fmt.Sprintf("%s/, %d files", displayPath(first.Group), count)
			}
			if !yield(name, first) {
				return
			}
			rest = rest[count:]
		}
	}
}
