package web

import (
	"context"
	"errors"
	"net/http"

	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/ui/api"
	"github.com/vivarium-sandbox/vivarium/internal/ui/httpserver"
)

// A request is one visit of a page.
type request struct {
	session *overview.Session
	here    location
}

// A pageFunc reads what a page shows. The tags of In say where each field comes from; see [api.Bind].
type pageFunc[In any] func(context.Context, request, In) (page, error)

func (s *Server) routePages() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", handle(s, inboxPage))
	mux.Handle("GET /tasks", handle(s, tasksPage))
	mux.Handle("GET /tasks/{task}", handle(s, conversationPage))
	mux.Handle("GET /tasks/{task}/changes", handle(s, changesPage))
	mux.Handle("GET /tasks/{task}/verification", handle(s, verificationPage))
	mux.Handle("GET /tasks/{task}/attempts", handle(s, attemptsPage))
	mux.Handle("GET /sandboxes", handle(s, sandboxesPage))
	mux.Handle("GET /sandboxes/{sandbox}", handle(s, sandboxPage))
	mux.Handle("GET /sandboxes/{sandbox}/network", handle(s, networkPage))
	mux.Handle("GET /sandboxes/{sandbox}/history", handle(s, historyPage))
	mux.Handle("GET /sandboxes/{sandbox}/history/{checkpoint}", handle(s, checkpointPage))
	mux.Handle("GET /sandboxes/{sandbox}/held/{item}", handle(s, heldItemPage))
	mux.Handle("GET /usage", handle(s, usagePage))
	mux.Handle("GET /", handle(s, func(context.Context, request, struct{}) (page, error) {
		return page{}, errkind.NotFound.Mark(errors.New("there is no such page"))
	}))
	return mux
}

// handle returns the handler of a page. If the page cannot be read, the handler shows why.
func handle[In any](s *Server, read pageFunc[In]) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		status := http.StatusOK
		doc, err := readDocument(s.overview, r, read)
		if err != nil {
			failure := api.NewError(err, r.Method)
			doc.page = page{Title: "This page cannot be shown", template: "failure", data: failure}
			status = failure.Status()
		}

		// The request is authenticated already. If its header lacks the token, it must have come from a login link.
		isLogin := !httpserver.Matches(httpserver.BearerToken(r), s.token)
		if isLogin {
			doc.Whole = true
			doc.Token = s.token
		}
		s.renderer.write(w, status, doc)
	}
}

// readDocument reads a page, and the data for the frame around it. If only the page fails, the frame's data is returned
// with the error, so that the error page has it too.
func readDocument[In any](o *overview.Overview, r *http.Request, read pageFunc[In]) (doc document, err error) {
	var in In
	if err := api.Bind(r, &in); err != nil {
		return doc, err
	}
	session, err := o.Open()
	if err != nil {
		return doc, err
	}
	defer session.Close()

	doc.page, err = read(r.Context(), request{session: session, here: location{r.URL.Path, r.URL.Query()}}, in)
	doc.Waiting = session.CountWaiting(r.Context())
	doc.Warnings = session.Warnings()
	return doc, err
}
