package api

import (
	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
)

// A DiffRequest selects a page of a diff. Its limit counts files.
type DiffRequest struct {
	PageRequest
	Contains string `json:"-" query:"contains" doc:"Select only the files whose names contain this text."`
	File     string `json:"-" query:"file" doc:"Select only the file with this id, and up to 4 MiB of its patch."`
}

// A Diff is a page of changed files. Without the parameter "file", each file's patch is clipped at 32 KiB.
type Diff struct {
	overview.Diff
	// Offset counts the selected files on earlier pages.
	Offset int `json:"offset"`
	Page
}

// readDiff calls read for the page of a diff that a request selects, and adds the cursor of the next page.
func readDiff(in DiffRequest, read func(overview.DiffRequest) (overview.Diff, error)) (Diff, error) {
	var offset uint32
	limit, err := in.parsePage(&offset)
	if err != nil {
		return Diff{}, err
	}
	request := overview.DiffRequest{Offset: int(offset), Limit: limit, Contains: in.Contains, File: in.File}
	diff, err := read(request)
	return Diff{Diff: diff, Offset: request.Offset, Page: pageAfter(request.Offset+limit, diff.Total)}, err
}
