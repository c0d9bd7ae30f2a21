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

// This file decodes what brings a user's own Nix code in.

func parseDevshell(written string) (ref, complaint string) {
	if ref = strings.TrimSpace(written); ref == "" || ref[0] == '-' || strings.ContainsFunc(ref, unicode.IsControl) {
		return "", `Give what you would give "nix develop", such as "." or ".#ci".`
	}
	// vivarium must know which files a local flake is, in order to hold them.
	where, _, _ := strings.Cut(strings.TrimPrefix(ref, "path:"), "#")
	if scheme, _, remote := strings.Cut(where, ":"); remote && (strings.HasSuffix(scheme, "file") || strings.ContainsAny(scheme, "./")) || !remote && strings.ContainsAny(where, "?%") {
		return "", `Name a flake on this machine by its folder alone, such as "./nix#ci".`
	}
	return ref, ""
}

func decodeModules(b *block) (modules []string) {
	for _, item := range b.items("modules", cty.List(cty.String), `["./extra.nix"]`) {
		name := path.Clean(strings.TrimSpace(item.value))
		if !filepath.IsLocal(name) || name == "." || strings.HasPrefix(name, "~") {
			b.add(item.at, "Invalid module", `Give a file or folder inside the project, such as "./extra.nix".`)
			continue
		}
		b.origins["modules."+name] = b.place(item.at)
		modules = append(modules, name)
	}
	slices.Sort(modules)
	return slices.Compact(modules)
}

// readOwnFile reads text from the project. It follows no link, since what is generated must hold what the user was shown.
func readOwnFile(path string) (string, error) {
	if resolved, err := filepath.EvalSymlinks(path); err == nil && resolved != path {
		return "", fmt.Errorf("%s is a link, or lies behind one", path)
	}
	content, err := readFile(path)
	if err == nil && (len(content) > maxFileSize || !utf8.Valid(content) || !utf8.ValidString(path)) {
		err = fmt.Errorf("%s is not text, or is over 1 MiB", path)
	}
	return string(content), err
}

// readModules fills in ModuleFiles.
func (s *Sandbox) readModules() (problems []Problem) {
	total := 0
	for _, module := range s.Modules {
		top := filepath.Join(s.Dir, module)
		err := filepath.WalkDir(top, func(file string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			content, err := readOwnFile(file)
			if total += len(content); err == nil && total > maxFileSize {
				err = fmt.Errorf("%s brings the modules to over 1 MiB", file)
			}
			if s.ModuleFiles == nil {
				s.ModuleFiles = map[string]string{}
			}
			s.ModuleFiles[module+file[len(top):]] = content
			return err
		})
		if info, _ := os.Stat(top); err == nil && info != nil && info.IsDir() && s.ModuleFiles[module+"/default.nix"] == "" {
			err = errors.New("the folder has no default.nix")
		}
		if err != nil {
			problems = append(problems, Problem{"modules." + module, "Cannot read this module", fmt.Sprintf("Correct the path or the file: %v.", err)})
		}
	}
	return problems
}
