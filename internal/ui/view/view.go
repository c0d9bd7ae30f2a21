// Package view owns the results that vivarium gives to other software: what a command prints with --json, and what
// an MCP tool returns. It also has the functions that build those results, and the wording that the command line and
// the dashboard share. It prints nothing.
//
// Scripts rely on the JSON keys, so a key may be added but never renamed, removed or given another type.
// testdata/released/json.txt lists the keys that have been released.
package view

// A Result is the whole JSON output of a command. Only this package's types are Results, so that a command cannot
// turn an internal type into a public format by accident.
type Result interface{ result() }

func (Apply) result()          {}
func (Checkpoint) result()     {}
func (DiffSince) result()      {}
func (History) result()        {}
func (Undo) result()           {}
func (Diff) result()           {}
func (Doctor) result()         {}
func (Forward) result()        {}
func (Pending) result()        {}
func (Landed) result()         {}
func (PullRequest) result()    {}
func (TaskComparison) result() {}
func (GC) result()             {}
func (Net) result()            {}
func (Plan) result()           {}
func (Pull) result()           {}
func (Status) result()         {}
func (Task) result()           {}
func (TaskDetails) result()    {}
func (TaskList) result()       {}
func (Usage) result()          {}
func (Validate) result()       {}
func (Version) result()        {}

// nonNil turns a nil slice into an empty slice, which JSON shows as [] and not as null.
func nonNil[T any](items []T) []T {
	if items == nil {
		return []T{}
	}
	return items
}
