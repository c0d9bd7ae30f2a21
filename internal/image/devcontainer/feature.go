package devcontainer

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/tailscale/hujson"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// FeatureFile is the name of the file that describes a feature.
const FeatureFile = "devcontainer-feature.json"

// IsLocalFeature reports whether a feature's ID is a path, relative to the directory of the devcontainer.json.
func IsLocalFeature(id string) bool {
	return strings.HasPrefix(id, "./") || strings.HasPrefix(id, "../")
}

// IsFeatureURL reports whether a feature's ID is the address of an archive.
func IsFeatureURL(id string) bool { return strings.Contains(id, "://") }

// CheckFeatureID returns an error unless id is a path, an HTTPS address, or a reference to a registry.
func CheckFeatureID(id string) error {
	if IsLocalFeature(id) {
		return nil
	}
	if address, err := url.Parse(id); err == nil && address.Scheme == "https" {
		return nil
	}
	if _, err := name.ParseReference(FeatureRef(id)); err != nil || IsFeatureURL(id) {
		return fmt.Errorf("the feature %q is not a reference to a registry, an https address or a ./path", id)
	}
	return nil
}

// FeatureRef returns what to download for a feature that is not local. A reference to a registry is case-insensitive,
// so it is returned in lower case.
func FeatureRef(id string) string {
	if IsFeatureURL(id) {
		return id
	}
	return strings.ToLower(id)
}

// A Feature is one script to run while the image is built.
type Feature struct {
	// ID is the name by which a devcontainer.json or another feature asked for this feature. Given holds the options that
	// came with that request.
	ID    string  `json:"-"`
	Given Options `json:"-"`

	Metadata
	// Options declares the options that the feature accepts.
	Options map[string]struct {
		Default json.RawMessage `json:"default"`
	} `json:"options"`
	DependsOn     map[string]Options `json:"dependsOn"`
	InstallsAfter []string           `json:"installsAfter"`
}

// ParseFeature reads the [FeatureFile] of the feature with the given ID and options.
func ParseFeature(id string, given Options, text string) (*Feature, error) {
	members, err := parseObject(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", FeatureFile, err)
	}
	feature := &Feature{ID: id, Given: given}
	plainJSON := hujson.Value{Value: &hujson.Object{Members: members}}
	if err := json.Unmarshal(plainJSON.Pack(), feature); err != nil {
		return nil, fmt.Errorf("%s: %w", FeatureFile, err)
	}
	for dependency := range feature.DependsOn {
		if err := CheckFeatureID(dependency); err != nil {
			return nil, err
		}
	}
	return feature, nil
}

var versionSuffix = lazy.Regexp(`(@sha256:[0-9a-f]+|:[^/]+)$`)

// unversioned returns a feature's ID without its tag or digest.
func unversioned(id string) string { return versionSuffix().ReplaceAllString(FeatureRef(id), "") }

// waitsFor reports whether f must be installed after other.
func (f *Feature) waitsFor(other *Feature) bool {
	isOther := func(id string) bool { return unversioned(id) == unversioned(other.ID) }
	prerequisites := slices.AppendSeq(slices.Clone(f.InstallsAfter), maps.Keys(f.DependsOn))
	return f != other && slices.ContainsFunc(prerequisites, isOther)
}

// InstallOrder sorts features as the specification says. override is the list of feature IDs in the property
// overrideFeatureInstallOrder. A feature's rank is its position in that list, and unlisted features share the last
// rank.
//
// The sort works in rounds. Each round finds the features that wait for no remaining feature. Of those, it appends the
// ones with the lowest rank, in order of ID.
func InstallOrder(features []*Feature, override []string) ([]*Feature, error) {
	rank := func(f *Feature) int {
		index := slices.IndexFunc(override, func(id string) bool { return unversioned(id) == unversioned(f.ID) })
		if index < 0 {
			return len(override)
		}
		return index
	}

	var ordered []*Feature
	waiting := slices.Clone(features)
	slices.SortStableFunc(waiting, func(a, b *Feature) int {
		return strings.Compare(unversioned(a.ID), unversioned(b.ID))
	})
	for len(waiting) > 0 {
		ready := slices.DeleteFunc(slices.Clone(waiting), func(f *Feature) bool {
			return slices.ContainsFunc(waiting, f.waitsFor)
		})
		if len(ready) == 0 {
			return nil, fmt.Errorf("the feature %s cannot be installed, because features depend on each other", waiting[0].ID)
		}
		earliest := slices.MinFunc(ready, func(a, b *Feature) int { return rank(a) - rank(b) })
		round := slices.DeleteFunc(ready, func(f *Feature) bool { return rank(f) != rank(earliest) })
		ordered = append(ordered, round...)
		waiting = slices.DeleteFunc(waiting, func(f *Feature) bool { return slices.Contains(round, f) })
	}
	return ordered, nil
}

var (
	nonWordCharacter = lazy.Regexp(`\W`)
	leadingDigits    = lazy.Regexp(`^[\d_]+`)
)

// optionVariable returns the name of the environment variable in which install.sh gets an option.
func optionVariable(option string) string {
	variable := nonWordCharacter().ReplaceAllString(option, "_")
	variable = leadingDigits().ReplaceAllString(variable, "_")
	return strings.ToUpper(variable)
}

// InstallScript returns the shell script that runs the feature's install.sh, which is in the script's directory.
func (f *Feature) InstallScript(containerUser, remoteUser string) string {
	values := map[string]string{}
	for option, declared := range f.Options {
		var text string
		if json.Unmarshal(declared.Default, &text) != nil { // The default is a boolean, or is missing.
			text = string(declared.Default)
		}
		values[option] = text
	}
	maps.Copy(values, f.Given)

	env := []string{"_CONTAINER_USER=" + containerUser, "_REMOTE_USER=" + remoteUser}
	for _, option := range slices.Sorted(maps.Keys(values)) {
		env = append(env, optionVariable(option)+"="+values[option])
	}
	return `cd "${0%/*}" || exit
home_of() {
	while IFS=: read -r name _ id _ _ home _; do
		if [ "$name" = "$1" ] || [ "$id" = "$1" ]; then echo "$home"; return; fi
	done </etc/passwd
}
export ` + termtext.Command(env) + `
export _CONTAINER_USER_HOME="$(home_of "$_CONTAINER_USER")" _REMOTE_USER_HOME="$(home_of "$_REMOTE_USER")"
chmod +x install.sh && ./install.sh
`
}

var envName = lazy.Regexp(`^[A-Za-z_][A-Za-z0-9_]*$`)

// EnvInstructions returns the lines of a Dockerfile that set the feature's containerEnv. A value may name other
// variables, as ${PATH} does.
func (f *Feature) EnvInstructions() ([]string, error) {
	var lines []string
	for _, variable := range slices.Sorted(maps.Keys(f.ContainerEnv)) {
		value := f.ContainerEnv[variable]
		if !envName().MatchString(variable) || strings.ContainsAny(value, "\r\n") {
			return nil, errors.New("its containerEnv has an invalid name or a line break")
		}
		escaped := strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(value)
		lines = append(lines, "ENV "+variable+`="`+escaped+`"`)
	}
	return lines, nil
}
