// Package api owns the HTTP API under /api/v1. routes.go lists the operations, and the OpenAPI document is made from
// that list. Each operation is a function. The dashboard's pages call the exported operations directly.
//
// Programs rely on the paths, the JSON keys and the error codes, so they may be added to but never changed.
package api

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/ui/httpserver"
)

// Prefix starts the path of every operation.
const Prefix = "/api/v1"

// An operation is one method on one path.
type operation struct {
	id, method, path, summary string
	input, output             reflect.Type
	// contentType is the type of a successful response.
	contentType string
	serve       func(*overview.Overview, http.ResponseWriter, *http.Request)
}

// A Func carries out an operation. In is a struct whose tags say where in the request each field comes from; see
// [Bind]. If the Func returns an error, the API sends only that error.
type Func[In, Out any] func(context.Context, *overview.Session, In) (Out, error)

// define returns an operation that answers with JSON. route is the method and the path, without [Prefix].
func define[In, Out any](id, route string, do Func[In, Out], summary string) operation {
	method, path, _ := strings.Cut(route, " ")
	serve := func(o *overview.Overview, w http.ResponseWriter, r *http.Request) {
		out, err := call(o, r, do)
		if err != nil {
			WriteError(w, NewError(err, r.Method))
			return
		}
		writeJSON(w, http.StatusOK, out)
	}
	return operation{
		id: id, method: method, path: path, summary: summary,
		input: reflect.TypeFor[In](), output: reflect.TypeFor[Out](), contentType: jsonType, serve: serve,
	}
}

// call binds a request to an operation's input, and runs the operation in a new session.
func call[In, Out any](o *overview.Overview, r *http.Request, do Func[In, Out]) (out Out, err error) {
	var in In
	if err := Bind(r, &in); err != nil {
		return out, err
	}
	session, err := o.Open()
	if err != nil {
		return out, err
	}
	defer session.Close()

	if r.Method == http.MethodPost { // A POST changes something, and must finish even if the client disconnects.
		return do(httpserver.Lifetime(r), session, in)
	}
	return do(r.Context(), session, in)
}

// NewHandler returns the handler for every path that starts with [Prefix]. It does not check the token.
func NewHandler(o *overview.Overview) http.Handler {
	mux := http.NewServeMux()
	// Methods are matched here and not by the mux, so that a wrong method gets an error in the API's JSON form.
	byPath := map[string]map[string]operation{}
	for _, op := range operations() {
		if byPath[op.path] == nil {
			byPath[op.path] = map[string]operation{}
		}
		byPath[op.path][op.method] = op
	}
	for path, byMethod := range byPath {
		mux.HandleFunc(Prefix+path, func(w http.ResponseWriter, r *http.Request) {
			if op, ok := byMethod[r.Method]; ok {
				op.serve(o, w, r)
				return
			}
			for method := range byMethod {
				w.Header().Add("Allow", method)
			}
			WriteError(w, Error{Code: CodeWrongMethod, Message: fmt.Sprintf("%s does not take %s", r.URL.Path, r.Method)})
		})
	}
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		err := errkind.NotFound.Mark(fmt.Errorf("the API has no path %s", r.URL.Path))
		WriteError(w, NewError(hint.Wrap(err, Prefix+"/openapi.json lists the paths"), r.Method))
	})
	return mux
}

const jsonType = "application/json"

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", jsonType)
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // The client may have gone.
}
