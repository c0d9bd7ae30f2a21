package lfs

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// A Store is a directory of objects, laid out like .git/lfs. A guest can write to the store if the store is in a shared
// directory, so no method follows a symlink inside the store.
type Store struct{ Dir string }

// StoreOf returns the store in which git-lfs keeps a repository's objects.
func StoreOf(ctx context.Context, repo git.Repo) (Store, error) {
	settings, err := repo.Config(ctx, `^lfs\.storage$`)
	if err != nil {
		return Store{}, err
	}

	dir := "lfs"
	for _, setting := range settings {
		dir = setting.Value // as in git, the last value wins
	}
	return Store{Dir: hostfs.Resolve(git.Join(repo.CommonDir(), dir))}, nil
}

// Has reports whether the store has a regular file of the right size for an object.
func (s Store) Has(object Object) bool {
	info, err := os.Lstat(filepath.Join(s.Dir, object.Path()))
	return err == nil && info.Mode().IsRegular() && info.Size() == object.Size
}

// Missing returns the objects that the store lacks.
func (s Store) Missing(objects []Object) []Object {
	return slices.DeleteFunc(slices.Clone(objects), s.Has)
}

// Present returns the objects that the store has.
func (s Store) Present(objects []Object) []Object {
	return slices.DeleteFunc(slices.Clone(objects), func(object Object) bool { return !s.Has(object) })
}

// CopyTo copies objects to another store. It skips any object that this store lacks.
func (s Store) CopyTo(to Store, objects []Object) error {
	for _, object := range s.Present(objects) {
		file, err := openRegular(filepath.Join(s.Dir, object.Path()))
		if err != nil {
			return err
		}

		putErr := to.Put(object, file)
		if err := errors.Join(putErr, file.Close()); err != nil {
			return err
		}
	}
	return nil
}

// Put atomically adds an object to the store. It fails if the content does not have the object's hash.
func (s Store) Put(object Object, content io.Reader) error {
	dir, err := hostfs.MakeDir(filepath.Dir(filepath.Join(s.Dir, object.Path())))
	if err != nil {
		return err
	}
	defer dir.Close()

	verified := &verifier{content: io.LimitReader(content, object.Size), hash: sha256.New(), want: object.OID}
	if err := hostfs.Replace(dir, object.OID, 0o644, verified); err != nil {
		return err
	}

	file, err := dir.Open(object.OID)
	if err != nil {
		return err
	}
	syncErr := file.Sync()
	return errors.Join(syncErr, file.Close())
}

// A verifier is a reader that fails at the end of its content unless the content has the wanted hash.
type verifier struct {
	content io.Reader
	hash    hash.Hash
	want    string
}

func (v *verifier) Read(p []byte) (int, error) {
	n, err := v.content.Read(p)
	v.hash.Write(p[:n])
	if err == io.EOF && hex.EncodeToString(v.hash.Sum(nil)) != v.want {
		return n, fmt.Errorf("the content of Git LFS object %.12s does not match its hash", v.want)
	}
	return n, err
}

// Clean does what Git LFS's clean filter does: it adds a file's content to the store, and returns
// the pointer. If the file is empty or is already a pointer, Clean returns its content unchanged.
func (s Store) Clean(path string) (string, error) {
	file, err := openRegular(path)
	if err != nil {
		return "", err
	}
	defer file.Close()

	start, err := io.ReadAll(io.LimitReader(file, maxPointerSize))
	if err != nil {
		return "", err
	}
	_, isPointer := ParsePointer(start)
	if isPointer || len(start) == 0 {
		return string(start), nil
	}

	sum := sha256.New()
	sum.Write(start)
	restSize, err := io.Copy(sum, file)
	if err != nil {
		return "", err
	}

	object := Object{OID: hex.EncodeToString(sum.Sum(nil)), Size: int64(len(start)) + restSize}
	if s.Has(object) {
		return object.Pointer(), nil
	}
	return object.Pointer(), s.Put(object, io.NewSectionReader(file, 0, object.Size))
}

// openRegular opens a regular file, and fails if any part of the path is a symlink.
func openRegular(path string) (*os.File, error) {
	dir, err := hostfs.OpenDirPath(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer dir.Close()

	// Without O_NONBLOCK, opening a pipe would block.
	file, err := os.OpenFile(fds.PathOf(dir)+"/"+filepath.Base(path), os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("opening %s: %w", path, errors.Unwrap(err))
	}

	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		_ = file.Close()
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	return file, nil
}
