package api

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

const (
	defaultLimit = 50
	maxLimit     = 500
)

// A PageRequest selects a page of a list.
type PageRequest struct {
	Limit  int    `json:"-" query:"limit" doc:"The most items to return: 50 by default, and at most 500."`
	Cursor string `json:"-" query:"cursor" doc:"The next_cursor of the previous page."`
}

// A Page is embedded in every response that may have a next page.
type Page struct {
	// NextCursor is absent from the last page.
	NextCursor string `json:"next_cursor,omitempty"`
}

// Warned is embedded in every response that may have warnings for the user, such as that a sandbox could not be read.
type Warned struct {
	Warnings []string `json:"warnings,omitempty"`
}

// parsePage returns the page's size, and decodes the cursor into position, which must be a pointer. Without a cursor,
// it leaves position unchanged.
func (p PageRequest) parsePage(position any) (limit int, err error) {
	if p.Limit > maxLimit {
		return 0, errkind.BadRequest.Mark(fmt.Errorf("the limit must be at most %d", maxLimit))
	}
	return cmp.Or(p.Limit, defaultLimit), decodeCursor(p.Cursor, position)
}

// CursorAt returns the cursor for a position in a list. In most lists, the position is the number of earlier items.
func CursorAt(position any) string {
	encoded, _ := json.Marshal(position) // A position is made of numbers and strings.
	return base64.RawURLEncoding.EncodeToString(encoded)
}

func decodeCursor(cursor string, position any) error {
	if cursor == "" {
		return nil
	}
	encoded, err := base64.RawURLEncoding.DecodeString(cursor)
	if err != nil || json.Unmarshal(encoded, position) != nil {
		return hint.Wrap(errkind.BadRequest.Mark(errors.New("the cursor is not valid")),
			"pass the next_cursor of an earlier response")
	}
	return nil
}

// pageOf returns the part of a list that a request selects. The part is never nil.
func pageOf[T any](items []T, request PageRequest) ([]T, Page, error) {
	var offset uint32 // unsigned, so that a cursor with a negative offset fails to decode
	limit, err := request.parsePage(&offset)
	if err != nil {
		return nil, Page{}, err
	}
	start := min(int(offset), len(items))
	end := min(start+limit, len(items))
	return append([]T{}, items[start:end]...), pageAfter(end, len(items)), nil
}

// pageAfter returns a Page whose cursor leads to index end in a list of total items. It has no cursor if no items are
// left.
func pageAfter(end, total int) Page {
	if end >= total {
		return Page{}
	}
	return Page{NextCursor: CursorAt(end)}
}
