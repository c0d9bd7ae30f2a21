package view

import (
	"cmp"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/tasks"
	"github.com/vivarium-sandbox/vivarium/internal/net/approval"
	"github.com/vivarium-sandbox/vivarium/internal/policy/netrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/checkpoint"
)

// This file has the wording that the command line and the dashboard share.

// Verdict says in a few words how a task has ended, and whether its work has passed a check.
func Verdict(t tasks.Task) string {
	switch {
	case t.Verified():
		return "verified"
	case t.State == task.Succeeded:
		return "succeeded, not verified"
	case t.State == task.Failed && t.Verification != nil:
		return "failed verification"
	}
	return string(t.State)
}

// Cost returns the cost of some model calls, or "-" if none of them had a price.
func Cost(u task.Usage) string {
	switch u.Unpriced {
	case u.Calls:
		return "-"
	case 0:
		return fmt.Sprintf("$%.4f", u.USD)
	default:
		return fmt.Sprintf("$%.4f + %d unpriced", u.USD, u.Unpriced)
	}
}

// RunTime returns how long a task has run, or "-" if that is not known.
func RunTime(t tasks.Task) string {
	endIsUnknown := t.State == task.Interrupted && t.Ended.IsZero()
	if t.Started.IsZero() || endIsUnknown {
		return "-"
	}
	end := cmp.Or(t.Ended, time.Now()) // Ended is zero while the task runs.
	return end.Sub(t.Started).Round(time.Second).String()
}

// NoteOn returns a note that helps the user to decide about a guest's request to reach a server, or "".
func NoteOn(request approval.Request) string {
	if preset := netrule.PresetFor(request.Host); preset != "" { // The server is a package registry, such as npm's.
		return "allowing the name permits publishing too; " + preset + " permits only downloads"
	}
	return request.Caution()
}

// Cause describes why a checkpoint was made. Any names that the user has given the checkpoint come first, in brackets.
func Cause(c checkpoint.Checkpoint, displayPath func(string) string) string {
	var words []string
	for _, name := range c.Names {
		words = append(words, "["+name+"]")
	}

	switch {
	case c.Cause == checkpoint.HostEdit:
		words = append(words, "your edit of", displayPath(c.Label))
	case c.Cause == checkpoint.Undo:
		words = append(words, fmt.Sprint("undo --to ", c.Target))
	case c.Cause == checkpoint.Redo:
		words = append(words, fmt.Sprint("redo of ", c.Target))
	case c.Label != "":
		words = append(words, string(c.Cause)+":", c.Label)
	default:
		words = append(words, string(c.Cause))
	}
	return termtext.Line(strings.Join(words, " "))
}

// URLOf returns the address at which a browser reaches a forwarded port.
func URLOf(forward config.Forward) string {
	host := "localhost"
	if forward.Address.IsValid() && !forward.Address.IsUnspecified() {
		host = forward.Address.String()
	}
	return "http://" + net.JoinHostPort(host, strconv.Itoa(int(forward.Host))) + "/"
}
