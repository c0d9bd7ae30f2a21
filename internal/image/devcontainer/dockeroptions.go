package devcontainer

import (
	"encoding/json"
	"maps"
	"path"
	"slices"
	"strings"
)

// DockerOptions are the properties with which an image or a feature asks Docker for more than an ordinary container.
// vivarium ignores all of these properties except for volume mounts, because the user has not written them and cannot
// easily review them.
type DockerOptions struct {
	Mounts       json.RawMessage `json:"mounts,omitempty"`
	CapAdd       json.RawMessage `json:"capAdd,omitempty"`
	ForwardPorts json.RawMessage `json:"forwardPorts,omitempty"`
	Init         json.RawMessage `json:"init,omitempty"`
	Privileged   json.RawMessage `json:"privileged,omitempty"`
	SecurityOpt  json.RawMessage `json:"securityOpt,omitempty"`
}

// SplitDockerOptions divides the entries' [DockerOptions] into the volumes to mount, as paths in the guest, and the
// names of the options to ignore. A volume is mounted only if it is below /var/lib, where daemons keep their data.
// A volume elsewhere could hide a part of the guest's system, or the workspace.
func SplitDockerOptions(entries []Metadata) (volumes, ignored []string) {
	isVolume := map[string]bool{}
	isIgnored := map[string]bool{}
	for _, entry := range entries {
		for _, name := range entry.namesExceptMounts() {
			isIgnored[name] = true
		}

		var mounts []mountOptions
		if entry.Mounts != nil && json.Unmarshal(entry.Mounts, &mounts) != nil {
			isIgnored["mounts"] = true
			continue
		}
		for _, mount := range mounts {
			target := path.Clean(mount.target())
			if mount["type"] == "volume" && strings.HasPrefix(target, "/var/lib/") {
				isVolume[target] = true
			} else {
				isIgnored["the mount at "+target] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(isVolume)), slices.Sorted(maps.Keys(isIgnored))
}

// namesExceptMounts returns the names of the options that are set, except for "mounts".
func (o DockerOptions) namesExceptMounts() []string {
	values := map[string]json.RawMessage{
		"capAdd":       o.CapAdd,
		"forwardPorts": o.ForwardPorts,
		"init":         o.Init,
		"privileged":   o.Privileged,
		"securityOpt":  o.SecurityOpt,
	}
	maps.DeleteFunc(values, func(_ string, value json.RawMessage) bool { return value == nil })
	return slices.Collect(maps.Keys(values))
}
