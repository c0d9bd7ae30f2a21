package devcontainer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
)

// projectDirVariable is the variable that stands for the project's directory on the host.
const projectDirVariable = "${localWorkspaceFolder}"

// mountOptions are the options of one mount, which is written as an object or in the syntax of Docker's --mount flag.
type mountOptions map[string]string

func (m *mountOptions) UnmarshalJSON(raw []byte) error {
	var flag string
	if err := json.Unmarshal(raw, &flag); err != nil { // The mount is not a string, so read it as an object.
		return json.Unmarshal(raw, (*Options)(m))
	}
	*m = mountOptions{}
	for option := range strings.SplitSeq(flag, ",") {
		key, value, hasValue := strings.Cut(strings.TrimSpace(option), "=")
		if !hasValue {
			value = "true"
		}
		(*m)[strings.ToLower(key)] = value
	}
	return nil
}

func (m mountOptions) source() string { return cmp.Or(m["source"], m["src"]) }

func (m mountOptions) target() string { return cmp.Or(m["target"], m["dst"], m["destination"]) }

func (m mountOptions) isReadOnly() bool {
	value := cmp.Or(m["readonly"], m["ro"], "false")
	return value != "false" && value != "0"
}

func (c *Config) setWorkspaceMount(raw []byte) error {
	var options mountOptions
	if err := json.Unmarshal(raw, &options); err != nil {
		return err
	}
	if strings.TrimSuffix(options.source(), "/") != projectDirVariable {
		c.ignore("workspaceMount", "its source is not the project's directory")
		return nil
	}
	c.WorkspaceTarget = options.target()
	return nil
}

func (c *Config) addMounts(raw []byte) error {
	var mounts []mountOptions
	if err := json.Unmarshal(raw, &mounts); err != nil {
		return err
	}
	for _, options := range mounts {
		source := hostPath(options.source())
		what := fmt.Sprintf("the mount at %s", options.target())
		switch {
		case options["type"] != "bind":
			c.ignore(what, "only bind mounts are made")
		case strings.HasSuffix(source, "docker.sock"):
			c.ignore(what, "a docker block gives the sandbox a Docker of its own")
		case source == "" || strings.Contains(source, "${"):
			c.ignore(what, "its source is not a fixed path")
		default:
			c.Mounts = append(c.Mounts, Mount{Source: source, Target: options.target(), ReadOnly: options.isReadOnly()})
		}
	}
	return nil
}

// sourceVariables turns the variables for the project and the home directory into the paths that vivarium.hcl uses.
// To work on Windows too, files often write the home directory as "${localEnv:HOME}${localEnv:USERPROFILE}", expecting
// only one of the two to be set. So USERPROFILE is replaced with nothing.
var sourceVariables = strings.NewReplacer(
	projectDirVariable, ".",
	"${localEnv:HOME}", "~", "${env:HOME}", "~",
	"${localEnv:USERPROFILE}", "", "${env:USERPROFILE}", "",
)

// hostPath returns the source of a mount as vivarium.hcl would write it.
func hostPath(source string) string {
	path := sourceVariables.Replace(source)
	// A source such as "${localEnv:USERPROFILE}/.ssh" has just become "/.ssh", but still means the home directory.
	if strings.HasPrefix(source, "${") && strings.HasPrefix(path, "/") {
		return "~" + path
	}
	return path
}
