package cli

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vivarium-sandbox/vivarium/internal/control/keeperclient"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/audit"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

var cpCommand = command{
	name:    "cp",
	args:    "SOURCE TARGET",
	summary: "Copy a file or directory into or out of a sandbox",
	details: "Write a path in the guest as :PATH or SANDBOX:PATH. A relative path starts at the workspace.\n" +
		"When cp copies a directory, it skips hidden files on the way in and protected files on the way out.",
	examples: []string{
		"vivarium cp data.csv :/tmp",
		"vivarium cp :dist .",
		"vivarium cp dev:/etc/os-release guest-release",
	},
	define: func(c *cli, flags *pflag.FlagSet) action {
		all := flags.Bool("all", false, "copy hidden and protected files too")
		c.bootFlags(flags)
		return func(ctx context.Context, args []string) error {
			if len(args) != 2 {
				return hint.Wrap(errors.New("cp takes a source and a target"), seeHelpHint("cp"))
			}
			return c.copy(ctx, parseCopyPath(args[0]), parseCopyPath(args[1]), *all)
		}
	},
}

// A copyPath is the source or the target of cp.
type copyPath struct {
	path    string
	inGuest bool
	// sandbox is empty unless the argument names a sandbox.
	sandbox string
}

// parseCopyPath reads an argument as scp does: a colon marks a remote path, unless a slash comes before the colon.
func parseCopyPath(arg string) copyPath {
	sandbox, path, hasColon := strings.Cut(arg, ":")
	if !hasColon || strings.Contains(sandbox, "/") {
		return copyPath{path: arg}
	}
	return copyPath{path: path, inGuest: true, sandbox: sandbox}
}

func (c *cli) copy(ctx context.Context, source, target copyPath, all bool) error {
	if source.inGuest == target.inGuest {
		return hint.Wrap(errors.New("one path must be the guest's, and the other the host's"),
			`start the guest's path with ":"; if the host's path has a colon in it, start it with "./"`)
	}
	c.sandbox = cmp.Or(source.sandbox, target.sandbox, c.sandbox)
	p, dir, err := c.ensureRunning(ctx)
	if err != nil {
		return err
	}

	const noJail = "" // Copy in the guest itself, and not in a task's jail.
	copier := transfer.Copy{
		Exec:    keeperclient.For(dir).Scripts(noJail),
		Rules:   p.Rules(ctx, dir),
		All:     all,
		Skipped: reportSkipped,
	}
	event := audit.Event{Kind: audit.Copy}
	if target.inGuest {
		event.Action = "in"
		event.Subject = absolutePath(source.path) + " to :" + target.path
		err = copier.In(ctx, source.path, target.path)
	} else {
		event.Action = "out"
		event.Subject = ":" + source.path + " to " + absolutePath(target.path)
		err = copier.Out(ctx, source.path, target.path)
	}

	// A failed copy is recorded too, because some of its files may have been copied.
	switch {
	case err != nil:
		event.Detail = "failed: " + err.Error()
	case all:
		event.Detail = "with hidden and protected files"
	}
	dir.Audit().Add(event)
	return err
}

func reportSkipped(path string, rule pathrule.State) {
	progressf("left out %s (%s); --all copies it", displayPath(path), cmp.Or(rule.Reason(), "hidden"))
}

// absolutePath makes a path absolute. It returns the path unchanged if the working directory is gone.
func absolutePath(path string) string {
	abs, err := filepath.Abs(path)
	if err != nil {
		return path
	}
	return abs
}
