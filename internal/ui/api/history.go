package api

import (
	"context"
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/control/project"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// History is a page of what `vivarium history --json` prints.
type History struct {
	view.History
	Page
}

// ListCheckpoints returns a page of a sandbox's undo history.
func ListCheckpoints(ctx context.Context, s *overview.Session, in SandboxPageRequest) (History, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return History{}, err
	}
	var history History
	history.Listing, err = sandbox.Dir.History().List(ctx)
	if err != nil {
		return History{}, err
	}
	history.Checkpoints, history.Page, err = pageOf(history.Checkpoints, in.PageRequest)
	return history, err
}

// A CheckpointRef names a checkpoint in a path.
type CheckpointRef struct {
	SandboxRef
	Checkpoint string `json:"-" path:"checkpoint" doc:"The checkpoint's id or name."`
}

// A CheckpointDiffRequest selects a page of the changes since a checkpoint.
type CheckpointDiffRequest struct {
	CheckpointRef
	DiffRequest
}

// GetCheckpointDiff returns a page of what the guest has changed since a checkpoint.
func GetCheckpointDiff(ctx context.Context, s *overview.Session, in CheckpointDiffRequest) (Diff, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Diff{}, err
	}
	return readDiff(in.DiffRequest, func(request overview.DiffRequest) (overview.Diff, error) {
		return sandbox.DiffSince(ctx, in.Checkpoint, request)
	})
}

type undoRequest struct {
	CheckpointRef
	Force bool `json:"force,omitempty" jsonschema:"Also replace files with newer changes, which stay in the history."`
}

type redoRequest struct {
	SandboxRef
	Force bool `json:"force,omitempty" jsonschema:"Also replace files with newer changes, which stay in the history."`
}

// Restored is what `vivarium undo --json` prints.
type Restored struct {
	view.Undo
	Warned
}

func undo(ctx context.Context, s *overview.Session, in undoRequest) (Restored, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Restored{}, err
	}
	sandbox.Project.ResumeUndo(sandbox.Dir) // First finish any earlier undo that was interrupted.
	opts := project.UndoOptions{To: in.Checkpoint, Force: in.Force}
	return describeRestore(sandbox.Project.Undo(ctx, sandbox.Dir, opts))
}

func redo(ctx context.Context, s *overview.Session, in redoRequest) (Restored, error) {
	sandbox, err := s.Find(in.Sandbox)
	if err != nil {
		return Restored{}, err
	}
	sandbox.Project.ResumeUndo(sandbox.Dir) // First finish any earlier undo that was interrupted.
	return describeRestore(sandbox.Project.Redo(ctx, sandbox.Dir, project.UndoOptions{Force: in.Force}))
}

// describeRestore turns the outcome of an undo or a redo into a response. It adds any conflicting paths to the error,
// and lists any skipped paths in a warning.
func describeRestore(result checkpoint.Result, err error) (Restored, error) {
	if errors.Is(err, checkpoint.ErrConflict) {
		return Restored{}, fmt.Errorf("%w:%s", err, listProblems(result.Conflicts))
	}
	if err != nil {
		return Restored{}, err
	}
	restored := Restored{Undo: view.Undo{Result: result}}
	if len(result.Skipped) > 0 {
		restored.Warnings = []string{"these paths cannot be restored:" + listProblems(result.Skipped)}
	}
	return restored, nil
}

// listProblems returns the first few problems, each after a line break.
func listProblems(problems []checkpoint.Problem) string {
	const maxLines = 10
	list := ""
	for _, problem := range problems[:min(len(problems), maxLines)] {
		list += "\n" + termtext.Line(problem.Path) + ": " + problem.Why
	}
	if len(problems) > maxLines {
		list += fmt.Sprintf("\nand %d more", len(problems)-maxLines)
	}
	return list
}
