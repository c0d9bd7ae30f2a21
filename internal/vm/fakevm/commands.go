package fakevm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// Command is the only command that a fake guest interprets. Its arguments are a script. Without arguments it reads the
// script from standard input, so a test can configure it as an agent, and pass scripts as prompts.
//
// A script is a list of these statements, separated by semicolons or line breaks:
//
//	echo TEXT    print a line
//	warn TEXT    print a line to standard error
//	cat          copy standard input to standard output
//	env NAME     print the value of a variable
//	pwd          print the working directory that the host prefers
//	ask TEXT     ask the user a question, as a task does, and print the answer
//	wait         wait for a signal, and exit as a process that the signal has killed
//	exit N       exit with a status
//	hang         make the whole guest stop answering, and wait
//	crash        close the guest's control channel, and wait
const Command = "fake"

// A process is one running script.
type process struct {
	guest   *guest
	session *proto.Session
	request *proto.Exec
	stdio   proto.Stdio
}

// A signalError is the cause with which a signal cancels a process.
type signalError syscall.Signal

func (s signalError) Error() string { return syscall.Signal(s).String() }

// exec runs a command and returns its exit status.
func (g *guest) exec(ctx context.Context, session *proto.Session, request *proto.Exec, stdio proto.Stdio) int {
	if len(request.Args) == 0 || request.Args[0] != Command {
		_, _ = io.Copy(io.Discard, stdio.Stdin)
		return 0
	}
	script := strings.Join(request.Args[1:], " ")
	if script == "" {
		input, _ := io.ReadAll(stdio.Stdin)
		script = string(input)
	}

	ctx, stop := g.withSignals(ctx, request.Jail, stdio.Signals)
	defer stop()
	p := process{guest: g, session: session, request: request, stdio: stdio}
	for statement := range strings.FieldsFuncSeq(script, func(r rune) bool { return r == ';' || r == '\n' }) {
		verb, argument, _ := strings.Cut(strings.TrimSpace(statement), " ")
		if verb == "exit" {
			status, _ := strconv.Atoi(argument)
			return status
		}
		err := p.run(ctx, verb, argument)
		if sig, killed := errors.AsType[signalError](context.Cause(ctx)); killed {
			return 128 + int(sig)
		}
		if err != nil {
			_, _ = fmt.Fprintln(stdio.Stderr, "fake:", err)
			return 1
		}
	}
	return 0
}

// withSignals returns a context that is cancelled when the command gets its first signal, either from the host on
// fromCaller or from [guest.signal].
func (g *guest) withSignals(
	ctx context.Context,
	jail string,
	fromCaller <-chan syscall.Signal,
) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	fromGuest := make(chan syscall.Signal, 1)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.running[fromGuest] = jail

	go func() {
		select {
		case sig := <-fromCaller:
			cancel(signalError(sig))
		case sig := <-fromGuest:
			cancel(signalError(sig))
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

func (p process) run(ctx context.Context, verb, argument string) error {
	var err error
	switch verb {
	case "echo":
		_, err = fmt.Fprintln(p.stdio.Stdout, argument)
	case "warn":
		_, err = fmt.Fprintln(p.stdio.Stderr, argument)
	case "cat":
		_, err = io.Copy(p.stdio.Stdout, p.stdio.Stdin)
	case "env":
		_, err = fmt.Fprintln(p.stdio.Stdout, p.getenv(argument))
	case "pwd":
		dir := proto.HomeDir
		if len(p.request.Dirs) > 0 {
			dir = p.request.Dirs[0]
		}
		_, err = fmt.Fprintln(p.stdio.Stdout, dir)
	case "ask":
		err = p.ask(ctx, argument)
	case "hang":
		p.guest.hung.Store(true)
		<-ctx.Done()
	case "crash":
		_ = p.guest.guestEnd.Close()
		<-ctx.Done()
	case "wait":
		<-ctx.Done()
	default:
		err = fmt.Errorf("unknown statement %q", verb)
	}
	return err
}

// getenv returns the last value of a variable, as the real supervisor would.
func (p process) getenv(name string) string {
	for _, entry := range slices.Backward(p.request.Env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// ask makes the same request of the host as the guest's vivarium-ask command.
func (p process) ask(ctx context.Context, question string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://host/ask", strings.NewReader(question))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+p.getenv(proto.AskVariable))
	transport := &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return p.session.Dial() },
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.Copy(p.stdio.Stdout, response.Body)
	return err
}
