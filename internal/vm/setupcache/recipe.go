// Package setupcache keeps the result of a sandbox's setup command, so that a new disk need not run the command again.
//
// The result is a [Layer]: the whole disk of a fresh guest that has run the setup and nothing else. A [Recipe] says
// what the result depends on, and a layer is used only for the same recipe in the same sandbox of the same project.
package setupcache

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// These limits on a setup's inputs keep every start quick, because each start reads the inputs.
const (
	maxInputFiles = 10_000
	maxInputSize  = 256 * config.MiB
)

// ErrTooLarge means that a setup's inputs are past a limit.
var ErrTooLarge = fmt.Errorf("they are more than %d files, or more than %s", maxInputFiles, maxInputSize)

// A Recipe is everything that the result of a setup is assumed to depend on.
type Recipe struct {
	// Settings maps the name of a group of settings, such as "the image", to a digest of those settings.
	Settings map[string]string `json:"settings"`
	// Inputs maps the path of each input file to a digest of the file's content.
	Inputs map[string]string `json:"inputs"`
}

// Digest returns a digest of values that can be encoded as JSON, for [Recipe.Settings].
func Digest(values ...any) string {
	encoded, _ := json.Marshal(values)
	return hostfs.Key(string(encoded))
}

// ChangesSince names the settings and the input files that differ from an older recipe.
func (r Recipe) ChangesSince(old Recipe) []string {
	return slices.Concat(changedKeys(old.Settings, r.Settings), changedKeys(old.Inputs, r.Inputs))
}

func changedKeys(old, current map[string]string) []string {
	all := map[string]string{}
	maps.Copy(all, old)
	maps.Copy(all, current)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(key string) bool { return old[key] == current[key] })
}

// DescribeChanges turns the result of [Recipe.ChangesSince] into a clause, such as "go.sum has changed". changes must
// not be empty.
func DescribeChanges(changes []string) string {
	const maxShown = 3
	if len(changes) == 1 {
		return termtext.Line(changes[0]) + " has changed"
	}
	// The list reads "a, b and c" or, if it is long, "a, b, c and 5 more files".
	beforeAnd := changes[:min(len(changes)-1, maxShown)]
	rest := changes[len(beforeAnd):]
	afterAnd := rest[0]
	if len(rest) > 1 {
		afterAnd = fmt.Sprint(len(rest), " more files")
	}
	return termtext.Line(strings.Join(beforeAnd, ", ")+" and "+afterAnd) + " have changed"
}

// ReadInputs returns the [Recipe.Inputs] for the files in dir that match patterns. A directory stands for the files
// below it that git does not ignore. ReadInputs also returns the patterns that match nothing.
func ReadInputs(
	ctx context.Context, dir string, patterns []string,
) (inputs map[string]string, unmatched []string, err error) {
	root, err := os.OpenRoot(dir) // A guest may have written the files, so no link may lead out of dir.
	if err != nil {
		return nil, nil, err
	}
	defer root.Close()

	reader := inputReader{root: root, digests: map[string]string{}, bytesLeft: int64(maxInputSize)}
	for _, pattern := range patterns {
		matches, _ := fs.Glob(root.FS(), pattern) // The pattern was checked when the configuration was read.
		if len(matches) == 0 {
			unmatched = append(unmatched, pattern)
		}
		for _, match := range withoutIgnoredFiles(ctx, root, matches) {
			if err := fs.WalkDir(root.FS(), match, reader.visit); err != nil {
				return nil, nil, err
			}
		}
	}
	return reader.digests, unmatched, nil
}

// withoutIgnoredFiles replaces each directory among paths with the files in it that git does not ignore. If git cannot
// list the files, paths is returned unchanged.
func withoutIgnoredFiles(ctx context.Context, root *os.Root, paths []string) []string {
	var files, dirs []string
	for _, name := range paths {
		if info, err := root.Lstat(name); err == nil && info.IsDir() {
			dirs = append(dirs, name)
		} else {
			files = append(files, name)
		}
	}
	listed, ok := listFiles(ctx, root.Name(), dirs, "--cached", "--others", "--exclude-standard")
	if !ok {
		return paths
	}
	return append(files, listed...)
}

type inputReader struct {
	root      *os.Root
	digests   map[string]string
	bytesLeft int64
}

// visit implements [fs.WalkDirFunc]. It records a digest of each file. A path that the walk could not read is treated
// like a file, and so ends up recorded as unreadable.
func (r *inputReader) visit(name string, entry fs.DirEntry, walkErr error) error {
	if walkErr == nil && entry.IsDir() {
		if entry.Name() == ".git" {
			return fs.SkipDir
		}
		return nil
	}
	if len(r.digests) == maxInputFiles {
		return ErrTooLarge
	}

	digest, err := r.digest(name)
	if errors.Is(err, ErrTooLarge) {
		return err
	}
	if err != nil { // An unreadable file is not an error, because the setup cannot read the file either.
		digest = "unreadable"
	}
	r.digests[strings.ToValidUTF8(name, "?")] = digest
	return nil
}

func (r *inputReader) digest(name string) (string, error) {
	file, err := r.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0) // Opening a named pipe must not block.
	if err != nil {
		return "", err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() {
		return "", fs.ErrInvalid
	}
	r.bytesLeft -= info.Size()
	if r.bytesLeft < 0 {
		return "", ErrTooLarge
	}

	hash := sha256.New()
	_, err = io.CopyN(hash, file, info.Size())
	return hex.EncodeToString(hash.Sum(nil)), err
}
