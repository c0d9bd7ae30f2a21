package transfer

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// An unpacker extracts a guest's tar archive on the host, and trusts nothing in the archive.
type unpacker struct {
	Copy
	// topName is the name of the top entry that the guest was asked for. Every other entry must be below it.
	topName string
	// topPath is the path on the host at which the top entry is created.
	topPath string
	// builtinRules apply vivarium's built-in held paths below topPath, even if topPath is outside every share.
	builtinRules *pathrule.Rules
}

// unpack extracts the archive that it reads from stream.
func (u unpacker) unpack(stream io.Reader) error {
	if u.Archive != nil {
		stream = io.TeeReader(stream, u.Archive)
	}
	archive := tar.NewReader(stream)

	// isDir has the directories that were extracted so far. Each entry's parent must be one of them, so that the guest
	// cannot send a symlink and then write through it.
	isDir := map[string]bool{}
	// lastSkipped is the last protected path that was left out. If it is a directory, its contents follow it in the
	// archive, and are left out too. The initial value matches no path.
	lastSkipped := "\x00"
	var totalSize int64
	for {
		header, err := archive.Next()
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return fmt.Errorf("reading the guest's archive: %w", err)
		}

		const blockSize = 4096 // even an empty file takes up disk space
		// The min keeps a huge size from overflowing the sum.
		totalSize += min(header.Size, u.Limit) + blockSize
		if u.Limit > 0 && totalSize > u.Limit {
			return errors.New("the guest's files are larger than its disk")
		}

		relative, err := filepath.Rel(u.topName, path.Clean(header.Name))
		if err != nil || !filepath.IsLocal(relative) {
			return fmt.Errorf("the guest sent %q, which was not asked for", header.Name)
		}
		isTop := relative == "."
		hostPath := filepath.Join(u.topPath, relative)
		kind := pathrule.KindOf(header.FileInfo().Mode())

		if hostfs.Within(hostPath, lastSkipped) || kind == pathrule.Special {
			continue
		}
		if !isTop && !isDir[filepath.Dir(hostPath)] {
			return fmt.Errorf("the guest sent %q without its parent directory", header.Name)
		}
		if header.Typeflag == tar.TypeLink {
			return fmt.Errorf("the guest sent %q as a hard link, which is not allowed", header.Name)
		}
		if !isTop && u.skipIfProtected(hostPath, kind) {
			lastSkipped = hostPath
			continue
		}

		if err := extract(hostPath, kind, header, archive); err != nil {
			return err
		}
		isDir[hostPath] = kind == pathrule.Directory
	}
}

// skipIfProtected reports whether to leave out a path because the sandbox's rules or the built-in rules protect it.
// It also tells Skipped about such a path.
func (u unpacker) skipIfProtected(hostPath string, kind pathrule.Kind) bool {
	return u.skip(u.Rules, hostPath, kind, pathrule.Held) || u.skip(u.builtinRules, hostPath, kind, pathrule.Held)
}

// extract creates one entry of an archive at hostPath, without following any symlink.
func extract(hostPath string, kind pathrule.Kind, header *tar.Header, content io.Reader) error {
	dir, err := hostfs.MakeDir(filepath.Dir(hostPath))
	if err != nil {
		return err
	}
	defer dir.Close()

	name := filepath.Base(hostPath)
	mode := header.FileInfo().Mode()
	switch kind {
	case pathrule.Directory:
		existing, err := dir.Lstat(name)
		if err == nil && existing.IsDir() {
			return nil
		}
		return dir.Mkdir(name, mode.Perm()|0o700)
	case pathrule.Link:
		return hostfs.Replace(dir, name, mode, strings.NewReader(header.Linkname))
	default:
		if err := hostfs.Replace(dir, name, mode, content); err != nil {
			return err
		}
		return dir.Chtimes(name, header.ModTime, header.ModTime)
	}
}
