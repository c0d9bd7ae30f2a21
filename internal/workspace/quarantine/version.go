package quarantine

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// maxText is the number of bytes of each file that are kept in memory to show in a diff.
const maxText = git.MaxPatchFileSize

// A version is a file as it was at one moment.
type version struct {
	mode fs.FileMode
	// text is the first maxText bytes of a regular file, or the target of a symlink.
	text string
	// size is the whole size of a regular file.
	size int64
	// digest is equal for two versions exactly when git would consider them the same.
	digest string
	// ctime is the file's change time, in nanoseconds since the Unix epoch.
	ctime int64
}

// readHost returns the host's file as the guest sees it, which means without its secrets if state says to redact them.
// It returns nil if the host has no such file, or if the path to the file goes through a symlink.
func readHost(path string, state pathrule.State) (*version, error) {
	dir, err := hostfs.OpenDir(filepath.Dir(path))
	if isNoSuchDir(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer dir.Close()

	v, err := readVersion(dir, filepath.Base(path), nil)
	if err != nil {
		return nil, err
	}
	if v == nil {
		return nil, nil
	}
	if state.Redacted() && v.mode.IsRegular() && v.size <= maxText {
		v.text = pathrule.Redact(v.text)
		v.digest = digest(v.mode, sha256.Sum256([]byte(v.text)))
	}
	return v, nil
}

// isNoSuchDir reports whether an error from [hostfs.OpenDir] means that there is no real directory at the path.
func isNoSuchDir(err error) bool {
	return errors.Is(err, fs.ErrNotExist) ||
		errors.Is(err, unix.ENOTDIR) ||
		errors.Is(err, unix.ELOOP) ||
		errors.Is(err, unix.ENAMETOOLONG)
}

// readVersion reads the named file in dir, and returns nil if there is no such file.
// If copyTo is not nil, the whole content of a regular file is written to it.
func readVersion(dir *os.Root, name string, copyTo io.Writer) (*version, error) {
	info, err := dir.Lstat(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}

	v := &version{mode: info.Mode(), ctime: changeTime(info.Sys().(*syscall.Stat_t))}
	hash := sha256.New()
	switch {
	case v.mode.Type() == fs.ModeSymlink:
		v.text, err = dir.Readlink(name)
		hash.Write([]byte(v.text))
	case v.mode.IsRegular():
		v.text, v.size, err = readContent(dir, name, info, io.MultiWriter(hash, cmp.Or(copyTo, io.Discard)))
	}
	if err != nil {
		return nil, err
	}

	v.digest = digest(v.mode, [sha256.Size]byte(hash.Sum(nil)))
	return v, nil
}

// readContent copies a regular file to w, and returns the file's first maxText bytes and its size.
// It fails with [fs.ErrNotExist] if name is no longer the file that expected describes.
func readContent(dir *os.Root, name string, expected fs.FileInfo, w io.Writer) (string, int64, error) {
	file, err := dir.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", 0, err
	}
	defer file.Close()

	info, err := file.Stat()
	if err != nil {
		return "", 0, err
	}
	if !os.SameFile(info, expected) {
		return "", 0, fs.ErrNotExist
	}

	start, err := io.ReadAll(io.TeeReader(io.LimitReader(file, maxText), w))
	if err != nil {
		return "", 0, err
	}
	restSize, err := io.Copy(w, file)
	if err != nil {
		return "", 0, err
	}
	return string(start), int64(len(start)) + restSize, nil
}

// digest identifies a version of a file. Like git, it counts only the type, the content and the executable bit.
func digest(mode fs.FileMode, contentHash [sha256.Size]byte) string {
	return git.FormatMode(mode) + ":" + hex.EncodeToString(contentHash[:])
}
