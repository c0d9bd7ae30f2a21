package sshd

import (
	"bufio"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"syscall"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// These are the payloads of a session's requests, as RFC 4254 defines them in section 6.
type (
	// A stringPayload is the command of "exec", or the name in "subsystem" or "signal".
	stringPayload struct{ Value string }

	ptyPayload struct {
		Term                         string
		Columns, Rows, Width, Height uint32
		Modes                        string
	}
	windowChangePayload struct{ Columns, Rows, Width, Height uint32 }
	exitStatusPayload   struct{ Status uint32 }
)

const (
	// maxPendingEvents is how many signals, and how many resizes, may wait for the guest.
	maxPendingEvents = 16
	// failureStatus is the exit status with which ssh itself reports a failure.
	failureStatus = 255
)

// A session is an SSH channel that runs one command in the guest.
type session struct {
	ssh.Channel
	// cmd is built up by the requests that arrive before the command starts.
	cmd     runner.Command
	signals chan syscall.Signal
	resizes chan runner.WindowSize
}

// serveSession answers a session's requests until the channel is closed or ctx is cancelled.
func (s Server) serveSession(ctx context.Context, conn ssh.Conn, newChannel ssh.NewChannel) {
	channel, requests, err := newChannel.Accept()
	if err != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	sess := &session{
		Channel: channel,
		cmd:     runner.Command{Root: conn.User() == "root", InHome: true},
		signals: make(chan syscall.Signal, maxPendingEvents),
		resizes: make(chan runner.WindowSize, maxPendingEvents),
	}
	started := false
	for {
		select {
		case <-ctx.Done():
			return
		case request, open := <-requests:
			if !open {
				return
			}
			switch {
			case started: // Only signals and resizes are accepted now.
				_ = request.Reply(sess.queueEvent(request), nil)
			case request.Type == "auth-agent-req@openssh.com" && s.ForwardAgent:
				_ = request.Reply(s.forwardAgent(ctx, conn, sess), nil)
			case request.Type == "pty-req":
				_ = request.Reply(sess.setTerminal(request.Payload), nil)
			default:
				started = sess.setCommand(request)
				_ = request.Reply(started, nil)
				if started {
					go s.runCommand(ctx, sess)
				}
			}
		}
	}
}

// setTerminal gives the session's command a terminal. It reports whether the request's payload was valid.
func (s *session) setTerminal(payload []byte) bool {
	var pty ptyPayload
	if err := ssh.Unmarshal(payload, &pty); err != nil {
		return false
	}
	size := runner.WindowSize{Rows: uint16(pty.Rows), Columns: uint16(pty.Columns)}
	s.cmd.Terminal = &runner.Terminal{Size: size, Stderr: true}
	s.cmd.DefaultEnv = []string{"TERM=" + pty.Term}
	return true
}

// setCommand handles a request for a shell, a command or SFTP, and reports whether the command should now start.
// It refuses every other request. That includes "env", because clients send their locale without being asked,
// and the guest may lack that locale.
func (s *session) setCommand(request *ssh.Request) bool {
	if request.Type == "shell" {
		s.cmd.InHome = false // A shell starts in the workspace, while commands and SFTP start in the home directory.
		return true
	}

	var argument stringPayload
	if err := ssh.Unmarshal(request.Payload, &argument); err != nil {
		return false
	}
	switch {
	case request.Type == "exec":
		// The user's shell must run the client's command line, but only the guest knows $SHELL. So sh is started with the
		// command line as $0, and replaces itself with that shell.
		s.cmd.Args = []string{"sh", "-c", `exec "$SHELL" -c "$0"`, argument.Value}
		return true
	case request.Type == "subsystem" && argument.Value == "sftp":
		s.cmd = supervisorCommand(proto.SFTPArgument, s.cmd.Root)
		return true
	}
	return false
}

// supervisorCommand returns a command that runs the supervisor, vivarium's own binary in the guest, in the mode that
// argument selects.
func supervisorCommand(argument string, root bool) runner.Command {
	return runner.Command{
		Args:   []string{proto.BinDir + "/start", argument},
		Env:    []string{"LD_LIBRARY_PATH=" + proto.BinDir},
		Root:   root,
		InHome: true,
	}
}

// forwardAgent gives the guest a socket that leads to the client's SSH agent, and reports whether that worked.
// It returns once the socket exists. The socket lasts until ctx is cancelled.
func (s Server) forwardAgent(ctx context.Context, conn ssh.Conn, sess *session) bool {
	agent, requests, err := conn.OpenChannel("auth-agent@openssh.com", nil)
	if err != nil {
		return false
	}
	go ssh.DiscardRequests(requests)

	// The relay runs in the guest. It listens on the socket, and talks to the agent through its standard input and output.
	socket := "/tmp/ssh-agent-" + rand.Text()
	relay := supervisorCommand(proto.AgentArgument+socket, sess.cmd.Root)
	stderrReader, stderrWriter := io.Pipe()
	defer stderrReader.Close()
	go func() {
		defer agent.Close()
		defer stderrWriter.Close()
		_, _ = s.Exec(ctx, relay, runner.Stdio{Stdin: agent, Stdout: agent, Stderr: stderrWriter})
	}()

	// The relay prints a line when it is listening.
	if _, err := bufio.NewReader(stderrReader).ReadSlice('\n'); err != nil {
		return false
	}
	sess.cmd.Env = append(sess.cmd.Env, "SSH_AUTH_SOCK="+socket)
	return true
}

// queueEvent passes a resize or a signal on to the running command, and reports whether it did.
// It drops the event if the guest is too slow to take it.
func (s *session) queueEvent(request *ssh.Request) bool {
	switch request.Type {
	case "window-change":
		var size windowChangePayload
		if err := ssh.Unmarshal(request.Payload, &size); err != nil {
			return false
		}
		return trySend(s.resizes, runner.WindowSize{Rows: uint16(size.Rows), Columns: uint16(size.Columns)})
	case "signal":
		var name stringPayload
		if err := ssh.Unmarshal(request.Payload, &name); err != nil {
			return false
		}
		return trySend(s.signals, unix.SignalNum("SIG"+name.Value))
	}
	return false
}

// trySend sends a value unless the channel is full, and reports whether it did.
func trySend[T any](channel chan<- T, value T) bool {
	select {
	case channel <- value:
		return true
	default:
		return false
	}
}

// runCommand runs a session's command in the guest, sends its exit status to the client, and closes the session.
func (s Server) runCommand(ctx context.Context, sess *session) {
	defer sess.Close()

	status, err := s.Exec(ctx, sess.cmd, runner.Stdio{
		Stdin:   sess,
		Stdout:  sess,
		Stderr:  sess.Stderr(),
		Signals: sess.signals,
		Resizes: sess.resizes,
	})
	if err != nil {
		status = failureStatus
		_, _ = fmt.Fprintf(sess.Stderr(), "vivarium: %s\r\n", termtext.Line(err.Error()))
	}

	// Both calls fail if the client has gone.
	_ = sess.CloseWrite()
	const wantReply = false
	_, _ = sess.SendRequest("exit-status", wantReply, ssh.Marshal(exitStatusPayload{Status: uint32(status)}))
}
