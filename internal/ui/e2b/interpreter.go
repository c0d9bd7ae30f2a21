package e2b

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/vivarium-sandbox/vivarium/internal/control/ondemand"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
)

// This file has the code interpreter's protocol. Code runs in a context, which is a Jupyter kernel with its state.

const defaultLanguage = "python"

func routeInterpreter() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /execute", handler(execute))
	mux.Handle("GET /contexts", handler(listContexts))
	mux.Handle("POST /contexts", handler(createContext))
	mux.Handle("POST /contexts/{id}/restart", handler(restartContext))
	mux.Handle("DELETE /contexts/{id}", handler(removeContext))
	mux.Handle("/", handler(refuseUnknownCall))
	return mux
}

// A codeContext owns one kernel. It starts the kernel on first use, and starts a new one if that kernel has died.
type codeContext struct {
	ID       string `json:"id"`
	Language string `json:"language"`
	Cwd      string `json:"cwd"`
	// isDefault means that a request in this language uses this context if the request has no context ID.
	isDefault bool

	mu     sync.Mutex
	kernel *ondemand.Kernel
}

func newCodeContext(language, cwd string) *codeContext {
	return &codeContext{
		ID: strings.ToLower(rand.Text()), Language: normalizeLanguage(language), Cwd: cmp.Or(cwd, ondemand.HomeDir),
	}
}

func normalizeLanguage(language string) string {
	fullNames := map[string]string{"js": "javascript", "ts": "typescript"}
	language = strings.ToLower(strings.TrimSpace(language))
	return cmp.Or(fullNames[language], language, defaultLanguage)
}

// start returns the context's kernel, and starts it if it is not running. The start goes on even if the client
// disconnects, so that the next request finds the kernel ready.
func (c *codeContext) start(s *session) (*ondemand.Kernel, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.kernel != nil {
		return c.kernel, nil
	}
	dir := c.Cwd
	if dir == ondemand.HomeDir {
		dir = "" // This selects the user's real home directory, which depends on the template.
	}
	var err error
	c.kernel, err = s.StartKernel(c.Language, dir)
	return c.kernel, err
}

// stop ends the context's kernel, if it has one.
func (c *codeContext) stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.kernel != nil {
		c.kernel.Stop()
		c.kernel = nil
	}
}

// discard cleans up after a kernel that has died. It does nothing if another request has replaced that kernel already.
func (c *codeContext) discard(dead *ondemand.Kernel) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.kernel == dead {
		c.kernel.Stop()
		c.kernel = nil
	}
}

// A contextTable holds a sandbox's contexts. Python's default context comes first, and then the others by age.
type contextTable struct {
	mu  sync.Mutex
	all []*codeContext
}

// defaultFor returns the default context of a language, and adds it to the table if it is missing.
func (t *contextTable) defaultFor(language string) *codeContext {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.all {
		if c.isDefault && c.Language == normalizeLanguage(language) {
			return c
		}
	}
	created := newCodeContext(language, "")
	created.isDefault = true
	position := len(t.all)
	if created.Language == defaultLanguage {
		position = 0
	}
	t.all = slices.Insert(t.all, position, created)
	return created
}

func (t *contextTable) list() []*codeContext {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.all)
}

func (t *contextTable) find(id string) (*codeContext, error) {
	for _, c := range t.list() {
		if c.ID == id {
			return c, nil
		}
	}
	return nil, errkind.NotFound.Mark(fmt.Errorf("there is no context %q", id))
}

func (t *contextTable) add(c *codeContext) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.all = append(t.all, c)
}

func (t *contextTable) remove(c *codeContext) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.all = slices.DeleteFunc(t.all, func(other *codeContext) bool { return other == c })
}

func listContexts(w http.ResponseWriter, r *http.Request) error {
	contexts := &sessionOf(r.Context()).contexts
	// E2B always lists these two contexts, so add them if they are missing. That does not start their kernels.
	contexts.defaultFor(defaultLanguage)
	contexts.defaultFor("javascript")
	writeJSON(w, http.StatusOK, contexts.list())
	return nil
}

func createContext(w http.ResponseWriter, r *http.Request) error {
	var request struct{ Language, Cwd string }
	if err := readJSON(r, &request); err != nil {
		return err
	}
	s := sessionOf(r.Context())
	created := newCodeContext(request.Language, request.Cwd)
	if _, err := created.start(s); err != nil {
		return err
	}
	s.contexts.add(created)
	writeJSON(w, http.StatusOK, created)
	return nil
}

func restartContext(_ http.ResponseWriter, r *http.Request) error {
	s := sessionOf(r.Context())
	c, err := s.contexts.find(r.PathValue("id"))
	if err != nil {
		return err
	}
	c.stop()
	_, err = c.start(s)
	return err
}

func removeContext(_ http.ResponseWriter, r *http.Request) error {
	s := sessionOf(r.Context())
	c, err := s.contexts.find(r.PathValue("id"))
	if err != nil {
		return err
	}
	s.contexts.remove(c)
	c.stop()
	return nil
}

type executeRequest struct {
	Code      string            `json:"code"`
	ContextID string            `json:"context_id"`
	Language  string            `json:"language"`
	EnvVars   map[string]string `json:"env_vars"`
}

func (e executeRequest) findContext(s *session) (*codeContext, error) {
	if e.ContextID == "" {
		return s.contexts.defaultFor(e.Language), nil
	}
	return s.contexts.find(e.ContextID)
}

// execute runs code, and streams a line of JSON for each of its outputs.
func execute(w http.ResponseWriter, r *http.Request) error {
	var request executeRequest
	if err := readJSON(r, &request); err != nil {
		return err
	}
	s := sessionOf(r.Context())
	c, err := request.findContext(s)
	if err != nil {
		return err
	}
	kernel, err := c.start(s)
	abortIfGone(s)
	if err != nil {
		return err
	}

	send := func(line output) {
		_ = json.NewEncoder(w).Encode(line) // If the client has gone, the request's context interrupts the code.
		_ = http.NewResponseController(w).Flush()
	}
	err = kernel.Run(r.Context(), request.Code, request.EnvVars, func(message ondemand.KernelMessage) {
		if line := translateMessage(message); line != nil {
			send(line)
		}
	})
	abortIfGone(s)
	// The response may have begun, so an error cannot be returned any more. A dead kernel is reported as one more output.
	if errors.Is(err, ondemand.ErrKernelEnded) {
		c.discard(kernel)
		send(errorOutput("KernelDied", err.Error()+"; the next cell starts a new kernel, without the old state", ""))
	}
	return nil
}

// abortIfGone drops the client's connection if the sandbox has ended. An SDK then asks whether the sandbox still runs,
// and raises the right exception.
func abortIfGone(s *session) {
	if s.Context().Err() != nil {
		panic(http.ErrAbortHandler)
	}
}
