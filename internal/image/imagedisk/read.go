package imagedisk

import (
	"io"
	"io/fs"
	"os"
	"path"

	"github.com/erofs/go-erofs"
)

// A Disk is an open disk that a [Writer] wrote. Its methods take the guest's paths, and follow symbolic links.
type Disk struct {
	file  *os.File
	files fs.FS
}

// Open opens the disk at a path of the host.
func Open(path string) (*Disk, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	files, err := erofs.Open(file)
	if err != nil {
		_ = file.Close()
		return nil, &fs.PathError{Op: "reading", Path: path, Err: err}
	}
	return &Disk{file: file, files: files}, nil
}

// Close closes the disk.
func (d *Disk) Close() error { return d.file.Close() }

// relative turns a guest's path into the form that an [fs.FS] takes: "etc/passwd" for "/etc/passwd", and "." for "/".
func relative(guestPath string) string { return path.Clean("./" + path.Clean("/"+guestPath)) }

// Has reports whether a path leads to a file of any type.
func (d *Disk) Has(guestPath string) bool {
	_, err := fs.Stat(d.files, relative(guestPath))
	return err == nil
}

// HasFile reports whether a path leads to a regular file.
func (d *Disk) HasFile(guestPath string) bool {
	info, err := fs.Stat(d.files, relative(guestPath))
	return err == nil && info.Mode().IsRegular()
}

// HasContent reports whether a path leads to anything other than an empty directory.
func (d *Disk) HasContent(guestPath string) bool {
	entries, err := fs.ReadDir(d.files, relative(guestPath))
	if err != nil { // The path is missing, or is not a directory.
		return d.Has(guestPath)
	}
	return len(entries) > 0
}

// ReadText returns up to the first MiB of a regular file, or "" if there is no such file.
func (d *Disk) ReadText(guestPath string) string {
	if !d.HasFile(guestPath) {
		return ""
	}
	file, err := d.files.Open(relative(guestPath))
	if err != nil {
		return ""
	}
	defer file.Close()
	content, _ := io.ReadAll(io.LimitReader(file, 1<<20))
	return string(content)
}
