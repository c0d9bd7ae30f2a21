package devcontainer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// Label is the label in which an image records the [Metadata] that it was built with.
const Label = "devcontainer.metadata"

// Metadata are the properties that a devcontainer.json, a feature and an image can each contribute.
type Metadata struct {
	ContainerEnv  Options `json:"containerEnv,omitempty"`
	RemoteEnv     Options `json:"remoteEnv,omitempty"`
	ContainerUser string  `json:"containerUser,omitempty"`
	RemoteUser    string  `json:"remoteUser,omitempty"`

	// Entrypoint is a feature's shell line, which runs as root each time the container starts.
	Entrypoint string `json:"entrypoint,omitempty"`

	OnCreate      Command `json:"onCreateCommand,omitempty"`
	UpdateContent Command `json:"updateContentCommand,omitempty"`
	PostCreate    Command `json:"postCreateCommand,omitempty"`
	PostStart     Command `json:"postStartCommand,omitempty"`
	PostAttach    Command `json:"postAttachCommand,omitempty"`

	// DockerOptions are set only for an image or a feature.
	DockerOptions
}

// field returns a pointer to the field for a property, or nil.
func (m *Metadata) field(key string) any {
	return map[string]any{
		"containerEnv":         &m.ContainerEnv,
		"remoteEnv":            &m.RemoteEnv,
		"containerUser":        &m.ContainerUser,
		"remoteUser":           &m.RemoteUser,
		"onCreateCommand":      &m.OnCreate,
		"updateContentCommand": &m.UpdateContent,
		"postCreateCommand":    &m.PostCreate,
		"postStartCommand":     &m.PostStart,
		"postAttachCommand":    &m.PostAttach,
	}[key]
}

// ParseLabel returns the entries of an image's [Label], which is one object or a list. It returns nil for a label that
// is missing or malformed, as the reference implementation does.
func ParseLabel(label string) []Metadata {
	if strings.HasPrefix(strings.TrimSpace(label), "{") {
		label = "[" + label + "]"
	}
	var entries []Metadata
	if err := json.Unmarshal([]byte(label), &entries); err != nil {
		return nil
	}
	return entries
}

// Users returns the container's user (containerUser), and the user that commands run as (remoteUser). Later entries win
// over earlier entries, and all of them win over imageUser, which is the image's USER.
func Users(entries []Metadata, imageUser string) (container, remote string) {
	container = cmp.Or(imageUser, "root")
	for _, entry := range entries {
		container = cmp.Or(entry.ContainerUser, container)
		remote = cmp.Or(entry.RemoteUser, remote)
	}
	remote = cmp.Or(remote, container)
	// A user may be followed by a colon and a group.
	container, _, _ = strings.Cut(container, ":")
	remote, _, _ = strings.Cut(remote, ":")
	return container, remote
}

// Options map names to values, which the JSON may give as strings, numbers or booleans. A null value is left out.
type Options map[string]string

// UnmarshalJSON also accepts the short forms of a feature's options: a string is the option "version", and a boolean
// sets no option.
func (o *Options) UnmarshalJSON(raw []byte) error {
	decoder := json.NewDecoder(strings.NewReader(string(raw)))
	decoder.UseNumber() // The version 3.10 must not become 3.1.
	var value any
	if err := decoder.Decode(&value); err != nil {
		return err
	}

	*o = Options{}
	switch value := value.(type) {
	case string:
		(*o)["version"] = value
	case map[string]any:
		for key, item := range value {
			if item != nil {
				(*o)[key] = fmt.Sprint(item)
			}
		}
	case []any, json.Number:
		// These types are invalid. Unmarshal is called only for its error, which names the type.
		return json.Unmarshal(raw, new(map[string]string))
	}
	return nil
}

// A Command is a lifecycle command. It maps the name of each of its parts to that part's arguments. The parts run in
// parallel.
type Command map[string][]string

// UnmarshalJSON accepts a shell line, a list of arguments, or an object in which each value is a shell line or a list
// of arguments.
func (c *Command) UnmarshalJSON(raw []byte) error {
	var parts map[string]json.RawMessage
	if err := json.Unmarshal(raw, &parts); err != nil {
		parts = map[string]json.RawMessage{"": raw} // The command is not an object, so it has one unnamed part.
	}

	*c = Command{}
	for name, part := range parts {
		args, err := decodeCommandPart(part)
		if err != nil {
			return err
		}
		if len(args) > 0 {
			(*c)[name] = args
		}
	}
	return nil
}

// decodeCommandPart returns the arguments for a shell line or a list of arguments. An empty line has no arguments.
func decodeCommandPart(part json.RawMessage) ([]string, error) {
	var line string
	isShellLine := json.Unmarshal(part, &line) == nil
	if !isShellLine {
		var args []string
		err := json.Unmarshal(part, &args)
		return args, err
	}
	if line == "" {
		return nil, nil
	}
	return []string{"/bin/sh", "-c", line}, nil
}

// shellLines returns the lines of a shell script that run the command, and exit if any part of it fails.
func (c Command) shellLines(substitute func(string) string) []string {
	var starts, waits []string
	for i, name := range slices.Sorted(maps.Keys(c)) {
		var args []string
		for _, arg := range c[name] {
			args = append(args, substitute(arg))
		}
		starts = append(starts, fmt.Sprintf("(exec %s) & part%d=$!", termtext.Command(args), i))
		waits = append(waits, fmt.Sprintf("wait $part%d || exit", i))
	}
	return append(starts, waits...)
}

// A Lifecycle collects the lifecycle commands of several entries of metadata, each as lines of a shell script.
type Lifecycle struct {
	entrypoints, onCreate, updateContent, postCreate, postStart, postAttach []string
}

// Add appends the commands of an entry, with their variables substituted.
func (l *Lifecycle) Add(entry Metadata, variables Variables) {
	if entry.Entrypoint != "" {
		asRoot := []string{"sudo", "/bin/sh", "-c", variables.Substitute(entry.Entrypoint)}
		l.entrypoints = append(l.entrypoints, termtext.Command(asRoot))
	}
	l.onCreate = append(l.onCreate, entry.OnCreate.shellLines(variables.Substitute)...)
	l.updateContent = append(l.updateContent, entry.UpdateContent.shellLines(variables.Substitute)...)
	l.postCreate = append(l.postCreate, entry.PostCreate.shellLines(variables.Substitute)...)
	l.postStart = append(l.postStart, entry.PostStart.shellLines(variables.Substitute)...)
	l.postAttach = append(l.postAttach, entry.PostAttach.shellLines(variables.Substitute)...)
}

// CreateScript returns the shell script that runs once in a new container, or "" if there is nothing to run.
func (l *Lifecycle) CreateScript() string {
	lines := slices.Concat(l.onCreate, l.updateContent, l.postCreate)
	if len(lines) == 0 {
		return ""
	}
	return strings.Join(append(l.entrypointLines(), lines...), "\n")
}

// StartScript returns the shell script that runs at each start of the container, or "" if there is nothing to run.
func (l *Lifecycle) StartScript() string {
	return strings.Join(slices.Concat(l.entrypointLines(), l.postStart, l.postAttach), "\n")
}

// entrypointLines returns the lines that run the entrypoints. The create script and the start script both begin with
// these lines, because their commands may need a daemon that an entrypoint starts. A marker directory in /run keeps the
// entrypoints from running twice in one boot.
func (l *Lifecycle) entrypointLines() []string {
	if len(l.entrypoints) == 0 {
		return nil
	}
	const ifFirstTime = "if sudo mkdir /run/devcontainer-started 2>/dev/null; then"
	return slices.Concat([]string{ifFirstTime}, l.entrypoints, []string{"fi"})
}
