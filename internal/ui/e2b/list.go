package e2b

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

const nextTokenHeader = "X-Next-Token"

// A listQuery selects a page of sandboxes.
type listQuery struct {
	metadata     map[string]string
	states       []string
	template     string
	startedAfter time.Time
	isAscending  bool
	limit        int
	// after is the sort key of the previous page's last sandbox, or "" on the first page. See [positionOf].
	after string
}

func parseListQuery(query url.Values) (listQuery, error) {
	q := listQuery{
		template:    query.Get("template"),
		isAscending: query.Get("order") == "asc",
		after:       query.Get("nextToken"),
	}
	// The parameter "state" may be repeated, and each value may be a comma-separated list.
	isComma := func(r rune) bool { return r == ',' }
	q.states = strings.FieldsFunc(strings.Join(query["state"], ","), isComma)

	var err error
	q.limit, err = strconv.Atoi(cmp.Or(query.Get("limit"), "100"))
	if err != nil || q.limit < 1 {
		return q, badRequest("the limit must be a positive number")
	}
	if written := query.Get("startedAfter"); written != "" {
		q.startedAfter, err = time.Parse(time.RFC3339Nano, written)
		if err != nil {
			return q, badRequest("startedAfter is not a time: %w", err)
		}
	}
	q.metadata, err = parseMetadata(query.Get("metadata"))
	return q, err
}

// parseMetadata parses the parameter "metadata", whose value is itself a query string. The SDKs escape the keys and
// values in that string twice.
func parseMetadata(written string) (map[string]string, error) {
	pairs, err := url.ParseQuery(written)
	if err != nil {
		return nil, badRequest("the metadata is not a query string: %w", err)
	}
	metadata := map[string]string{}
	for escapedKey := range pairs {
		key, keyErr := url.PathUnescape(escapedKey)
		value, valueErr := url.PathUnescape(pairs.Get(escapedKey))
		if keyErr != nil || valueErr != nil {
			return nil, badRequest("the metadata %q is not escaped correctly", escapedKey)
		}
		metadata[key] = value
	}
	return metadata, nil
}

// positionOf returns a sandbox's sort key. The key of a page's last sandbox is also the token for the next page. The
// token is only compared with other keys, so it keeps working after its sandbox has ended.
func positionOf(info sandboxInfo) string {
	return fmt.Sprintf("%016d-%s", info.StartedAt.UnixMilli(), info.SandboxID)
}

func (q listQuery) selects(info sandboxInfo) bool {
	for key, wanted := range q.metadata {
		if value, exists := info.Metadata[key]; !exists || value != wanted {
			return false
		}
	}
	return !q.isOnEarlierPage(info) &&
		(len(q.states) == 0 || slices.Contains(q.states, info.State)) &&
		(q.template == "" || q.template == info.TemplateID) &&
		!info.StartedAt.Before(q.startedAfter)
}

func (q listQuery) isOnEarlierPage(info sandboxInfo) bool {
	switch {
	case q.after == "":
		return false
	case q.isAscending:
		return positionOf(info) <= q.after
	}
	return positionOf(info) >= q.after
}

func (s *Server) list(w http.ResponseWriter, r *http.Request) error {
	query, err := parseListQuery(r.URL.Query())
	if err != nil {
		return err
	}
	listed := []sandboxInfo{}
	for _, sandbox := range s.manager.List() {
		if info := describe(r, sandbox); query.selects(info) {
			info.EnvdAccessToken, info.TrafficAccessToken = "", ""
			listed = append(listed, info)
		}
	}
	if !query.isAscending { // The manager lists the oldest sandbox first.
		slices.Reverse(listed)
	}
	if len(listed) > query.limit {
		listed = listed[:query.limit]
		w.Header().Set(nextTokenHeader, positionOf(listed[query.limit-1]))
	}
	writeJSON(w, http.StatusOK, listed)
	return nil
}
