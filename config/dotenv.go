package config

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/zclconf/go-cty/cty"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// A Dotenv is a .env file that the guest sees with the same keys, but without the host's secrets. A key that is in
// neither Secrets nor Expose gets a dummy value.
type Dotenv struct {
	// Path is the file's path relative to [Sandbox.Dir]. The file lies in the workspace.
	Path string `json:"path"`
	// Secrets maps a key to the servers that receive its real value. The guest sees a placeholder, which the host replaces
	// in requests to those servers.
	Secrets map[string][]string `json:"secrets,omitempty"`
	// Expose holds patterns for the keys that keep their real values. In a pattern, * matches any text.
	Expose []string `json:"expose,omitempty"`
}

func decodeDotenvs(b *block) []Dotenv {
	// b.labelled would refuse the "." and "/" of a path.
	found := b.nested("dotenv", 1, `It takes the path of a file: dotenv ".env" { ... }`)
	var dotenvs []Dotenv
	for _, nested := range b.merge("dotenv", found) {
		dotenvs = append(dotenvs, decodeDotenv(nested))
	}
	return dotenvs
}

var dotenvKeyPattern = lazy.Regexp(`^[\w.*]+$`)

func decodeDotenv(b *block) Dotenv {
	defer b.finish()

	dotenv := Dotenv{Path: filepath.Clean(b.name), Secrets: decodeDotenvSecrets(b)}
	b.origins["dotenv."+dotenv.Path] = b.place(b.at) // dotenvProblems names the block by its cleaned path.
	for _, item := range b.items("expose", cty.List(cty.String), `["PORT", "LOG_*"]`) {
		pattern := strings.TrimSpace(item.value)
		switch {
		case !dotenvKeyPattern().MatchString(pattern):
			b.add(item.at, "Invalid key", `Give one key per string, such as "PORT", or a pattern such as "LOG_*".`)
		case dotenv.Secrets[pattern] != nil:
			b.add(item.at, "Key is both secret and exposed", `Remove it from "secrets" or from "expose".`)
		default:
			dotenv.Expose = append(dotenv.Expose, pattern)
		}
	}
	slices.Sort(dotenv.Expose)
	dotenv.Expose = slices.Compact(dotenv.Expose)
	return dotenv
}

func decodeDotenvSecrets(b *block) map[string][]string {
	const example = `{ STRIPE_KEY = ["api.stripe.com"] }`
	value, expr, ok := b.value("secrets", cty.Map(cty.List(cty.String)), example)
	if !ok || value.LengthInt() == 0 {
		return nil
	}
	_, keyRanges := itemPositions(expr)

	secrets := map[string][]string{}
	byKey := value.AsValueMap()
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		at, hasOwnRange := keyRanges[key]
		if !hasOwnRange { // The map is computed, as in merge(a, b), so point at the whole expression.
			at = expr.Range()
		}
		hosts, complaint := parseDotenvSecret(key, byKey[key])
		if complaint != "" {
			b.add(at, "Invalid secret", complaint)
			continue
		}
		secrets[key] = hosts
	}
	return secrets
}

// parseDotenvSecret checks one entry of a dotenv block's secrets, and returns its hosts in canonical form.
func parseDotenvSecret(key string, list cty.Value) (hosts []string, complaint string) {
	if !dotenvKeyPattern().MatchString(key) || strings.Contains(key, "*") {
		return nil, `Name one key of the file, with letters, digits and "_".`
	}
	if list.IsNull() || list.LengthInt() == 0 {
		return nil, fmt.Sprintf(`List the servers that receive it, as in %s = ["api.example.com"].`, key)
	}
	for _, element := range list.AsValueSlice() {
		if element.IsNull() {
			return nil, "A server's name cannot be null."
		}
		host, err := parseSecretHost(element.AsString())
		if err != nil {
			return nil, err.Error()
		}
		hosts = append(hosts, host)
	}
	slices.Sort(hosts)
	return slices.Compact(hosts), ""
}

// PathInWorkspace turns a path that is relative to [Sandbox.Dir] into a path that is relative to the workspace. It
// returns "" if the path is not below the workspace's source. It follows no symbolic links.
func (s *Sandbox) PathInWorkspace(path string) string {
	workspace, err := s.HostPath(s.Workspace.Source)
	if err != nil || s.Workspace.Mode == NoShare {
		return ""
	}
	relative, err := filepath.Rel(workspace, filepath.Join(s.Dir, path))
	if err != nil || relative == "." || !filepath.IsLocal(relative) {
		return ""
	}
	return relative
}

// dotenvProblems lists the dotenv blocks that conflict with the rest of the sandbox.
func (s *Sandbox) dotenvProblems() []Problem {
	var problems []Problem
	for i, dotenv := range s.Dotenvs {
		report := func(summary, detail string) {
			problems = append(problems, Problem{Setting: "dotenv." + dotenv.Path, Summary: summary, Detail: detail})
		}
		isRelative := !filepath.IsAbs(dotenv.Path) && !strings.HasPrefix(dotenv.Path, "~")
		isWellFormed := isRelative && !strings.ContainsFunc(dotenv.Path, unicode.IsControl)
		switch {
		case !isWellFormed || s.PathInWorkspace(dotenv.Path) == "":
			report("File is not in the workspace", `Give the relative path of a file in the workspace, such as ".env".`)
		case slices.ContainsFunc(s.Dotenvs[:i], func(earlier Dotenv) bool { return earlier.Path == dotenv.Path }):
			report("Two blocks for one file", "Merge the two blocks.")
		case len(dotenv.Secrets) > 0 && s.Network.Mode == Bridged:
			report("Cannot swap a secret in on a bridge",
				"The guest's requests do not pass through vivarium. Use another network mode, or expose the keys.")
		}
	}
	return problems
}
