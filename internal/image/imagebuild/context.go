package imagebuild

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// A Context is the part of a host directory that a build may read.
type Context struct {
	dir string
	// paths are relative to dir. Each directory comes before the files in it.
	paths []string
}

// A Selection says which files of a directory belong to a [Context].
type Selection struct {
	// Dir is absolute, and has no symbolic links in it.
	Dir string
	// Sources are the paths and patterns that the Dockerfile reads.
	Sources []string
	// IgnoreFiles are the candidates for the .dockerignore file. The first file that exists is used.
	IgnoreFiles []string
	// Hidden has the hide patterns of the sandbox's shares.
	Hidden *pathrule.Rules
}

// maxContextFiles keeps a mistaken context, such as a home directory, from being read for minutes.
const maxContextFiles = 500_000

// Select lists the files of a context.
func Select(selection Selection) (*Context, error) {
	wanted := splitSources(selection.Dir, selection.Sources)
	ignored, err := readIgnoreFile(selection.IgnoreFiles)
	if err != nil {
		return nil, err
	}

	c := &Context{dir: selection.Dir}
	err = filepath.WalkDir(selection.Dir, func(hostPath string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if hostPath == selection.Dir {
			return nil
		}
		relative, _ := filepath.Rel(selection.Dir, hostPath)
		isHidden := selection.Hidden.At(hostPath, pathrule.KindOf(entry.Type())).Class() == pathrule.Hidden
		isIgnored, err := ignored.MatchesOrParentMatches(relative)
		if err != nil {
			return err
		}

		// An ignored directory is still entered if a "!" pattern may include a file below it.
		skip := isHidden || !isWanted(wanted, relative) || (isIgnored && !mayHaveExceptions(ignored, relative))
		switch {
		case skip:
			if entry.IsDir() {
				return filepath.SkipDir
			}
		case len(c.paths) == maxContextFiles:
			return errors.New("it has more than 500,000 files; leave some out with a .dockerignore")
		case !isIgnored: // An ignored directory may be entered, but is not itself listed.
			c.paths = append(c.paths, relative)
		}
		return nil
	})
	return c, err
}

// splitSources splits each source into the elements of its path, for [isWanted]. Some sources select everything:
// the context's root, a pattern with "**", and a path through a symbolic link, which may lead to any other file.
func splitSources(dir string, sources []string) [][]string {
	everything := [][]string{{}} // A source with no elements matches every path.
	var split [][]string
	for _, source := range sources {
		cleaned := path.Clean("/" + source)
		literal := filepath.Join(dir, cleaned)
		if cleaned == "/" || hostfs.Resolve(literal) != literal || strings.Contains(cleaned, "**") {
			return everything
		}
		split = append(split, strings.Split(cleaned[1:], "/"))
	}
	return split
}

// isWanted reports whether a path matches a source, lies below a match, or may have a match below it.
func isWanted(sources [][]string, relative string) bool {
	names := strings.Split(relative, "/")
	return slices.ContainsFunc(sources, func(source []string) bool {
		for i := range min(len(source), len(names)) {
			matchesAsGlob, _ := path.Match(source[i], names[i])
			matchesLiterally := source[i] == names[i]
			if !matchesAsGlob && !matchesLiterally {
				return false
			}
		}
		return true
	})
}

// mayHaveExceptions reports whether a "!" pattern could bring back a file below an ignored directory.
func mayHaveExceptions(ignored *patternmatcher.PatternMatcher, dir string) bool {
	return slices.ContainsFunc(ignored.Patterns(), func(pattern *patternmatcher.Pattern) bool {
		isException := pattern.Exclusion() // The library calls a "!" pattern an exclusion.
		if !isException {
			return false
		}
		text := pattern.String()
		return strings.Contains(text, "**") || isWanted([][]string{strings.Split(text, "/")}, dir)
	})
}

func readIgnoreFile(candidates []string) (*patternmatcher.PatternMatcher, error) {
	for _, candidate := range candidates {
		if _, err := os.Stat(candidate); err != nil {
			continue
		}
		text := textfile.Decode([]byte(hostfs.ReadHead(hostfs.Resolve(candidate))))
		patterns, err := ignorefile.ReadAll(strings.NewReader(string(text)))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", candidate, err)
		}
		matcher, err := patternmatcher.New(patterns)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", candidate, err)
		}
		return matcher, nil
	}
	return patternmatcher.New(nil)
}

// Hash returns a hash of the names, permissions and content of the context's files. Their times do not count.
func (c *Context) Hash(ctx context.Context) (string, error) {
	root, err := hostfs.OpenDir(c.dir)
	if err != nil {
		return "", err
	}
	defer root.Close()

	hash := sha256.New()
	for _, relative := range c.paths {
		if ctx.Err() != nil {
			return "", context.Cause(ctx)
		}
		if err := hashFile(hash, root, relative); err != nil {
			return "", hint.Wrap(err, "make the file readable, or list it in .dockerignore")
		}
	}
	return fmt.Sprintf("%x", hash.Sum(nil)), nil
}

func hashFile(hash io.Writer, root *os.Root, relative string) error {
	info, err := root.Lstat(relative)
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		target, _ := root.Readlink(relative) // Only a symbolic link has a target.
		_, err := fmt.Fprintf(hash, "%q %v %q\n", relative, info.Mode(), target)
		return err
	}

	file, err := root.OpenFile(relative, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	_, _ = fmt.Fprintf(hash, "%q %v %d\n", relative, info.Mode(), info.Size())
	_, err = io.Copy(hash, file)
	return err
}

// addTo adds the context's files to an archive, below the directory prefix.
func (c *Context) addTo(archive transfer.Archive, prefix string) error {
	root, err := hostfs.OpenDir(c.dir)
	if err != nil {
		return err
	}
	defer root.Close()

	if err := archive.Dir(prefix); err != nil {
		return err
	}
	for _, relative := range c.paths {
		if err := archive.File(prefix+"/"+relative, root, relative); err != nil {
			return err
		}
	}
	return nil
}
