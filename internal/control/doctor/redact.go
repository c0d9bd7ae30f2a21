package doctor

import (
	"cmp"
	"maps"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// pathVariables are the environment variables whose values can show up as paths in a finding.
var pathVariables = []string{
	"VIVARIUM_QEMU", "VIVARIUM_KERNEL", "VIVARIUM_GUEST",
	"XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "TMPDIR", "SSL_CERT_FILE",
}

// systemDirs hold paths that are the same on every host of a distribution.
var systemDirs = []string{
	"/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/nix", "/proc",
	"/run/current-system", "/run/vivarium", "/sbin", "/sys", "/usr",
}

// A Redactor removes from a text whatever identifies the user, the machine or the project.
type Redactor struct {
	// labels maps each of the user's known paths to the label that replaces the path.
	labels map[string]string
	// paths is the result of [pathPattern] for the keys of labels.
	paths *regexp.Regexp
	// names are the names of the user and of the machine.
	names []string
}

// searchPathLabel replaces a directory that is on PATH.
const searchPathLabel = "$PATH"

// NewRedactor returns a Redactor for this process's user and environment. projectDir may be empty.
func NewRedactor(projectDir string) Redactor {
	labels := knownPaths(projectDir)
	return Redactor{labels: labels, paths: pathPattern(labels), names: identifyingNames()}
}

// pathPattern returns a pattern that matches an absolute path. The pattern has three groups: the text before the path,
// the start of the path, and the rest of the path. The start is the longest matching key of labels, or "/" if no key
// matches.
func pathPattern(labels map[string]string) *regexp.Regexp {
	const (
		// A path starts at the start of the text, after a blank, a quote, a bracket or "=", or after a scheme.
		before   = `(^|[\s"'(\[=` + "`" + `]|path:|file://)`
		pathChar = `[^\s"'()\[\]:,` + "`" + `]`
		// A path may have a space in it, so a word with a slash in the middle continues the path.
		rest = `(` + pathChar + `*(?: [^\s/:]+/` + pathChar + `*)*)`
	)
	byLengthDescending := func(a, b string) int { return cmp.Compare(len(b), len(a)) }
	var starts []string
	for _, path := range slices.SortedFunc(maps.Keys(labels), byLengthDescending) {
		starts = append(starts, regexp.QuoteMeta(path))
	}
	starts = append(starts, "/")
	return regexp.MustCompile(before + `(` + strings.Join(starts, "|") + `)` + rest)
}

// knownPaths returns a label for each of the user's paths that a finding can mention.
func knownPaths(projectDir string) map[string]string {
	labels := map[string]string{}
	add := func(path, label string) {
		if !filepath.IsAbs(path) {
			return
		}
		for _, form := range []string{filepath.Clean(path), hostfs.Resolve(path)} {
			// A system directory on PATH is not private, unless it is part of the project.
			inProject := projectDir != "" && hostfs.Within(form, projectDir)
			isPublic := label == searchPathLabel && isSystemPath(form) && !inProject
			if form != "/" && !isPublic {
				labels[form] = label
			}
		}
	}

	// If a path is added twice, the later label wins.
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		add(dir, searchPathLabel)
	}
	if self, err := os.Executable(); err == nil {
		add(filepath.Dir(self), searchPathLabel)
	}
	if workDir, err := os.Getwd(); err == nil {
		add(workDir, "$PWD")
	}
	for _, name := range pathVariables {
		add(os.Getenv(name), "$"+name)
	}
	add(projectDir, "$PROJECT")
	add(os.Getenv("HOME"), "~")
	return labels
}

// commonWords are names that identify nobody, and that appear in a report as ordinary words.
var commonWords = strings.Fields(
	"agent debian dev fedora git guest host kvm linux localhost nix nixos qemu root ubuntu user vivarium")

// identifyingNames returns the names of the machine and of the user, except for those in commonWords.
func identifyingNames() []string {
	hostname, _ := os.Hostname()
	names := []string{hostname, os.Getenv("USER"), os.Getenv("LOGNAME")}
	if current, err := user.Current(); err == nil {
		names = append(names, current.Username)
	}
	return slices.DeleteFunc(names, func(name string) bool { return slices.Contains(commonWords, name) })
}

func isSystemPath(path string) bool {
	return slices.ContainsFunc(systemDirs, func(dir string) bool { return hostfs.Within(path, dir) })
}

var (
	// A URL can hold a secret in its login or in its query.
	urlLogin = lazy.Regexp(`://[^/\s]*@`)
	urlQuery = lazy.Regexp(`\?\w+=[^\s"']*`)
	// namePattern matches a word that could be the name of a user or of a machine.
	namePattern = lazy.Regexp(`[\pL\pN_]+(?:[.-][\pL\pN_]+)*`)
)

// Text returns s with the user's paths, names and logins replaced.
func (r Redactor) Text(s string) string {
	s = urlLogin().ReplaceAllString(s, "://LOGIN@")
	s = urlQuery().ReplaceAllString(s, "?QUERY")
	s = r.paths.ReplaceAllStringFunc(s, func(match string) string {
		groups := r.paths.FindStringSubmatch(match)
		before, start, rest := groups[1], groups[2], groups[3]
		return before + r.redactPath(start, rest)
	})
	return namePattern().ReplaceAllStringFunc(s, func(found string) string {
		if slices.Contains(r.names, found) {
			return "NAME"
		}
		return found
	})
}

// redactPath returns the replacement for the path start+rest, where start is a key of r.labels or "/".
func (r Redactor) redactPath(start, rest string) string {
	label, known := r.labels[start]
	switch {
	case known && rest == "":
		return label
	case label == searchPathLabel && filepath.Dir(rest) == "/": // A command keeps its name, as in "$PATH/git".
		return label + rest
	case known && strings.HasPrefix(rest, "/"):
		return label + "/..."
	case !known && (rest == "" || isSystemPath(start+rest)): // "/" and the system's paths identify nobody.
		return start + rest
	}
	return "/..." // Any other path is hidden completely.
}

// Finding returns a finding whose texts have gone through [Redactor.Text].
func (r Redactor) Finding(f Finding) Finding {
	f.Detail = r.Text(f.Detail)
	f.Hint = r.Text(f.Hint)
	return f
}
