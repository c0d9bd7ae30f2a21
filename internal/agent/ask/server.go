// Package ask lets a task's agent ask the user a question and wait for the answer.
//
// An agent asks either with a plain HTTP request, or by calling the tool "ask" of an MCP server.
// Every request comes from the guest, so sizes and numbers of requests are limited.
package ask

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
)

const (
	// maxQuestionSize is the size of the largest question, in bytes.
	maxQuestionSize = 64 << 10
	// maxPendingQuestions is how many unanswered questions a task may have.
	maxPendingQuestions = 8
)

// A Func puts a question to the user, and waits for the answer.
type Func func(ctx context.Context, question string) (string, error)

// A Server takes the questions of running tasks. Each task identifies itself with a token, which allows nothing but
// asking questions. The zero Server is ready to use.
type Server struct {
	// sessions maps each valid token to its *session.
	sessions sync.Map
}

// A session is the state of one registered task.
type session struct {
	// ctx is cancelled when the task may no longer ask questions.
	ctx     context.Context
	askUser Func
	// pending is a semaphore that limits the unanswered questions. Each of them takes one slot.
	pending chan struct{}
	// asking is a lock that is held while the user is being asked a question. Unlike a mutex, it can be used in a select.
	asking chan struct{}
	// mcpConnections counts the task's connections to the MCP server.
	mcpConnections atomic.Int64
}

// Register returns a new token that is valid until ctx is cancelled.
// The questions that are asked with the token are passed to askUser, one at a time.
func (s *Server) Register(ctx context.Context, askUser Func) string {
	token := rand.Text()
	s.sessions.Store(token, &session{
		ctx:     ctx,
		askUser: askUser,
		pending: make(chan struct{}, maxPendingQuestions),
		asking:  make(chan struct{}, 1),
	})
	context.AfterFunc(ctx, func() { s.sessions.Delete(token) })
	return token
}

// ServeQuestion handles a request whose body is a question. It responds with the answer, once there is an answer.
func (s *Server) ServeQuestion(w http.ResponseWriter, r *http.Request) {
	session := s.authenticate(w, r)
	if session == nil {
		return
	}

	// The extra byte lets session.ask see that a question is too long.
	question, err := io.ReadAll(io.LimitReader(r.Body, maxQuestionSize+1))
	if err != nil {
		http.Error(w, "reading the question: "+err.Error(), http.StatusBadRequest)
		return
	}
	answer, err := session.ask(r.Context(), string(question))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	_, _ = io.WriteString(w, answer+"\n")
}

// authenticate returns the session of a request's token. If the token is not valid, authenticate refuses the
// request and returns nil.
func (s *Server) authenticate(w http.ResponseWriter, r *http.Request) *session {
	token := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	value, ok := s.sessions.Load(token)
	if !ok {
		http.Error(w, "only a running task can ask a question", http.StatusForbidden)
		return nil
	}
	return value.(*session)
}

// ask waits until the task's earlier questions are answered, and then asks the user.
// It gives up when ctx or the session's own context is cancelled.
func (s *session) ask(ctx context.Context, question string) (string, error) {
	question = strings.TrimSpace(question)
	if question == "" || len(question) > maxQuestionSize {
		return "", errors.New("give a question, of at most 64 KiB")
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stop := context.AfterFunc(s.ctx, cancel)
	defer stop()

	select {
	case s.pending <- struct{}{}:
		defer func() { <-s.pending }()
	default:
		return "", errors.New("too many questions are open")
	}

	select {
	case s.asking <- struct{}{}:
		defer func() { <-s.asking }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	return s.askUser(ctx, question)
}
