package term

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
	"github.com/vivarium-sandbox/vivarium/runner"
)

var defaultSize = runner.WindowSize{Rows: 24, Columns: 80}

// A fakeViewer is a user's terminal that is attached to a Terminal.
type fakeViewer struct {
	keyboard *io.PipeWriter
	signals  chan syscall.Signal
	resizes  chan runner.WindowSize
	// hang, if it is not nil, blocks all output until it is closed.
	hang chan struct{}

	// The fields below may be read once done is closed.
	done   chan struct{}
	output strings.Builder
	status int
	err    error
}

func (v *fakeViewer) Write(p []byte) (int, error) {
	if v.hang != nil {
		<-v.hang
	}
	return v.output.Write(p)
}

// attach attaches the viewer, and returns once the viewer is idle. It must be called in a synctest bubble.
func (v *fakeViewer) attach(t *testing.T, terminal *Terminal, start func()) {
	stdin, keyboard := io.Pipe()
	t.Cleanup(func() { _ = keyboard.Close() })
	v.keyboard = keyboard
	v.signals = make(chan syscall.Signal)
	v.resizes = make(chan runner.WindowSize)
	v.done = make(chan struct{})

	go func() {
		defer close(v.done)
		stdio := runner.Stdio{Stdin: stdin, Stdout: v, Signals: v.signals, Resizes: v.resizes}
		v.status, v.err = terminal.Attach(t.Context(), defaultSize, stdio, start)
	}()
	synctest.Wait()
}

func attachViewer(t *testing.T, terminal *Terminal) *fakeViewer {
	v := &fakeViewer{}
	v.attach(t, terminal, func() {})
	return v
}

// wait waits for Attach to return, and returns all that the viewer was shown.
func (v *fakeViewer) wait() string {
	<-v.done
	return v.output.String()
}

// agentPrints writes output as the agent would, and returns once any viewer has taken the output.
func agentPrints(terminal *Terminal, output string) {
	_, _ = io.WriteString(terminal.Stdio(terminal.Context()).Stdout, output)
	synctest.Wait()
}

func notice(cause error) string { return "\r\n" + cause.Error() + "\r\n" }

func TestAViewerGetsAllOutputAndTheExitStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		terminal := New(defaultSize)
		failure := errors.New("the agent failed")
		var v fakeViewer
		v.attach(t, terminal, func() {
			_, _ = io.WriteString(terminal, "\x1b[?25lhello")
			terminal.Finish(3, failure)
		})

		testenv.Equal(t, v.wait(), "\x1b[?25lhello\x1b[?25h")
		if v.status != 3 || !errors.Is(v.err, failure) {
			t.Errorf("Attach returned %d and %v", v.status, v.err)
		}
	})
}

func TestTheDetachKeyLeavesTheAgentRunning(t *testing.T) {
	for _, key := range []string{"\x1d", "\x1b[93;5u", "\x1b[93;69:1u", "\x1b[27;5;93~"} {
		synctest.Test(t, func(t *testing.T) {
			terminal := New(defaultSize)
			typed := make(chan []byte)
			go func() {
				keys, _ := io.ReadAll(terminal.Stdio(terminal.Context()).Stdin)
				typed <- keys
			}()
			v := attachViewer(t, terminal)
			agentPrints(terminal, "\x1b[?1049h")

			_, err := io.WriteString(v.keyboard, "before"+key+"after")
			testenv.Must(t, err)
			testenv.Equal(t, v.wait(), "\x1b[?1049h\x1b[?1049l"+notice(errDetached))
			testenv.Must(t, terminal.Context().Err())

			terminal.Finish(0, nil)
			testenv.Equal(t, string(<-typed), "before")
		})
	}
}

func TestAHangupDetachesTheViewer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		terminal := New(defaultSize)
		v := attachViewer(t, terminal)

		v.signals <- syscall.SIGUSR1
		agentPrints(terminal, "still attached")
		v.signals <- syscall.SIGHUP
		testenv.Equal(t, v.wait(), "still attached"+notice(errDetached))
		testenv.Must(t, terminal.Context().Err())
	})
}

func TestASecondViewerTakesOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		terminal := New(defaultSize)
		first := attachViewer(t, terminal)
		agentPrints(terminal, "old ")

		second := attachViewer(t, terminal)
		agentPrints(terminal, "new")
		terminal.Finish(0, nil)
		testenv.Equal(t, first.wait(), "old "+notice(errTakenOver))
		testenv.Equal(t, second.wait(), clearScreen+"old new")
	})
}

func TestAReturningViewerMakesTheAgentRedraw(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		terminal := New(defaultSize)
		agentPrints(terminal, "drawn while detached")
		v := attachViewer(t, terminal)
		nextSize := func() string {
			size := <-terminal.Stdio(terminal.Context()).Resizes
			return fmt.Sprintf("%dx%d", size.Columns, size.Rows)
		}

		testenv.Equal(t, nextSize(), "79x24")
		testenv.Equal(t, nextSize(), "80x24")
		v.resizes <- runner.WindowSize{Rows: 50, Columns: 100}
		testenv.Equal(t, nextSize(), "100x50")
	})
}

func TestAViewerThatHangsDelaysTheAgentOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		terminal := New(defaultSize)
		v := fakeViewer{hang: make(chan struct{})}
		v.attach(t, terminal, func() {})

		start := time.Now()
		for range 200 {
			agentPrints(terminal, "x")
		}
		testenv.Equal(t, time.Since(start).String(), viewerTimeout.String())

		close(v.hang)
		if !strings.HasSuffix(v.wait(), notice(errDetached)) {
			t.Errorf("the viewer was not detached: %q", v.wait())
		}
	})
}

func TestStopCancelsTheAgentsContext(t *testing.T) {
	terminal := New(defaultSize)
	cause := errors.New("stopping")
	terminal.Stop(cause)
	if !errors.Is(context.Cause(terminal.Context()), cause) {
		t.Errorf("the cause is %v", context.Cause(terminal.Context()))
	}
}
