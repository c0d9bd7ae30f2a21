package transfer

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Copy copies files between the host and a guest in the manner of `cp -R`. If the target is a directory, the source
// is copied into it. Otherwise the copy gets the target's name. A source of "DIR/." means the contents of DIR.
//
// A Copy leaves out protected files only when it finds them inside a directory. The source itself is always copied,
// even if it is protected.
type Copy struct {
	Exec ExecFunc
	// Rules say which files are protected. Hidden files are not copied to the guest,
	// and neither held nor hidden files are copied to the host.
	Rules *pathrule.Rules
	// All copies the protected files too.
	All bool
	// Limit is the most bytes that [Copy.Out] accepts from the guest. Zero means no limit.
	Limit int64
	// Archive, if it is not nil, receives the guest's whole tar archive during [Copy.Out], with nothing left out.
	Archive io.Writer
	// Skipped is called with the host path of each protected file or directory that is left out.
	Skipped func(path string, state pathrule.State)
}

// expandHome starts each script below. It sets $p to the path in $1 with a leading "~" expanded, because the guest's
// shell does not expand "~" in a variable. A relative path gets the prefix "./", so that it cannot look like an option.
const expandHome = `case $1 in "~" | "~/"*) p=$HOME${1#"~"} ;; *) p=${1:-.} ;; esac; ` +
	`case $p in /*) ;; *) p=./$p ;; esac; `

// isDirScript prints "directory" if $1 is a directory.
const isDirScript = expandHome + `if [ -d "$p" ]; then echo directory; fi`

// unpackScript unpacks its standard input in the directory $1, which it creates if necessary.
const unpackScript = expandHome + `mkdir -p "$p"; cd "$p"; tar -xpf - --no-same-owner --no-overwrite-dir`

// packScript writes an archive of the entry named $2 in the directory $1.
const packScript = expandHome + `cd "$p"
[ -e "./$2" ] || [ -L "./$2" ] || { echo "there is no ${PWD%/}/$2" >&2; exit 1; }
tar -cf - --hard-dereference "./$2"`

// In copies a file or directory from the host to the guest.
func (c Copy) In(ctx context.Context, source, target string) error {
	hostPath, err := c.resolve(source)
	if err != nil {
		return err
	}
	if _, err := os.Lstat(hostPath); err != nil {
		return hint.Wrap(err, "check the name; a path in the guest starts with a colon")
	}
	parentPath := filepath.Dir(hostPath)
	parent, err := hostfs.OpenDir(parentPath)
	if err != nil {
		return err
	}
	defer parent.Close()

	var answer termtext.Ring
	if err := c.Exec.Script(ctx, nil, &answer, isDirScript, target); err != nil {
		return err
	}
	guestDir := target
	name := baseName(source)
	targetIsDir := answer.Tail(1) == "directory" || strings.HasSuffix(target, "/")
	if !targetIsDir {
		guestDir = path.Dir(target)
		name = path.Base(target)
	}

	skipHidden := func(relative string, mode fs.FileMode) bool {
		return c.skip(c.Rules, filepath.Join(parentPath, relative), pathrule.KindOf(mode), pathrule.Hidden)
	}
	fill := func(archive Archive) error {
		return archive.Tree(name, parent, filepath.Base(hostPath), skipHidden)
	}
	return c.Exec.Send(ctx, fill, unpackScript, guestDir)
}

// Out copies a file or directory from the guest to the host. The guest chooses every byte of the archive,
// so Out extracts only the name that it asked for, and follows no symlink.
func (c Copy) Out(ctx context.Context, source, target string) error {
	sourceName := baseName(source)
	guestDir := source
	if sourceName != "." {
		guestDir = path.Dir(strings.TrimRight(source, "/"))
	}

	hostDir, name := filepath.Split(target)
	info, err := os.Stat(target)
	targetIsDir := err == nil && info.IsDir()
	if targetIsDir || name == "" { // name is empty if target ends in a slash
		hostDir = target
		name = sourceName
	}
	hostDir, err = c.resolve(hostDir)
	if err != nil {
		return err
	}

	topPath := filepath.Join(hostDir, name)
	u := unpacker{
		Copy:         c,
		topName:      sourceName,
		topPath:      topPath,
		builtinRules: pathrule.Compile([]pathrule.Root{{Path: topPath}}, pathrule.Findings{}),
	}
	return c.Exec.Receive(ctx, nil, u.unpack, packScript, guestDir, sourceName)
}

// resolve makes a host path absolute and follows its symlinks.
// It fails at a symlink inside a share, because a guest could have made that symlink.
func (c Copy) resolve(hostPath string) (string, error) {
	workDir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	return hostfs.Follow(git.Join(hostfs.Resolve(workDir), hostPath), func(step string, isLink bool) error {
		isLinkInShare := isLink && c.Rules.At(filepath.Dir(step), pathrule.Directory).Covered()
		if isLinkInShare {
			err := fmt.Errorf("%s is a link, which the guest may have made", step)
			return hint.Wrap(err, "give a path that does not go through the link")
		}
		return nil
	})
}

// baseName returns the name that a copy of source gets in a directory.
// If source has no usable name of its own, the result is ".", which stands for the contents of source.
func baseName(source string) string {
	name := path.Base(source)
	if name == ".." || name == "/" || name == "~" {
		return "."
	}
	return name
}

// skip reports whether to leave out a path because rules give it minClass or a stricter class. Hidden is stricter than
// held. skip also tells c.Skipped about such a path.
func (c Copy) skip(rules *pathrule.Rules, hostPath string, kind pathrule.Kind, minClass pathrule.Class) bool {
	if c.All {
		return false
	}
	state := rules.At(hostPath, kind)
	if state.Class() < minClass {
		return false
	}
	c.Skipped(hostPath, state)
	return true
}
