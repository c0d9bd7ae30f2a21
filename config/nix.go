package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/zclconf/go-cty/cty"
)

// This file decodes the settings that bring in the user's own Nix code: the dev shell and the NixOS modules.

func parseDevshell(written string) (ref, complaint string) {
	ref = strings.TrimSpace(written)
	if ref == "" || ref[0] == '-' || strings.ContainsFunc(ref, unicode.IsControl) {
		return "", `Give what you would give "nix develop", such as "." or ".#ci".`
	}
	if hidesLocalPath(ref) {
		return "", `Name a flake on this machine by its directory alone, such as "./nix#ci".`
	}
	return ref, ""
}

// hidesLocalPath reports whether a flake reference names a local flake by something other than a plain path, as in
// "git+file:///src" or ".?dir=nix". vivarium must know which files make up a local flake, so that it can hold the
// guest's changes to those files for review.
func hidesLocalPath(ref string) bool {
	location, _, _ := strings.Cut(strings.TrimPrefix(ref, "path:"), "#")
	if scheme, _, hasScheme := strings.Cut(location, ":"); hasScheme {
		isPathWithColon := strings.ContainsAny(scheme, "./") // As in "./a:b".
		return strings.HasSuffix(scheme, "file") || isPathWithColon
	}
	return strings.ContainsAny(location, "?%") // The path has a query or a percent escape.
}

func decodeModules(b *block) []string {
	var modules []string
	for _, item := range b.items("modules", cty.List(cty.String), `["./extra.nix"]`) {
		name := path.Clean(strings.TrimSpace(item.value))
		if !filepath.IsLocal(name) || name == "." || strings.HasPrefix(name, "~") {
			b.add(item.at, "Invalid module", `Give a file or directory inside the project, such as "./extra.nix".`)
			continue
		}
		b.origins["modules."+name] = b.place(item.at)
		modules = append(modules, name)
	}
	slices.Sort(modules)
	return slices.Compact(modules)
}

// readProjectText reads a text file of the project. It follows no symbolic link, because the content goes into the
// generated files, and must come from the path that the user was shown. If the file is too large or is not text, it
// returns the content along with the error, so that the caller can count the bytes that were read.
func readProjectText(path string) (string, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if err == nil && resolved != path {
		return "", fmt.Errorf("%s is a link, or lies behind one", path)
	}

	content, err := readFile(path)
	if err != nil {
		return "", err
	}
	if len(content) > maxFileSize || !utf8.Valid(content) || !utf8.ValidString(path) {
		return string(content), fmt.Errorf("%s is not text, or is over 1 MiB", path)
	}
	return string(content), nil
}

// readModules reads the sandbox's modules into s.ModuleFiles, and returns a problem for each unreadable module.
func (s *Sandbox) readModules() []Problem {
	var problems []Problem
	totalSize := 0
	for _, module := range s.Modules {
		size, err := s.readModule(module, maxFileSize-totalSize)
		totalSize += size
		if err != nil {
			problems = append(problems, Problem{
				Setting: "modules." + module,
				Summary: "Cannot read this module",
				Detail:  fmt.Sprintf("Correct the path or the file: %v.", err),
			})
		}
	}
	return problems
}

// readModule reads the files of one module into s.ModuleFiles, and fails if they have more than maxSize bytes.
// It returns the number of bytes that it read, even if it fails.
func (s *Sandbox) readModule(module string, maxSize int) (int, error) {
	root := filepath.Join(s.Dir, module)
	size := 0
	err := filepath.WalkDir(root, func(file string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() {
			return nil
		}

		content, err := readProjectText(file)
		size += len(content)
		if err != nil {
			return err
		}
		if size > maxSize {
			return fmt.Errorf("%s brings the modules to over 1 MiB", file)
		}

		if s.ModuleFiles == nil {
			s.ModuleFiles = map[string]string{}
		}
		pathInProject := module + strings.TrimPrefix(file, root)
		s.ModuleFiles[pathInProject] = content
		return nil
	})
	if err != nil {
		return size, err
	}

	info, err := os.Stat(root)
	if err == nil && info.IsDir() && s.ModuleFiles[module+"/default.nix"] == "" {
		return size, errors.New("the directory has no default.nix")
	}
	return size, nil
}
