package transfer

import (
	"archive/tar"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
)

// An Archive is a tar stream that [ExecFunc.Send] is writing to a guest.
type Archive struct{ out *tar.Writer }

// Text adds a regular file with the given content.
func (a Archive) Text(name, content string) error { return a.addText(name, 0o644, content) }

// Content adds a regular file that has the given content, and the permissions of the file of the same name in dir.
func (a Archive) Content(name string, dir *os.Root, content string) error {
	info, err := dir.Lstat(name)
	if err != nil {
		return err
	}
	return a.addText(name, info.Mode(), content)
}

func (a Archive) addText(name string, mode fs.FileMode, content string) error {
	header := &tar.Header{Name: name, Mode: int64(mode.Perm()), Size: int64(len(content)), ModTime: time.Now()}
	if err := a.out.WriteHeader(header); err != nil {
		return err
	}
	_, err := io.WriteString(a.out, content)
	return err
}

// Dir adds an empty directory.
func (a Archive) Dir(name string) error {
	return a.out.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: 0o755, ModTime: time.Now()})
}

// File adds a file of the host under the given name. source is the file's path within dir. A directory is added without
// its contents. Pipes, sockets and devices are left out.
func (a Archive) File(name string, dir *os.Root, source string) error {
	info, err := dir.Lstat(source)
	if err != nil {
		return err
	}

	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatPAX}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
		header.Name = name + "/"
		return a.out.WriteHeader(header)
	case fs.ModeSymlink:
		target, err := dir.Readlink(source)
		if err != nil {
			return err
		}
		header.Typeflag = tar.TypeSymlink
		header.Linkname = target
		return a.out.WriteHeader(header)
	case 0: // a regular file
		header.Size = info.Size()
		return a.addRegular(header, dir, source)
	default:
		return nil
	}
}

// addRegular writes header, followed by the content of the regular file at source in dir.
func (a Archive) addRegular(header *tar.Header, dir *os.Root, source string) error {
	// O_NONBLOCK keeps the call from blocking if the file has just been replaced by a pipe.
	file, err := dir.OpenFile(source, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()

	if err := a.out.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.CopyN(a.out, file, header.Size)
	if err == io.EOF {
		return hint.Wrap(fmt.Errorf("%s changed while it was copied", source), "try again")
	}
	return err
}

// Tree is like [Archive.File], but adds a directory with everything below it.
// It leaves out each entry below source for which skip returns true.
func (a Archive) Tree(name string, dir *os.Root, source string, skip func(source string, mode fs.FileMode) bool) error {
	info, err := dir.Lstat(source)
	if err != nil {
		return err
	}
	if err := a.File(name, dir, source); err != nil {
		return err
	}
	if !info.IsDir() {
		return nil
	}

	sourceDir, err := dir.Open(source)
	if err != nil {
		return err
	}
	entries, err := sourceDir.ReadDir(-1)
	_ = sourceDir.Close()
	if err != nil {
		return err
	}

	for _, entry := range entries {
		child := path.Join(source, entry.Name())
		if skip(child, entry.Type()) {
			continue
		}
		if err := a.Tree(path.Join(name, entry.Name()), dir, child, skip); err != nil {
			return err
		}
	}
	return nil
}
