// Package lfs reads and writes a repository's store of Git LFS objects. It never starts the Git LFS filter: a pointer
// is only a hash and a size, so the host can create and check both pointers and objects by itself.
package lfs

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// An Object is the content of a large file. Git itself stores only a pointer to it.
type Object struct {
	// OID is the SHA-256 of the content, in hexadecimal.
	OID  string
	Size int64
}

// maxPointerSize is the limit that the Git LFS specification sets on the size of a pointer, in bytes.
const maxPointerSize = 1024

const versionLine = "version https://git-lfs.github.com/spec/v1\n"

// pointerPattern matches a whole pointer, and captures the object's hash and size.
var pointerPattern = lazy.Regexp(
	`^` + regexp.QuoteMeta(versionLine) + `(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\nsize (\d{1,18})\n$`,
)

// ParsePointer returns the object that a file's content points to, and reports whether the content is a pointer.
func ParsePointer(content []byte) (Object, bool) {
	match := pointerPattern().FindSubmatch(content)
	if match == nil {
		return Object{}, false
	}
	size, _ := strconv.ParseInt(string(match[2]), 10, 64) // the pattern matches only numbers that fit in an int64
	return Object{OID: string(match[1]), Size: size}, true
}

// Pointer returns the text that git stores in place of the object.
func (o Object) Pointer() string {
	return fmt.Sprintf("%soid sha256:%s\nsize %d\n", versionLine, o.OID, o.Size)
}

// Path returns the object's path within a store.
func (o Object) Path() string { return "objects/" + o.OID[:2] + "/" + o.OID[2:4] + "/" + o.OID }

// Referenced returns the objects that the files in the given revisions point to. The revisions are passed to git
// rev-list, so they may include its options.
func Referenced(ctx context.Context, repo git.Repo, revisions ...string) ([]Object, error) {
	onlySmallBlobs := fmt.Sprint("--filter=blob:limit=", maxPointerSize)
	args := []string{"rev-list", "--objects", "--no-object-names", "--missing=allow-any", onlySmallBlobs}
	ids, err := repo.Run(ctx, append(args, revisions...)...)
	if err != nil {
		return nil, err
	}
	if ids == "" {
		return nil, nil
	}

	reader, writer := io.Pipe()
	defer reader.Close()
	go func() {
		err := repo.Stream(ctx, strings.NewReader(ids+"\n"), writer, "cat-file", "--buffer", "--batch=%(objectsize)")
		_ = writer.CloseWithError(err)
	}()
	return readPointers(bufio.NewReader(reader))
}

// readPointers finds the pointers in the output of git cat-file --batch, and returns the objects that they point to.
// For each git object, that output has a line with the size, then the content, then a newline.
func readPointers(batch *bufio.Reader) ([]Object, error) {
	var objects []Object
	for {
		header, err := batch.ReadString('\n')
		if err == io.EOF {
			return objects, nil
		}
		if err != nil {
			return nil, err
		}
		size, err := strconv.Atoi(strings.TrimSpace(header))
		if err != nil {
			return nil, fmt.Errorf("looking for Git LFS pointers: unexpected output from git: %q", header)
		}

		start, _ := batch.Peek(min(size, maxPointerSize)) // the call to Discard below reports a short read
		if object, ok := ParsePointer(start); ok {
			objects = append(objects, object)
		}
		if _, err := batch.Discard(size + 1); err != nil {
			return nil, err
		}
	}
}

// FilterSettings returns the settings that `git lfs install` writes.
// If git-lfs is missing, these settings make git fail instead of committing a large file whole.
func FilterSettings() []git.Setting {
	return []git.Setting{
		{Key: "filter.lfs.clean", Value: "git-lfs clean -- %f"},
		{Key: "filter.lfs.smudge", Value: "git-lfs smudge -- %f"},
		{Key: "filter.lfs.process", Value: "git-lfs filter-process"},
		{Key: "filter.lfs.required", Value: "true"},
	}
}

// Push uploads objects from a repository's store to a remote, with git-lfs.
func Push(ctx context.Context, repo git.Repo, remote string, objects []Object) error {
	const batchSize = 500
	for batch := range slices.Chunk(objects, batchSize) {
		args := []string{"lfs", "push", "--object-id", remote}
		for _, object := range batch {
			args = append(args, object.OID)
		}
		if _, err := repo.Run(ctx, args...); err != nil {
			return err
		}
	}
	return nil
}
