package devcontainer

import (
	"encoding/json"
	"path"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// Variables are the values of the specification's ${...} variables.
type Variables struct {
	// ProjectDir is the project's directory on the host. If it is empty, the variables that depend on it stay as written.
	ProjectDir string
	// WorkspaceFolder is [Config.WorkspaceFolder].
	WorkspaceFolder string
	// LocalEnv has the host's environment variables that may be used, and ContainerEnv has the guest's variables.
	LocalEnv, ContainerEnv map[string]string
}

var variablePattern = lazy.Regexp(`\$\{([^}]*)\}`)

// Substitute replaces the variables in text. It leaves any other ${...} alone, because that text may be meant for a
// shell.
func (v Variables) Substitute(text string) string {
	return variablePattern().ReplaceAllStringFunc(text, func(written string) string {
		value, known := v.lookUp(written[len("${") : len(written)-len("}")])
		if !known {
			return written
		}
		return value
	})
}

// lookUp returns the value of a variable, which has the form KIND, KIND:NAME or KIND:NAME:FALLBACK.
func (v Variables) lookUp(variable string) (value string, known bool) {
	kind, rest, _ := strings.Cut(variable, ":")
	name, fallback, _ := strings.Cut(rest, ":")
	fromEnv := func(env map[string]string) (string, bool) {
		if value, isSet := env[name]; isSet {
			return value, true
		}
		return fallback, name != "" // An unset variable is still known, and becomes its fallback or "".
	}
	workspace := v.WorkspaceFolder
	if v.ProjectDir != "" {
		workspace = strings.ReplaceAll(workspace, DirNameVariable, path.Base(v.ProjectDir))
	}

	switch kind {
	case "localEnv", "env":
		return fromEnv(v.LocalEnv)
	case "containerEnv":
		return fromEnv(v.ContainerEnv)
	case "containerWorkspaceFolder":
		return workspace, true
	case "containerWorkspaceFolderBasename":
		return path.Base(workspace), true
	case "localWorkspaceFolder":
		return v.ProjectDir, v.ProjectDir != ""
	case "localWorkspaceFolderBasename":
		return path.Base(v.ProjectDir), v.ProjectDir != ""
	case "devcontainerId":
		return hostfs.Key(v.ProjectDir), v.ProjectDir != ""
	}
	return "", false
}

var localEnvPattern = lazy.Regexp(`\$\{(?:localEnv|env):([A-Za-z_][A-Za-z0-9_]*)[:}]`)

// LocalEnvNames returns the sorted names of the host's variables whose values the file would pass to the guest.
func (c *Config) LocalEnvNames() []string {
	// Encoding the properties as one text lets a single search cover all of their strings.
	passed, _ := json.Marshal([]any{c.Metadata, c.Build.Args, c.Features}) // These hold only strings.
	var names []string
	for _, match := range localEnvPattern().FindAllSubmatch(passed, -1) {
		names = append(names, string(match[1]))
	}
	slices.Sort(names)
	return slices.Compact(names)
}
