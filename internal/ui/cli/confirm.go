package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/term"

	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/ui/view"
)

// This file asks the user for approval on the terminal.

var errNotApproved = errors.New("not approved")

// approve shows the grants that a sandbox wants, and returns nil if --trust or the user approves them.
func (c *cli) approve(ctx context.Context, sandbox string, pending []trust.Grant) error {
	fmt.Fprint(os.Stderr, view.ApprovalRequest(sandbox, pending))
	if c.trust {
		return nil
	}
	if !canAsk() {
		return hint.Wrap(errors.New("that needs your approval"), "run `vivarium trust`, or pass --trust")
	}
	if !confirm(ctx, "Allow this?") {
		return errNotApproved
	}
	return nil
}

// canAsk reports whether there is a terminal on which to ask the user a question.
func canAsk() bool {
	return isTerminal(os.Stdin) && isTerminal(os.Stderr)
}

// confirm asks a question, and reports whether the user answers yes. Without a terminal it returns false.
func confirm(ctx context.Context, question string) bool {
	if !canAsk() {
		return false
	}
	answer, _ := askLine(ctx, question+" [y/N] ")
	return answer == "y" || answer == "yes"
}

// askLine prints a prompt, and returns the user's answer in lower case. It returns false if the input has ended, or ctx
// is cancelled.
func askLine(ctx context.Context, prompt string) (answer string, ok bool) {
	fmt.Fprint(os.Stderr, prompt)
	answers := make(chan string, 1)
	go func() {
		defer close(answers)
		if line, _ := bufio.NewReader(os.Stdin).ReadString('\n'); line != "" {
			answers <- strings.ToLower(strings.TrimSpace(line))
		}
	}()

	select {
	case answer, ok = <-answers:
		return answer, ok
	case <-ctx.Done():
		fmt.Fprintln(os.Stderr)
		return "", false
	}
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }
