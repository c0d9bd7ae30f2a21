package transfer

import (
	"archive/tar"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/guard"
	"github.com/vivarium-sandbox/vivarium/internal/host"
	"github.com/vivarium-sandbox/vivarium/internal/text"
)

// This file is `cp -R` across the wall: a source lands inside a target that is a
// folder, and else under the target's name. "FOLDER/." stands for what is in it.

// A Copy says what to leave out of a folder. What the user names is always copied.
type Copy struct {
	Guest Guest
	// Rules, if not nil, keep hidden files from the guest, and held ones from the host.
	Rules *guard.Rules
	// Skipped is told of each path of the host that they leave out.
	Skipped func(path string, state guard.State)
}

// expandHome is for the guest's shell, which does not expand what is in a variable.
const expandHome = `case $1 in "~" | "~/"*) p=$HOME${1#"~"} ;; *) p=${1:-.} ;; esac; case $p in /*) ;; *) p=./$p ;; esac; `

// In copies a file or folder of the host to the guest.
func (c Copy) In(ctx context.Context, source, target string) error {
	name := baseName(source)
	abs, err := filepath.Abs(source)
	if err == nil {
		abs, err = filepath.EvalSymlinks(abs)
	}
	if err != nil {
		return text.Hint(err, "check the name; a path of the guest starts with a colon")
	}
	dir, err := os.OpenRoot(filepath.Dir(abs))
	if err != nil {
		return err
	}
	defer dir.Close()
	var answer text.Ring
	if err := c.Guest.Script(ctx, nil, &answer, expandHome+`if [ -d "$p" ]; then echo folder; fi`, target); err != nil {
		return err
	} else if answer.Tail(1) != "folder" && !strings.HasSuffix(target, "/") {
		target, name = path.Dir(target), path.Base(target)
	}
	return c.Guest.Send(ctx, func(a Archive) error {
		return a.Tree(name, dir, filepath.Base(abs), func(below string, mode fs.FileMode) bool {
			return c.skips(filepath.Join(filepath.Dir(abs), below), guard.KindOf(mode), guard.Hidden)
		})
	}, expandHome+`mkdir -p "$p"; cd "$p"; tar -xpf - --no-same-owner --no-overwrite-dir`, target)
}

func baseName(source string) string {
	if name := path.Base(source); name != ".." && name != "/" && name != "~" {
		return name
	}
	return "."
}

func (c Copy) skips(path string, kind guard.Kind, least guard.Class) bool {
	if c.Rules == nil {
		return false
	}
	state := c.Rules.At(path, kind)
	if state.Class() >= least {
		c.Skipped(path, state)
	}
	return state.Class() >= least
}

// Out copies a file or folder of the guest to the host. The guest chooses every byte
// of the archive, so only the name that was asked for is taken, and no link is followed.
func (c Copy) Out(ctx context.Context, source, target string) error {
	abs, err := filepath.Abs(target)
	if err != nil {
		return err
	}
	u := unpacker{Copy: c, theirs: baseName(source), top: host.Resolve(abs), skipped: "\x00"}
	if info, err := os.Stat(target); err == nil && info.IsDir() || strings.HasSuffix(target, "/") {
		u.top = filepath.Join(u.top, u.theirs)
	}
	if u.theirs != "." {
		source = path.Dir(strings.TrimRight(source, "/"))
	}
	if err := os.MkdirAll(filepath.Dir(u.top), 0o777); err != nil {
		return err
	}
	if u.dir, err = os.OpenRoot(filepath.Dir(u.top)); err != nil {
		return err
	}
	defer u.dir.Close()
	return c.Guest.Receive(ctx, nil, u.unpack, expandHome+`cd "$p"; tar -cf - --hard-dereference "./$2"`, source, u.theirs)
}

type unpacker struct {
	Copy
	// theirs is the name of the archive's top, and top is where that lands. dir holds top.
	theirs, top string
	dir         *os.Root
	// skipped is the last folder that was left out.
	skipped string
}

func (u *unpacker) unpack(stream io.Reader) error {
	archive := tar.NewReader(stream)
	// Each entry's folder must be one that this archive has made or found, so never a link.
	folders := map[string]bool{}
	for {
		header, err := archive.Next()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return fmt.Errorf("reading the guest's archive: %w", err)
		}
		inside, err := filepath.Rel(u.theirs, path.Clean(header.Name))
		if err != nil || !filepath.IsLocal(inside) {
			return fmt.Errorf("the guest sent %q, which was not asked for", header.Name)
		}
		full, kind := filepath.Join(u.top, inside), guard.KindOf(header.FileInfo().Mode())
		switch {
		case host.Within(full, u.skipped), kind == guard.Special:
		case inside != "." && !folders[filepath.Dir(full)], header.Typeflag == tar.TypeLink:
			return fmt.Errorf("the guest sent %q out of place", header.Name)
		case inside != "." && u.skips(full, kind, guard.Held):
			u.skipped = full
		default:
			if err := u.place(filepath.Join(filepath.Base(u.top), inside), kind, header, archive); err != nil {
				return err
			}
			folders[full] = kind == guard.Folder
		}
	}
}

func (u *unpacker) place(name string, kind guard.Kind, header *tar.Header, content io.Reader) error {
	mode := fs.FileMode(header.Mode).Perm()
	if kind == guard.Folder {
		if info, err := u.dir.Lstat(name); err == nil && info.IsDir() {
			return nil
		}
		return u.dir.Mkdir(name, mode|0o700)
	}
	temporary := filepath.Join(filepath.Dir(name), ".vivarium-"+rand.Text())
	var err error
	if kind == guard.Link {
		err = u.dir.Symlink(header.Linkname, temporary)
	} else if file, failure := u.dir.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode); failure != nil {
		return failure
	} else {
		_, err = io.Copy(file, content)
		err = errors.Join(err, file.Close(), u.dir.Chtimes(temporary, header.ModTime, header.ModTime))
	}
	if err == nil {
		err = u.dir.Rename(temporary, name)
	}
	if err != nil {
		_ = u.dir.Remove(temporary)
	}
	return err
}
