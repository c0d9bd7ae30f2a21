// Package git runs the host's git on the user's own repositories, and finds their
// parts. It names the git folder in every call, so git never goes looking for one.
package git

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

// A Repo is a git folder, and the working tree that belongs to it, if any.
type Repo struct {
	Dir          string `json:"dir"`
	WorkTree     string `json:"work_tree,omitempty"`
	env, options []string
}

// With returns the repository with more variables for its git commands.
func (r Repo) With(env ...string) Repo {
	r.env = slices.Concat(r.env, env)
	return r
}

// Setting returns the repository with one more setting, as KEY=VALUE, for its git commands.
func (r Repo) Setting(setting string) Repo {
	r.options = slices.Concat(r.options, []string{"-c", setting})
	return r
}

// redirections point git at another repository. They are set when vivarium runs from a hook.
var redirections = []string{
	"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES",
	"GIT_COMMON_DIR", "GIT_NAMESPACE", "GIT_PREFIX", "GIT_CONFIG", "GIT_EXTERNAL_DIFF", "GIT_DIFF_OPTS",
}

// maxOutput bounds what is read of git, since a few objects can describe a vast tree.
const maxOutput = 256 << 20

// Run runs git, and returns its output without the last line feed.
func (r Repo) Run(ctx context.Context, args ...string) (string, error) {
	return r.Feed(ctx, "", args...)
}

// Feed is [Repo.Run] with standard input.
func (r Repo) Feed(ctx context.Context, input string, args ...string) (string, error) {
	var out boundedBuffer
	err := r.Stream(ctx, strings.NewReader(input), &out, args...)
	return strings.TrimSuffix(out.buffer.String(), "\n"), err
}

// Stream runs git between a reader and a writer. It runs no hook, and believes no
// file by which a guest could make history look other than it is.
func (r Repo) Stream(ctx context.Context, stdin io.Reader, stdout io.Writer, args ...string) error {
	program, err := host.Find("git")
	if err != nil {
		return err
	}
	options := []string{"--no-replace-objects", "--no-optional-locks",
		"-c", "core.commitGraph=false", "-c", "core.fsmonitor=", "-c", "core.splitIndex=false", "-c", "core.quotePath=false"}
	if args[0] != "config" { // which is asked about this very setting
		options = append(options, "-c", "core.hooksPath="+os.DevNull)
	}
	dir := "/"
	if r.Dir != "" {
		options = append(options, "--git-dir", r.Dir)
	}
	if r.WorkTree != "" {
		dir, options = r.WorkTree, append(options, "--work-tree", r.WorkTree)
	}
	cmd := host.Command(ctx, dir, program, slices.Concat(options, r.options, args)...)
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(redirections, name)
	}), append([]string{"GIT_TERMINAL_PROMPT=0"}, r.env...)...)
	var complaints text.Ring
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, &complaints
	if err := cmd.Run(); ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		const lines = 5
		return fmt.Errorf("git %s: %w: %s", args[0], err, complaints.Tail(lines))
	}
	return nil
}

// A boundedBuffer has no ReadFrom, which would get round its Write.
type boundedBuffer struct{ buffer bytes.Buffer }

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if b.buffer.Len()+len(p) > maxOutput {
		return 0, errors.New("its output is too large")
	}
	return b.buffer.Write(p)
}

// SaidNo reports whether git ended with status 1, by which it answers a question.
func SaidNo(err error) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	return ok && exit.ExitCode() == 1
}

// Records splits the output of a command that was given -z.
func Records(output string) []string {
	return strings.FieldsFunc(output, func(r rune) bool { return r == 0 })
}

// Resolve returns the object that a name stands for, or "" if there is none.
func (r Repo) Resolve(ctx context.Context, name string) (string, error) {
	id, err := r.Run(ctx, "rev-parse", "--quiet", "--verify", "--end-of-options", name)
	if SaidNo(err) {
		return "", nil
	}
	return id, err
}

// EmptyTree returns the id of the tree with nothing in it, which every repository has.
func (r Repo) EmptyTree(ctx context.Context) (string, error) {
	return r.Run(ctx, "hash-object", "-t", "tree", "--stdin")
}

// Subject returns the first line of a commit's message, or "".
func (r Repo) Subject(ctx context.Context, commit string) string {
	out, _ := r.Run(ctx, "rev-list", "--max-count=1", "--format=%s", commit)
	_, subject, _ := strings.Cut(out, "\n")
	return subject
}

// A Setting is one entry of git's configuration.
type Setting struct {
	// File is empty unless the entry came from one.
	File, Key, Value string
}

// Config returns the settings whose keys match a regular expression.
func (r Repo) Config(ctx context.Context, keys string, options ...string) ([]Setting, error) {
	out, err := r.Run(ctx, slices.Concat([]string{"config", "-z", "--show-origin"}, options, []string{"--get-regexp", keys})...)
	if err != nil && !SaidNo(err) {
		return nil, err
	}
	var settings []Setting
	for pair := range slices.Chunk(Records(out), 2) {
		key, value, hasValue := strings.Cut(pair[len(pair)-1], "\n")
		if !hasValue {
			value = "true"
		}
		if file, ok := strings.CutPrefix(pair[0], "file:"); ok {
			settings = append(settings, Setting{file, key, value})
		} else {
			settings = append(settings, Setting{"", key, value})
		}
	}
	return settings, nil
}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// FormatConfig returns the text of a configuration file.
func FormatConfig(settings ...Setting) string {
	var out strings.Builder
	var last string
	for _, s := range settings {
		dot := strings.LastIndexByte(s.Key, '.')
		header, subsection, nested := strings.Cut(s.Key[:dot], ".")
		if nested {
			header += ` "` + escaper.Replace(subsection) + `"`
		}
		if header != last {
			out.WriteString("[" + header + "]\n")
		}
		last = header
		out.WriteString("\t" + s.Key[dot+1:] + ` = "` + escaper.Replace(s.Value) + "\"\n")
	}
	return out.String()
}
