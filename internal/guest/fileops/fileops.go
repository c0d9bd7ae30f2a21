// Package fileops carries out a [proto.FileRequest] inside a guest. The supervisor's binary runs this code when it is
// started with [proto.FilesArgument]. So a request needs no command from the guest's image, except that a move to
// another file system runs mv.
package fileops

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
)

// A session is one request that is being carried out.
type session struct {
	proto.FileRequest
	stdin  *os.File
	stdout *bufio.Writer
}

// Run carries out a request that is given as JSON. If the operation fails, Run prints a reply that describes the
// problem, and does not return that failure as an error.
func Run(request string, stdin *os.File, stdout io.Writer) error {
	const bufferSize = 64 << 10
	s := &session{stdin: stdin, stdout: bufio.NewWriterSize(stdout, bufferSize)}
	if err := json.Unmarshal([]byte(request), &s.FileRequest); err != nil {
		return err
	}
	home := os.Getenv("HOME")
	s.Path = proto.ResolvePath(s.Path, home)
	s.Destination = proto.ResolvePath(s.Destination, home)

	if s.Op == proto.ReadFile { // A read can fail after its reply has been printed, so it handles its own errors.
		return errors.Join(s.read(), s.stdout.Flush())
	}
	if err := s.run(); err != nil {
		s.replyProblem(err)
	}
	return s.stdout.Flush()
}

func (s *session) run() error {
	switch s.Op {
	case proto.StatFile:
		return s.replyEntry(s.Path)
	case proto.WriteFile:
		return s.write()
	case proto.MakeDir:
		return s.makeDir()
	case proto.MoveFile:
		return s.move()
	case proto.RemoveFile:
		if err := os.RemoveAll(s.Path); err != nil {
			return err
		}
		s.reply(proto.FileReply{})
		return nil
	case proto.ListDir:
		return s.list(s.Path, max(1, s.Depth))
	case proto.WatchDir:
		return s.watch()
	}
	return fmt.Errorf("unknown operation %q", s.Op)
}

// reply prints a reply. It ignores a write error, because s.stdout keeps the error and returns it from Flush.
func (s *session) reply(reply proto.FileReply) { _ = json.NewEncoder(s.stdout).Encode(reply) }

func (s *session) replyEntry(path string) error {
	entry, err := describe(path)
	if err != nil {
		return err
	}
	s.reply(proto.FileReply{Entry: entry})
	return nil
}

func (s *session) replyProblem(err error) {
	problem := &proto.FileProblem{Message: err.Error()}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		problem.Cause = proto.FileMissing
	case errors.Is(err, syscall.EEXIST):
		problem.Cause = proto.FileExists
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS):
		problem.Cause = proto.FileDenied
	case errors.Is(err, syscall.EISDIR), errors.Is(err, syscall.ENOTDIR):
		problem.Cause = proto.FileWrongType
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		problem.Cause = proto.DiskFull
	}
	s.reply(proto.FileReply{Problem: problem})
}

// read prints a reply with the file's entry, and then the file's content. If the file cannot be opened, the reply
// reports the problem instead. read returns only the errors that occur while it prints the content, because by then it
// is too late for a reply.
func (s *session) read() error {
	file, err := s.openToRead()
	if err != nil {
		s.replyProblem(err)
		return nil
	}
	defer file.Close()
	// The wrapper hides the ReadFrom method of s.stdout, which would bypass that writer's large buffer.
	_, err = io.Copy(struct{ io.Writer }{s.stdout}, file)
	return err
}

// openToRead opens the request's file, and prints the reply with the file's entry.
func (s *session) openToRead() (*os.File, error) {
	entry, err := describe(s.Path)
	if err != nil {
		return nil, err
	}
	if entry.Mode.IsDir() {
		return nil, &fs.PathError{Op: "read", Path: s.Path, Err: syscall.EISDIR}
	}
	file, err := os.Open(s.Path)
	if err != nil {
		return nil, err
	}
	s.reply(proto.FileReply{Entry: entry})
	return file, nil
}

func (s *session) write() error {
	const mode = 0o644
	if err := os.MkdirAll(filepath.Dir(s.Path), 0o755); err != nil {
		return err
	}
	_, statErr := os.Stat(s.Path)
	isNew := errors.Is(statErr, fs.ErrNotExist)
	file, err := os.OpenFile(s.Path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
	if err != nil {
		return err
	}
	if isNew {
		_ = file.Chmod(mode) // The mode must not depend on the umask.
	}
	_, copyErr := io.Copy(file, s.stdin)
	if err := errors.Join(copyErr, file.Close()); err != nil {
		return err
	}
	if err := replaceMetadata(s.Path, s.Metadata); err != nil {
		return err
	}
	return s.replyEntry(s.Path)
}

// makeDir creates a directory and its parents. Unlike os.MkdirAll, it fails if the directory exists.
func (s *session) makeDir() error {
	if info, err := os.Stat(s.Path); err == nil && info.IsDir() {
		return &fs.PathError{Op: "mkdir", Path: s.Path, Err: syscall.EEXIST}
	}
	if err := os.MkdirAll(s.Path, 0o755); err != nil {
		return err
	}
	return s.replyEntry(s.Path)
}

func (s *session) move() error {
	if _, err := os.Lstat(s.Path); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(s.Destination), 0o755); err != nil {
		return err
	}
	err := os.Rename(s.Path, s.Destination)
	if errors.Is(err, syscall.EXDEV) { // The home directory, the workspace and /tmp are different mounts.
		err = moveWithCommand(s.Path, s.Destination)
	}
	if err != nil {
		return err
	}
	return s.replyEntry(s.Destination)
}

func moveWithCommand(source, destination string) error {
	mv := exec.Command("mv", "-T", "--", source, destination)
	// This process's LD_LIBRARY_PATH points to the supervisor's own libraries, which are not meant for mv.
	mv.Env = append(os.Environ(), "LD_LIBRARY_PATH=")
	if output, err := mv.CombinedOutput(); err != nil {
		return fmt.Errorf("moving to another file system: %w: %s", err, output)
	}
	return nil
}

// list prints a reply for each entry of a directory, down to depth levels. The entries of a subdirectory follow the
// reply for that subdirectory.
func (s *session) list(dir string, depth int) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		_ = s.replyEntry(path) // The file may have been removed meanwhile.
		if entry.IsDir() && depth > 1 {
			_ = s.list(path, depth-1) // A directory that cannot be read is listed without its content.
		}
	}
	return nil
}
