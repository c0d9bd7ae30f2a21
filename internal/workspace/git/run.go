package git

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// This file is the only place that starts the host's git.

// A subcommand says how to keep one of git's subcommands from starting other commands.
type subcommand struct {
	// flags are always passed, ahead of the caller's arguments.
	flags []string
	// drivers is true for a subcommand that can start a driver: a filter or a hook that the configuration defines. Git has
	// no switch that turns off all drivers, so each one is turned off by name. Looking up their names costs one more git
	// process, which the other subcommands are spared.
	drivers bool
}

// subcommands lists every git subcommand that vivarium may run. None starts a merge driver, not even merge-file, which
// always uses git's built-in text merge. `add` is absent because it runs git in each submodule, where the submodule's
// own filters apply.
var subcommands = map[string]subcommand{
	"cat-file":         {},
	"check-attr":       {},
	"check-ignore":     {},
	"check-ref-format": {},
	"commit-tree":      {flags: []string{"--no-gpg-sign"}},
	"config":           {},
	"diff-index":       {flags: []string{"--cached", "--no-ext-diff", "--no-textconv"}},
	"diff-tree":        {flags: []string{"--no-ext-diff", "--no-textconv"}},
	"for-each-ref":     {},
	"hash-object":      {flags: []string{"--no-filters"}},
	"index-pack":       {},
	"ls-remote":        {},
	"ls-tree":          {},
	"merge-file":       {},
	"mktree":           {},
	"pack-objects":     {},
	"rev-list":         {},
	"rev-parse":        {},
	"version":          {},

	"branch":       {drivers: true},
	"checkout":     {drivers: true, flags: []string{"--no-recurse-submodules"}},
	"clone":        {drivers: true},
	"diff-files":   {drivers: true, flags: []string{"--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty"}},
	"fetch":        {drivers: true, flags: []string{"--no-recurse-submodules"}},
	"init":         {drivers: true},
	"lfs":          {drivers: true},
	"log":          {drivers: true, flags: []string{"--no-ext-diff", "--no-textconv", "--no-show-signature"}},
	"ls-files":     {drivers: true},
	"push":         {drivers: true, flags: []string{"--no-signed", "--recurse-submodules=no"}},
	"read-tree":    {drivers: true, flags: []string{"--no-recurse-submodules"}},
	"remote":       {drivers: true},
	"status":       {drivers: true, flags: []string{"--porcelain", "--ignore-submodules=dirty"}},
	"symbolic-ref": {drivers: true},
	"update-index": {drivers: true},
	"update-ref":   {drivers: true},
	"worktree":     {drivers: true},
	"write-tree":   {drivers: true},
}

// commonOptions come before every subcommand. They turn off each external command that git has a switch for. They also
// make git ignore replace refs and the commit graph, with which a guest could falsify the history.
var commonOptions = []string{
	"--no-pager",
	"--no-replace-objects",
	"--no-optional-locks",
	"-c", "core.fsmonitor=",
	"-c", "core.alternateRefsCommand=true",
	"-c", "maintenance.auto=false",
	"-c", "gc.auto=0",
	"-c", "core.commitGraph=false",
	"-c", "core.splitIndex=false",
	"-c", "core.quotePath=false",
}

// droppedVariables are the environment variables that vivarium does not pass on to git, because they would point git at
// another repository or diff command. They are set when vivarium itself runs from a git hook.
var droppedVariables = []string{
	"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES",
	"GIT_COMMON_DIR", "GIT_NAMESPACE", "GIT_PREFIX", "GIT_CONFIG", "GIT_EXTERNAL_DIFF", "GIT_DIFF_OPTS",
}

// Stream runs a git command with the given standard input and output. args must start with the subcommand.
//
// Git starts no hook, filter, text converter, diff or merge driver, file system monitor or pager. It starts a signing
// command only if the caller passes --gpg-sign. To reach a remote, git does start the user's SSH command and credential
// helpers. If those programs lie in a share, package scan protects them, so a guest's changes to them wait for the
// user's review.
func (r Repo) Stream(ctx context.Context, stdin io.Reader, stdout io.Writer, args ...string) error {
	name := args[0]
	sub, allowed := subcommands[name]
	if !allowed {
		return fmt.Errorf("git %s is not among the commands that vivarium may run", name)
	}
	binary, err := hostcmd.Find("git")
	if err != nil {
		return err
	}
	options, err := r.optionsFor(ctx, name)
	if err != nil {
		return err
	}

	dir := "/"
	if r.WorkTree != "" {
		dir = r.WorkTree
	}
	var stderr termtext.Ring
	cmd := hostcmd.Command(ctx, dir, binary, slices.Concat(options, []string{name}, sub.flags, args[1:])...)
	cmd.Env = r.environment()
	cmd.Stdin = stdin
	cmd.Stdout = stdout
	cmd.Stderr = &stderr

	err = cmd.Run()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err == nil {
		return nil
	}

	const maxLines = 5
	message := stderr.Tail(maxLines)
	if diskFullPattern().MatchString(message) {
		err = syscall.ENOSPC // lets callers recognize a full disk with errors.Is
	}
	return fmt.Errorf("git %s: %w: %s", name, err, message)
}

// diskFullPattern matches git's message for a full disk on this host.
// A message about a remote's disk does not match, because it starts with "remote:".
var diskFullPattern = lazy.Regexp(
	`(?m)^(fatal|error): .*(No space left on device|Disk quota exceeded|Out of diskspace)$`,
)

// optionsFor returns the options that come before the named subcommand.
// The options name the git directory, so git never searches for a repository.
func (r Repo) optionsFor(ctx context.Context, name string) ([]string, error) {
	options := slices.Clone(commonOptions)
	if name != "config" { // git config has to report the real value of core.hooksPath
		options = append(options, "-c", "core.hooksPath="+os.DevNull)
	}
	if r.Dir != "" {
		options = append(options, "--git-dir", r.Dir)
	}
	if r.WorkTree != "" {
		options = append(options, "--work-tree", r.WorkTree)
	}
	options = append(options, r.options...)
	if !subcommands[name].drivers {
		return options, nil
	}

	disabling, err := r.disableDriverOptions(ctx)
	return append(options, disabling...), err
}

// disableDriverOptions returns the options that turn off each filter and each hook that the configuration defines.
func (r Repo) disableDriverOptions(ctx context.Context) ([]string, error) {
	settings, err := r.Config(ctx, `^(filter\..*\.(clean|smudge|process|required)|hook\..*\.command)$`)
	if err != nil {
		return nil, err
	}

	var options []string
	for _, setting := range settings {
		driver := setting.Section()
		if strings.Contains(driver, "=") { // git ends the key of a -c option at the first "="
			err := fmt.Errorf("cannot turn off git's setting %q", setting.Key)
			return nil, hint.Wrap(err, `rename it so that it has no "="`)
		}

		switch {
		case strings.HasPrefix(driver, "hook."):
			options = append(options, "-c", driver+".enabled=false")
		case strings.HasSuffix(setting.Key, ".required"):
			options = append(options, "-c", setting.Key+"=false")
		default:
			options = append(options, "-c", setting.Key+"=")
		}
	}
	return options, nil
}

// environment returns the environment variables of a git command.
func (r Repo) environment() []string {
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(droppedVariables, name)
	})
	// Callers match a few of git's messages, so the messages must be in English.
	return slices.Concat(inherited, []string{"GIT_TERMINAL_PROMPT=0", "LANGUAGE=en"}, r.env)
}
