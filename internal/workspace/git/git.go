// Package git runs the host's git on the user's own repositories, and finds the directories that make them up.
// Every git command goes through [Repo.Stream], which keeps git from running anything that a guest wrote.
package git

import (
	"bytes"
	"context"
	"errors"
	"os/exec"
	"slices"
	"strings"
)

// A Repo is a git directory and, if it has one, its working tree.
type Repo struct {
	Dir      string `json:"dir"`
	WorkTree string `json:"work_tree,omitempty"`

	// env has the extra environment variables of each git command.
	env []string
	// options has the extra options that come before each subcommand.
	options []string
}

// WithEnv returns a copy of r whose git commands get more environment variables, each given as NAME=VALUE.
func (r Repo) WithEnv(env ...string) Repo {
	r.env = slices.Concat(r.env, env)
	return r
}

// WithSetting returns a copy of r whose git commands get one more setting, given as KEY=VALUE.
func (r Repo) WithSetting(setting string) Repo {
	r.options = slices.Concat(r.options, []string{"-c", setting})
	return r
}

// maxOutput limits how many bytes of git's output are kept in memory. A guest could craft a few tree objects that
// expand to a huge number of files.
const maxOutput = 256 << 20

// Run runs a git command and returns its output without the final newline.
func (r Repo) Run(ctx context.Context, args ...string) (string, error) {
	return r.RunWithInput(ctx, "", args...)
}

// RunWithInput is like [Repo.Run], but also writes input to the command's standard input.
func (r Repo) RunWithInput(ctx context.Context, input string, args ...string) (string, error) {
	var out boundedBuffer
	err := r.Stream(ctx, strings.NewReader(input), &out, args...)
	return strings.TrimSuffix(out.buffer.String(), "\n"), err
}

// A boundedBuffer collects up to maxOutput bytes. It does not embed bytes.Buffer, because io.Copy would then call the
// buffer's ReadFrom and bypass the limit in Write.
type boundedBuffer struct{ buffer bytes.Buffer }

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if b.buffer.Len()+len(p) > maxOutput {
		return 0, errors.New("the output is too large")
	}
	return b.buffer.Write(p)
}

// IsExitOne reports whether git exited with status 1, which many of its commands use to answer "no" or "not found".
func IsExitOne(err error) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	return ok && exit.ExitCode() == 1
}

// SplitNUL splits the output of a git command that was given -z into its records.
func SplitNUL(output string) []string {
	return strings.FieldsFunc(output, func(r rune) bool { return r == 0 })
}

// Resolve returns the ID of the object that a revision names, or "" if there is no such object.
func (r Repo) Resolve(ctx context.Context, name string) (string, error) {
	id, err := r.Run(ctx, "rev-parse", "--quiet", "--verify", "--end-of-options", name)
	if IsExitOne(err) {
		return "", nil
	}
	return id, err
}

// EmptyTree returns the ID of the empty tree, which every repository has.
func (r Repo) EmptyTree(ctx context.Context) (string, error) {
	return r.Run(ctx, "hash-object", "-t", "tree", "--stdin") // Run gives git an empty input.
}

// Subject returns the first line of a commit's message, or "" if git cannot read the commit.
func (r Repo) Subject(ctx context.Context, commit string) string {
	out, _ := r.Run(ctx, "rev-list", "--max-count=1", "--format=%s", commit)
	_, subject, _ := strings.Cut(out, "\n") // The first line is "commit ID".
	return subject
}
