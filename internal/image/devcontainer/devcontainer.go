// Package devcontainer reads the files of the Development Container Specification (https://containers.dev):
// a project's devcontainer.json, the devcontainer-feature.json of a feature, and the metadata label of an image.
// It does no I/O.
package devcontainer

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/tailscale/hujson"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
)

// DirNameVariable is the variable that stands for the name of the project's directory.
const DirNameVariable = "${localWorkspaceFolderBasename}"

// A Config is the part of a devcontainer.json that vivarium uses. Its variables are not substituted yet.
type Config struct {
	Metadata
	Image string
	// Build.Dockerfile is "" if the devcontainer.json names an image. Build's paths are relative to that file's directory.
	Build Build
	// Features maps each feature's ID to the options that the file gives it.
	Features map[string]Options
	// InstallOrder holds the property overrideFeatureInstallOrder.
	InstallOrder []string
	// WorkspaceTarget is where the guest mounts the project. WorkspaceFolder, where commands start, is that directory or a
	// subdirectory.
	WorkspaceTarget, WorkspaceFolder string
	Ports                            []uint16
	Mounts                           []Mount
	// Ignored names each property, or part of a property, that has no effect. Some entries add the reason in parentheses.
	Ignored []string
}

// A Build names a Dockerfile and its settings.
type Build struct {
	Dockerfile, Context, Target string
	Args                        map[string]string
}

// A Mount is a host directory that the devcontainer.json asks to mount.
type Mount struct {
	Source, Target string
	ReadOnly       bool
}

// ignoredBecause gives the reason for ignoring a property. It lists only the properties that users would ask about.
var ignoredBecause = map[string]string{
	"initializeCommand":   "it would run on the host",
	"hostRequirements":    "set cpus, memory and disk in vivarium.hcl",
	"overrideCommand":     "the image's own command never runs",
	"updateRemoteUserUID": "the user always owns the workspace",
	"runArgs":             "they are flags of Docker",
	"secrets":             "use secret blocks in vivarium.hcl",
}

// Parse reads a devcontainer.json. Every error is a [textfile.LineError].
func Parse(text string) (*Config, error) {
	members, err := parseObject(text)
	if err != nil {
		return nil, err
	}

	c := &Config{}
	for _, member := range members {
		key := member.Name.Value.(hujson.Literal).String()
		if err := c.set(key, member.Value.Pack()); err != nil {
			line := 1 + strings.Count(text[:member.Name.StartOffset], "\n")
			return nil, textfile.LineError{Line: line, Message: describe(key, err)}
		}
	}
	c.placeWorkspace()
	slices.Sort(c.Ports)
	c.Ports = slices.Compact(c.Ports)
	return c, nil
}

var syntaxErrorLine = lazy.Regexp(`^hujson: line (\d+), column \d+: `)

// parseObject parses JSON with comments and trailing commas. The values of the members that it returns are plain JSON.
func parseObject(text string) ([]hujson.ObjectMember, error) {
	// The parser is recursive, so deep nesting could overflow the stack. The number of brackets bounds the depth.
	const maxBrackets = 10_000
	if strings.Count(text, "[")+strings.Count(text, "{") > maxBrackets {
		return nil, textfile.LineError{Line: 1, Message: "It has more than 10,000 lists and objects."}
	}

	// The parser wants a line break after a final comment.
	value, err := hujson.Parse([]byte(text + "\n"))
	if err != nil {
		line := 1
		if match := syntaxErrorLine().FindStringSubmatch(err.Error()); match != nil {
			line, _ = strconv.Atoi(match[1])
		}
		cause := syntaxErrorLine().ReplaceAllString(err.Error(), "")
		return nil, textfile.LineError{Line: line, Message: "It is not JSON with comments: " + cause + "."}
	}
	value.Standardize() // This turns comments into blanks, so the offsets stay valid.
	object, ok := value.Value.(*hujson.Object)
	if !ok {
		return nil, textfile.LineError{Line: 1, Message: "It must be a JSON object."}
	}
	return object.Members, nil
}

// describe turns the error of one property into sentences.
func describe(key string, err error) string {
	if wrongType, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Sprintf("%q has a JSON %s, which is the wrong type there. See https://containers.dev.",
			key, wrongType.Value)
	}
	return fmt.Sprintf("%q cannot be used: %v.", key, err)
}

// set decodes one property.
func (c *Config) set(key string, raw []byte) error {
	switch key {
	case "$schema", "name":
		return nil // These properties only describe the file, so there is nothing to do.
	case "dockerComposeFile":
		return errors.New("vivarium boots one image, and does not run Compose files. In vivarium.hcl, " +
			"replace devcontainer with the main service's image or build, and add a docker block to run the other services")
	case "image":
		return json.Unmarshal(raw, &c.Image)
	case "build":
		return c.setBuild(raw)
	case "dockerFile": // This property and the next are the older spelling of build.
		return json.Unmarshal(raw, &c.Build.Dockerfile)
	case "context":
		return json.Unmarshal(raw, &c.Build.Context)
	case "features":
		return c.setFeatures(raw)
	case "overrideFeatureInstallOrder":
		return json.Unmarshal(raw, &c.InstallOrder)
	case "workspaceFolder":
		return json.Unmarshal(raw, &c.WorkspaceFolder)
	case "workspaceMount":
		return c.setWorkspaceMount(raw)
	case "forwardPorts", "appPort":
		return c.addPorts(key, raw)
	case "mounts":
		return c.addMounts(raw)
	}

	if field := c.field(key); field != nil {
		return json.Unmarshal(raw, field)
	}
	c.ignore(key, ignoredBecause[key])
	return nil
}

func (c *Config) ignore(what, reason string) {
	if reason != "" {
		what += " (" + reason + ")"
	}
	c.Ignored = append(c.Ignored, what)
}

func (c *Config) setBuild(raw []byte) error {
	var members map[string]json.RawMessage
	if err := json.Unmarshal(raw, &members); err != nil {
		return err
	}
	fields := map[string]any{
		"dockerfile": &c.Build.Dockerfile,
		"context":    &c.Build.Context,
		"target":     &c.Build.Target,
		"args":       (*Options)(&c.Build.Args),
	}
	for _, key := range slices.Sorted(maps.Keys(members)) {
		field, known := fields[strings.ToLower(key)]
		if !known {
			c.ignore("build."+key, "")
			continue
		}
		if err := json.Unmarshal(members[key], field); err != nil {
			return err
		}
	}
	return nil
}

func (c *Config) setFeatures(raw []byte) error {
	if err := json.Unmarshal(raw, &c.Features); err != nil {
		return err
	}
	for _, id := range slices.Sorted(maps.Keys(c.Features)) {
		if !strings.Contains(id, "/") {
			c.ignore("features."+id, "such short names are withdrawn; write the feature's full reference")
			delete(c.Features, id)
			continue
		}
		if err := CheckFeatureID(id); err != nil {
			return err
		}
	}
	return nil
}

// addPorts adds one port or a list of ports. A port is a number, or text of the form "PORT" or "HOST:PORT".
func (c *Config) addPorts(key string, raw []byte) error {
	var value any
	if err := json.Unmarshal(raw, &value); err != nil {
		return err
	}
	items, isList := value.([]any)
	if !isList {
		items = []any{value}
	}

	for _, item := range items {
		written := fmt.Sprint(item)
		machine, portText := "", written
		if colon := strings.LastIndexByte(written, ':'); colon >= 0 {
			machine, portText = written[:colon], written[colon+1:]
		}
		port, err := strconv.ParseUint(portText, 10, 16)
		// In forwardPorts, the part before the colon names a machine, which must be the sandbox itself. In appPort, that
		// part is a port of the host. It is ignored, because vivarium chooses the host's port.
		isLocal := key == "appPort" || slices.Contains([]string{"", "localhost", "127.0.0.1"}, machine)
		if err != nil || port == 0 || !isLocal {
			c.ignore(key+" "+written, "it is not a TCP port of the sandbox")
			continue
		}
		c.Ports = append(c.Ports, uint16(port))
	}
	return nil
}

// placeWorkspace fills in the defaults of the workspace's paths.
func (c *Config) placeWorkspace() {
	if c.WorkspaceTarget == "" {
		c.WorkspaceTarget = defaultWorkspaceTarget(c.WorkspaceFolder)
	}
	if !path.IsAbs(c.WorkspaceFolder) {
		c.WorkspaceFolder = c.WorkspaceTarget
	}
}

// defaultWorkspaceTarget returns where to mount the project so that folder, the file's workspaceFolder, lies within it.
func defaultWorkspaceTarget(folder string) string {
	// Other devcontainer tools mount the project at /workspaces/NAME, so a folder below that path names a directory
	// inside the project.
	if rest, ok := strings.CutPrefix(folder, "/workspaces/"); ok && rest != "" {
		project, _, _ := strings.Cut(rest, "/")
		return "/workspaces/" + project
	}
	if path.IsAbs(folder) {
		return folder
	}
	return "/workspaces/" + DirNameVariable
}
