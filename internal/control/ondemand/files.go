package ondemand

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sync/errgroup"

	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
)

// This file reads and changes a sandbox's files. The guest does all the work, so no path means anything on the host.

const maxReplySize = 1 << 20

// Files gives access to a sandbox's files, for one user, who owns the files that it creates. As on E2B, that user's
// permissions do not limit the access.
type Files struct {
	sandbox *Sandbox
	user    string
}

// Files returns the sandbox's files as a user sees them. The user is as in [Command].
func (s *Sandbox) Files(user string) Files { return Files{sandbox: s, user: user} }

// start runs the binary vivarium-guest in the guest, as a helper that carries out one request.
func (f Files) start(ctx context.Context, request proto.FileRequest, stdin io.Reader) *helper {
	encoded, _ := json.Marshal(request) // A request has only strings and numbers.
	// Override the loader's variables, so that the sandbox's environment cannot change which libraries the binary loads.
	loaderEnv := map[string]string{"LD_LIBRARY_PATH": proto.BinDir, "LD_PRELOAD": ""}
	cmd := Command{
		Args:              []string{proto.BinDir + "/start", proto.FilesArgument, string(encoded)},
		Env:               loaderEnv,
		User:              f.user,
		ignorePermissions: true,
	}
	return f.sandbox.startHelper(ctx, cmd, stdin)
}

// nextReply returns a request's next reply. If the request has failed, the error is a [*proto.FileProblem].
func (h *helper) nextReply() (proto.FileReply, error) {
	var reply proto.FileReply
	if err := h.next(&reply, maxReplySize); err != nil {
		return reply, err
	}
	if reply.Problem != nil {
		return reply, reply.Problem
	}
	return reply, nil
}

// Do carries out a request that has one reply, and returns the reply's entry. To write a file, use [Files.Write].
func (f Files) Do(ctx context.Context, request proto.FileRequest) (proto.FileEntry, error) {
	return f.do(ctx, request, nil /* stdin */)
}

func (f Files) do(ctx context.Context, request proto.FileRequest, stdin io.Reader) (proto.FileEntry, error) {
	h := f.start(ctx, request, stdin)
	defer h.stop()
	reply, err := h.nextReply()
	if err != nil {
		return proto.FileEntry{}, err
	}
	// No more output follows, so Peek waits for the command to exit. If the deferred h.stop killed the command first, the
	// audit log would record it as cancelled.
	_, _ = h.output.Peek(1)
	if reply.Entry == nil {
		return proto.FileEntry{}, nil
	}
	return *reply.Entry, nil
}

// Write carries out a request to write a file. If reading content fails, Write fails, and the guest is left with a
// partial file. content is never read after Write returns.
func (f Files) Write(ctx context.Context, request proto.FileRequest, content io.Reader) (proto.FileEntry, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// The guest reads from a pipe, and this goroutine copies content into that pipe. So no other goroutine can still be
	// reading content if the guest replies early.
	reader, writer := io.Pipe()
	var entry proto.FileEntry
	var guest errgroup.Group
	guest.Go(func() (err error) {
		defer reader.Close()
		entry, err = f.do(ctx, request, reader)
		return err
	})

	_, copyErr := io.Copy(writer, content)
	repliedEarly := errors.Is(copyErr, io.ErrClosedPipe)
	if copyErr != nil && !repliedEarly {
		return proto.FileEntry{}, errkind.BadRequest.Mark(fmt.Errorf("reading the file's content: %w", copyErr))
	}
	_ = writer.Close()
	if err := guest.Wait(); err != nil {
		return entry, err
	}
	if repliedEarly {
		return entry, errors.New("the guest has not taken the whole file")
	}
	return entry, nil
}

// Read returns a file's content, which can be read until ctx is cancelled. The caller must cancel ctx.
func (f Files) Read(ctx context.Context, path string) (io.Reader, error) {
	h := f.start(ctx, proto.FileRequest{Op: proto.ReadFile, Path: path}, nil /* stdin */)
	_, err := h.nextReply() // The rest of the output, after this reply, is the file's content.
	return h.output, err
}

// List returns the entries below a directory, down to a depth.
func (f Files) List(ctx context.Context, path string, depth int) ([]proto.FileEntry, error) {
	const maxListingSize = 32 << 20
	h := f.start(ctx, proto.FileRequest{Op: proto.ListDir, Path: path, Depth: depth}, nil /* stdin */)
	defer h.stop()

	var entries []proto.FileEntry
	for size := 0; size <= maxListingSize; {
		reply, err := h.nextReply()
		if errors.Is(err, io.EOF) {
			return entries, nil
		}
		if err != nil {
			return nil, err
		}
		size += sizeOf(reply)
		if reply.Entry != nil {
			entries = append(entries, *reply.Entry)
		}
	}
	return nil, fmt.Errorf("the listing of %s is too long; list less of it at a time", path)
}

// sizeOf estimates how much memory a reply takes.
func sizeOf(reply proto.FileReply) int {
	const overhead = 128
	size := overhead + len(reply.Change) + len(reply.Name)
	if entry := reply.Entry; entry != nil {
		size += len(entry.Path) + len(entry.Target) + len(entry.Owner) + len(entry.Group)
		for key, value := range entry.Metadata {
			size += overhead + len(key) + len(value)
		}
	}
	return size
}

// A Watch reports the changes in a directory. It is for one goroutine at a time.
type Watch struct {
	helper *helper
	// For each byte that is written to stdin, the guest reports all changes so far, and then sends an empty reply.
	stdin io.Writer
}

// Watch returns once the guest watches a directory. The watch lasts until ctx is cancelled.
func (f Files) Watch(ctx context.Context, path string, recursive bool) (*Watch, error) {
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() { _ = reader.Close() })
	h := f.start(ctx, proto.FileRequest{Op: proto.WatchDir, Path: path, Recursive: recursive}, reader)
	_, err := h.nextReply() // The first reply says that the watch has begun.
	return &Watch{helper: h, stdin: writer}, err
}

// Next waits for the next change.
func (w *Watch) Next() (proto.FileReply, error) { return w.helper.nextReply() }

// TakeAll returns the changes that have happened since the last call. Between calls, the guest buffers them.
func (w *Watch) TakeAll() ([]proto.FileReply, error) {
	const maxSize = 32 << 20
	// Ask for the empty reply that ends the loop below. If the write fails, so does the next read.
	go func() { _, _ = w.stdin.Write([]byte{0}) }()
	var changes []proto.FileReply
	for size := 0; size <= maxSize; {
		reply, err := w.Next()
		if err != nil {
			return changes, err
		}
		if reply.Change == "" {
			return changes, nil
		}
		size += sizeOf(reply)
		changes = append(changes, reply)
	}
	w.helper.stop()
	return nil, errors.New("the watch has ended, because too many files have changed since the last call")
}
