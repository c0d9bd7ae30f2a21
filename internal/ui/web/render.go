package web

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"io/fs"
	"net/http"
	"net/url"
	"strings"
)

//go:embed templates assets
var files embed.FS

// A page is what a handler wants to show.
type page struct {
	Title string
	// Section is the entry of the navigation that the page belongs to.
	Section string
	// Transcript is the ID of the task whose transcript the page shows, or "". The browser's script uses it to reload the
	// page when this task's transcript grows, and not when another task's does.
	Transcript string
	// RefreshSeconds is how often the page is reloaded even if the API reports no change. 0 means the script's default.
	RefreshSeconds int
	// IsStatic means that the page is reloaded only after the user's own action.
	IsStatic bool

	template string
	data     any
}

// A document is a page with the frame around it.
type document struct {
	page
	// Whole adds the style sheet and the script to the document. It is false when the script itself fetches a page,
	// because the browser has both already.
	Whole bool
	// Token is set in the answer to a login link, for the script to store.
	Token string
	// Waiting counts the entries in the user's inbox.
	Waiting  int
	Warnings []string

	Content template.HTML
	Style   template.CSS
	Script  template.JS
}

// A renderer turns documents into HTML.
type renderer struct {
	templates *template.Template
	// The style and the script are inline. Every request needs the token in a header, which a browser would not send when
	// it fetches a separate file.
	style, script string
	// policy is the content security policy. It permits only that style and that script, and requests to this server.
	policy string
}

func newRenderer() (*renderer, error) {
	templates, err := template.New("").Funcs(templateFuncs()).ParseFS(files, "templates/*.html")
	if err != nil {
		return nil, err
	}
	style, err := concatenate("assets/*.css")
	if err != nil {
		return nil, err
	}
	script, err := concatenate("assets/*.js")
	if err != nil {
		return nil, err
	}

	policy := fmt.Sprintf("default-src 'none'; script-src '%s'; style-src '%s'; connect-src 'self'; img-src data:; "+
		"base-uri 'none'; form-action 'none'; frame-ancestors 'none'", hashSource(script), hashSource(style))
	return &renderer{templates: templates, style: style, script: script, policy: policy}, nil
}

// concatenate joins the embedded files that match a pattern, in the order of their names.
func concatenate(pattern string) (string, error) {
	names, err := fs.Glob(files, pattern)
	if err != nil {
		return "", err
	}
	var joined strings.Builder
	for _, name := range names {
		content, err := files.ReadFile(name)
		if err != nil {
			return "", err
		}
		joined.Write(content)
	}
	return joined.String(), nil
}

func hashSource(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "sha256-" + base64.StdEncoding.EncodeToString(sum[:])
}

func (r *renderer) write(w http.ResponseWriter, status int, doc document) {
	var content bytes.Buffer
	if err := r.templates.ExecuteTemplate(&content, doc.template, doc.data); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	doc.Content = template.HTML(content.String())
	doc.Style = template.CSS(r.style)
	doc.Script = template.JS(r.script)

	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_ = r.templates.ExecuteTemplate(w, "document", doc) // The client may have gone.
}

// A location is the path and the query of the current page.
type location struct {
	path  string
	query url.Values
}

// With returns the page's address with some parameters changed. Its arguments are pairs of a name and a value. An empty
// value removes the parameter.
func (l location) With(pairs ...string) string {
	query := url.Values{}
	for name := range l.query {
		query.Set(name, strings.Join(l.query[name], ","))
	}
	for i := 0; i < len(pairs); i += 2 {
		name, value := pairs[i], pairs[i+1]
		if value == "" {
			query.Del(name)
		} else {
			query.Set(name, value)
		}
	}
	query.Del(tokenParameter) // The token of a login link must not spread to other links.
	return (&url.URL{Path: l.path, RawQuery: query.Encode()}).String()
}

// Path returns the page's address without its query.
func (l location) Path() string { return l.path }
