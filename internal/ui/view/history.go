package view

import "github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"

// History is the result of `vivarium history`.
type History struct{ checkpoint.Listing }

// Checkpoint is the result of `vivarium checkpoint`.
type Checkpoint struct {
	ID   int64  `json:"id"`
	Name string `json:"name"`
}

// Undo is the result of `vivarium undo` and of `vivarium redo`.
type Undo struct{ checkpoint.Result }

// DiffSince is the result of `vivarium diff --since`.
type DiffSince struct{ checkpoint.Diff }
