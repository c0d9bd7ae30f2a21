package imagebuild

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/image/devcontainer"
	"github.com/vivarium-sandbox/vivarium/internal/image/oci"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// This file installs devcontainer features, which are add-ons that each bring an install script. They are installed by
// a second build, whose generated Dockerfile starts from the image of the first build.

// Features are the features of a devcontainer, with everything that they depend on.
type Features struct {
	// Settings are the properties of the devcontainer.json. They name the users that the features are installed for.
	Settings devcontainer.Metadata
	// ordered is in the order of installation once [LoadFeatures] has returned.
	ordered []*devcontainer.Feature
	// sources holds each feature's files, by the feature's ID.
	sources map[string]FeatureSource
}

// A FeatureSource holds the files of a feature. Exactly one field is set.
type FeatureSource struct {
	// Archive is the path of a tar archive, which may be compressed.
	Archive string
	Local   *Context
}

// maxFeatures keeps a feature from making the host follow dependencies without end.
const maxFeatures = 100

// LoadFeatures reads the wanted features and their dependencies, and sorts them. order is the devcontainer.json's
// overrideFeatureInstallOrder. fetch returns the files of the feature with an ID.
func LoadFeatures(
	wanted map[string]devcontainer.Options, order []string, fetch func(id string) (FeatureSource, error),
) (*Features, error) {
	f := &Features{sources: map[string]FeatureSource{}}
	if err := f.load(wanted, fetch); err != nil {
		return nil, err
	}
	var err error
	f.ordered, err = devcontainer.InstallOrder(f.ordered, order)
	return f, err
}

func (f *Features) load(wanted map[string]devcontainer.Options, fetch func(string) (FeatureSource, error)) error {
	for _, id := range slices.Sorted(maps.Keys(wanted)) {
		isSame := func(other *devcontainer.Feature) bool { return other.ID == id && maps.Equal(other.Given, wanted[id]) }
		if slices.ContainsFunc(f.ordered, isSame) {
			continue
		}
		if len(f.ordered) == maxFeatures {
			return fmt.Errorf("there are more than %d features, counting their dependencies", maxFeatures)
		}

		source, err := fetch(id)
		if err != nil {
			return err
		}
		feature, err := source.describe(id, wanted[id])
		if err != nil {
			return fmt.Errorf("feature %s: %w", id, err)
		}
		f.ordered = append(f.ordered, feature)
		f.sources[id] = source
		if err := f.load(feature.DependsOn, fetch); err != nil {
			return err
		}
	}
	return nil
}

// describe reads the feature's devcontainer-feature.json.
func (s FeatureSource) describe(id string, options devcontainer.Options) (*devcontainer.Feature, error) {
	content, err := s.readDescription()
	if err != nil {
		return nil, err
	}
	return devcontainer.ParseFeature(id, options, string(textfile.Decode(content)))
}

func (s FeatureSource) readDescription() ([]byte, error) {
	const maxSize, maxArchiveSize = 1 << 20, 1 << 30
	if s.Local != nil {
		if !slices.Contains(s.Local.paths, devcontainer.FeatureFile) {
			return nil, fmt.Errorf("%s has no %s", s.Local.dir, devcontainer.FeatureFile)
		}
		return []byte(hostfs.ReadHead(filepath.Join(s.Local.dir, devcontainer.FeatureFile))), nil
	}

	archive, err := oci.OpenArchive(s.Archive)
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	content, err := oci.FindMember(io.LimitReader(archive, maxArchiveSize), devcontainer.FeatureFile)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(content, maxSize))
}

// addTo adds the feature's files to archive, under the given name. That entry is a directory for a local feature, and a
// nested tar archive for a downloaded feature. The ADD instruction of a Dockerfile gives the same result for both.
func (s FeatureSource) addTo(archive transfer.Archive, name string) error {
	if s.Local != nil {
		return s.Local.addTo(archive, name)
	}
	root, err := os.OpenRoot(filepath.Dir(s.Archive))
	if err != nil {
		return err
	}
	defer root.Close()
	return archive.File(name, root, filepath.Base(s.Archive))
}

// installFeatures installs the features in the image that was built last, whose configuration is base.
// It returns the configuration of the result.
func (b builder) installFeatures(ctx context.Context, base oci.Config) (oci.Config, error) {
	features := b.Features
	metadata := devcontainer.ParseLabel(base.Labels[devcontainer.Label])
	containerUser, remoteUser := devcontainer.Users(append(slices.Clone(metadata), features.Settings), base.User)

	steps, featureOfStep, err := features.dockerfile()
	if err != nil {
		return oci.Config{}, err
	}
	addContext := func(archive transfer.Archive) error { return features.addContext(archive, containerUser, remoteUser) }
	failure, err := b.build(ctx, strings.Join(steps, "\n")+"\n", addContext, nil)
	if err != nil {
		return oci.Config{}, err
	}
	if failure != nil {
		return oci.Config{}, fmt.Errorf("installing the feature %s failed:\n%s", featureOfStep[failure.step], failure.detail)
	}

	result, err := b.inspect(ctx)
	if err != nil {
		return oci.Config{}, err
	}
	// The image's label records each feature's metadata, such as its entrypoint, for use when a guest boots.
	for _, feature := range features.ordered {
		entry := feature.Metadata
		entry.ContainerEnv = nil // The image has these variables already.
		metadata = append(metadata, entry)
	}
	label, _ := json.Marshal(metadata) // Metadata holds only strings and valid JSON.
	result.Labels = map[string]string{devcontainer.Label: string(label)}
	result.User = base.User // The generated Dockerfile has switched to root.
	return result, nil
}

// dockerfile returns the instructions that install the features. featureOfStep maps a step's number, counted from 1, to
// the ID of the feature that the step belongs to.
func (f *Features) dockerfile() (steps []string, featureOfStep map[int]string, err error) {
	// buildah.sh gives this name to the image that was built last.
	steps = []string{"FROM localhost/vivarium-image", "USER 0"}
	featureOfStep = map[int]string{}
	for i, feature := range f.ordered {
		env, err := feature.EnvInstructions()
		if err != nil {
			return nil, nil, fmt.Errorf("feature %s: %w", feature.ID, err)
		}
		dir := fmt.Sprint("/tmp/vivarium-feature-", i)
		install := []string{ // [Features.addContext] supplies files-N and script-N.
			fmt.Sprintf("ADD files-%d script-%[1]d/ %s/", i, dir),
			fmt.Sprintf(`RUN ["/bin/sh", "-c", "/bin/sh %s/%s && rm -rf %[1]s"]`, dir, installScriptName),
		}
		for _, step := range slices.Concat(env, install) {
			steps = append(steps, step)
			featureOfStep[len(steps)] = feature.ID
		}
	}
	return steps, featureOfStep, nil
}

const installScriptName = "vivarium-install.sh"

// addContext adds the files-N and script-N entries that the instructions of [Features.dockerfile] read.
func (f *Features) addContext(archive transfer.Archive, containerUser, remoteUser string) error {
	for i, feature := range f.ordered {
		if err := f.sources[feature.ID].addTo(archive, fmt.Sprint("context/files-", i)); err != nil {
			return err
		}
		script := fmt.Sprintf("context/script-%d/%s", i, installScriptName)
		if err := archive.Text(script, feature.InstallScript(containerUser, remoteUser)); err != nil {
			return err
		}
	}
	return nil
}
