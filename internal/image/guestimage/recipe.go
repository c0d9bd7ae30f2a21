package guestimage

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/devcontainer"
	"github.com/vivarium-sandbox/vivarium/internal/image/dockerfile"
	"github.com/vivarium-sandbox/vivarium/internal/image/imagebuild"
	"github.com/vivarium-sandbox/vivarium/internal/image/oci"
	"github.com/vivarium-sandbox/vivarium/internal/policy/pathrule"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/layout"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/scan"
)

// A recipe is everything that decides the content of a container image. This file reads the recipe from the host,
// without using the network. produce.go turns the recipe into the image.
type recipe struct {
	// sandbox is a copy, because the recipe modifies it: each reference that is resolved to a digest is added to
	// ImagePins.
	sandbox *config.Sandbox
	// devcontainer is nil if the sandbox has none.
	devcontainer *devcontainer.Config
	variables    devcontainer.Variables
	// hostPath is the resolved path of the archive or of the build's context, or "" if there is neither.
	hostPath string
}

func newRecipe(sandbox *config.Sandbox) (*recipe, error) {
	copied := *sandbox
	copied.ImagePins = map[string]string{}
	maps.Copy(copied.ImagePins, sandbox.ImagePins)
	r := &recipe{sandbox: &copied}

	configuredPath := sandbox.Image.ArchivePath()
	if sandbox.Image == config.DockerfileImage {
		configuredPath = sandbox.Build.Context
	}
	if configuredPath != "" {
		path, err := sandbox.HostPath(configuredPath)
		if err != nil {
			return nil, err
		}
		r.hostPath = hostfs.Resolve(path)
	}
	if sandbox.Devcontainer == nil {
		return r, nil
	}

	var err error
	r.devcontainer, err = devcontainer.Parse(sandbox.Devcontainer.Text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", sandbox.Devcontainer.Path, err)
	}
	// vivarium.hcl may mount the workspace at another target. The devcontainer's workspaceFolder then moves with it.
	target := sandbox.Workspace.Target
	if target == config.SameTarget {
		target = sandbox.Dir
	}
	folder := r.devcontainer.WorkspaceFolder
	if hostfs.Within(folder, r.devcontainer.WorkspaceTarget) {
		folder = target + strings.TrimPrefix(folder, r.devcontainer.WorkspaceTarget)
	}
	r.variables = devcontainer.Variables{ProjectDir: sandbox.Dir, WorkspaceFolder: folder, LocalEnv: map[string]string{}}
	for _, name := range r.devcontainer.LocalEnvNames() {
		if value, isSet := os.LookupEnv(name); isSet {
			r.variables.LocalEnv[name] = value
		}
	}
	return r, nil
}

// setting returns the name of the setting in vivarium.hcl that an error message about the recipe should point to.
func (r *recipe) setting() string {
	switch {
	case r.devcontainer != nil:
		return "devcontainer"
	case r.sandbox.Image == config.DockerfileImage:
		return "build.context"
	default:
		return "image"
	}
}

func (r *recipe) hasFeatures() bool { return r.devcontainer != nil && len(r.devcontainer.Features) > 0 }

func (r *recipe) isFeature(ref string) bool {
	hasRef := func(id string) bool { return devcontainer.FeatureRef(id) == ref }
	return r.hasFeatures() && slices.ContainsFunc(slices.Collect(maps.Keys(r.devcontainer.Features)), hasRef)
}

func (r *recipe) needsBuilder() bool {
	return r.sandbox.Image == config.DockerfileImage || r.hasFeatures()
}

// grants returns the grants for what the recipe uses outside the project. It does not use the network, so a pull may
// need more grants.
func (r *recipe) grants() []trust.Grant {
	var grants []trust.Grant
	for _, ref := range r.sandbox.ImageRefs {
		for _, grant := range oci.ExpectedGrants(ref) {
			// Nearly all devcontainer features are public, so pulling one is not expected to use the user's login.
			isLoginForFeature := grant.Kind == trust.Secret && r.isFeature(ref)
			if !isLoginForFeature {
				grants = append(grants, grant)
			}
		}
	}
	if r.hostPath != "" && !hostfs.Within(r.hostPath, r.sandbox.Dir) {
		grants = append(grants, trust.Grant{Kind: trust.Read, Subject: r.hostPath, For: r.setting()})
	}
	if r.devcontainer != nil {
		for _, name := range r.devcontainer.LocalEnvNames() {
			grants = append(grants, trust.ForExposedVariable(name, "devcontainer"))
		}
	}
	return grants
}

// checkPaths refuses an archive or a context that is missing, or that has vivarium's own files in it.
func (r *recipe) checkPaths(privateDirs []string) error {
	// If the sandbox boots an image that was built earlier, the archive or the context is not read at all.
	if r.hostPath == "" || oci.IsCached(r.sandbox.BuiltImage) {
		return nil
	}
	if private := hostfs.FirstOverlap(r.hostPath, privateDirs); private != "" {
		return hint.Wrap(fmt.Errorf("%s overlaps vivarium's own files in %s", r.hostPath, private), "name a narrower path")
	}
	info, err := os.Stat(r.hostPath)
	switch {
	case err != nil:
		return hint.Wrap(err, "correct the path")
	case r.needsBuilder() && !info.IsDir():
		return hint.Wrap(fmt.Errorf("%s is not a directory", r.hostPath), "correct the path")
	case !r.needsBuilder() && !info.Mode().IsRegular():
		return hint.Wrap(fmt.Errorf("%s is not a file", r.hostPath), "name the archive itself")
	}
	return nil
}

// id returns the ID of the image that the recipe makes. It returns "" if a reference is not pinned yet.
func (r *recipe) id(ctx context.Context) (string, error) {
	if oci.IsCached(r.sandbox.BuiltImage) { // The sandbox keeps an earlier image, even if its inputs have changed.
		return r.sandbox.BuiltImage, nil
	}
	parts := []string{runtime.GOARCH}
	for _, ref := range r.sandbox.ImageRefs {
		digest := r.sandbox.ImageDigest(ref)
		if digest == "" {
			return "", nil
		}
		parts = append(parts, ref, digest)
	}

	switch {
	case r.needsBuilder():
		inputs, err := r.buildInputs(ctx)
		return hostfs.Key(append(parts, inputs...)...), err
	case r.hostPath != "":
		key, err := hostfs.FileKey(r.hostPath)
		return hostfs.Key(append(parts, key)...), err
	default:
		return hostfs.Key(parts...), nil
	}
}

// buildInputs returns strings that change whenever a build could give a different result. It leaves out the digests of
// the references, which the caller adds.
func (r *recipe) buildInputs(ctx context.Context) ([]string, error) {
	job, err := r.newJob(ctx)
	if err != nil {
		return nil, err
	}
	contexts := []*imagebuild.Context{job.Context}
	settings := []any{r.dockerfileText(), job.Args, job.Target}
	if r.hasFeatures() {
		settings = append(settings,
			r.featureOptions(), r.devcontainer.InstallOrder, r.devcontainer.ContainerUser, r.devcontainer.RemoteUser)
		for _, dir := range r.sandbox.Devcontainer.FeatureDirs {
			files, err := r.selectFeature(ctx, dir)
			if err != nil {
				return nil, err
			}
			contexts = append(contexts, files)
		}
	}

	encoded, _ := json.Marshal(settings) // The settings hold only strings.
	// The builder's name gives each sandbox an image of its own. Sandboxes must not share an image, because each builds
	// with its own network policy and builder guest.
	inputs := []string{builderName(r.sandbox), string(encoded)}
	for _, files := range contexts {
		hash, err := files.Hash(ctx)
		if err != nil {
			return nil, err
		}
		inputs = append(inputs, hash)
	}
	return inputs, nil
}

// dockerfileText returns the Dockerfile to build. If the sandbox only adds features to an existing image, that is a
// single FROM line.
func (r *recipe) dockerfileText() string {
	if r.sandbox.Image == config.DockerfileImage {
		return r.sandbox.Build.Text
	}
	return "FROM " + string(r.sandbox.Image) + "\n"
}

// newJob returns a build job with the fields that need no download: the Dockerfile, its arguments and its context.
func (r *recipe) newJob(ctx context.Context) (imagebuild.Job, error) {
	job := imagebuild.Job{Args: map[string]string{}}
	selection := imagebuild.Selection{Dir: r.sandbox.Dir}
	// staticArgs are the build arguments without the values of the host's environment variables. The Dockerfile is parsed
	// with them, so that such a variable cannot change a FROM line to an image that was never pinned or approved.
	var staticArgs map[string]string
	if r.sandbox.Image == config.DockerfileImage {
		build := r.sandbox.Build
		job.Name = build.Dockerfile
		job.Target = build.Target
		job.Args = r.substitute(build.Args, r.variables)
		staticArgs = r.substitute(build.Args, devcontainer.Variables{})
		selection.Dir = r.hostPath
		selection.IgnoreFiles = []string{
			filepath.Join(r.sandbox.Dir, build.Dockerfile+".dockerignore"),
			filepath.Join(r.hostPath, ".containerignore"),
			filepath.Join(r.hostPath, ".dockerignore"),
		}
	}

	var err error
	job.Dockerfile, err = dockerfile.Parse(r.dockerfileText(), staticArgs, job.Target)
	if err != nil {
		return job, fmt.Errorf("%s: %w", job.Name, err)
	}
	selection.Sources = job.Dockerfile.Sources
	job.Context, err = r.selectVisible(ctx, selection)
	if err != nil {
		return job, fmt.Errorf("reading the context %s: %w", selection.Dir, err)
	}
	return job, nil
}

// substitute returns values with a devcontainer's variables filled in. Without a devcontainer, it substitutes nothing.
func (r *recipe) substitute(values map[string]string, variables devcontainer.Variables) map[string]string {
	result := maps.Clone(values)
	if r.devcontainer == nil {
		return result
	}
	for name, value := range values {
		result[name] = variables.Substitute(value)
	}
	return result
}

func (r *recipe) featureOptions() map[string]devcontainer.Options {
	features := map[string]devcontainer.Options{}
	for id, options := range r.devcontainer.Features {
		features[id] = r.substitute(options, r.variables)
	}
	return features
}

// selectFeature returns the files of a feature in the project. dir is relative to the project's directory.
func (r *recipe) selectFeature(ctx context.Context, dir string) (*imagebuild.Context, error) {
	resolved := hostfs.Resolve(filepath.Join(r.sandbox.Dir, dir))
	if !hostfs.Within(resolved, r.sandbox.Dir) || !slices.Contains(r.sandbox.Devcontainer.FeatureDirs, dir) {
		return nil, hint.Wrap(fmt.Errorf("the feature %s is not among the project's own", dir),
			"keep the feature in the project, and list it in the devcontainer.json")
	}
	return r.selectVisible(ctx, imagebuild.Selection{Dir: resolved, Sources: []string{"."}})
}

// selectVisible lists the files of a selection, leaving out the files that are hidden from the guest. Otherwise the
// guest could get a hidden file through its image.
func (r *recipe) selectVisible(ctx context.Context, selection imagebuild.Selection) (*imagebuild.Context, error) {
	// Git's config files may hold passwords. The file server would strip the passwords, but a build's files do not pass
	// through the file server. So a build does not get the config files at all.
	gitConfigs := []string{"**/.git/**/config", "**/.git/**/config.worktree"}
	dirs := slices.Compact([]string{r.sandbox.Dir, selection.Dir})
	var roots []pathrule.Root
	for _, dir := range dirs {
		hide := slices.Concat(gitConfigs, layout.SecretPatterns(r.sandbox, dir))
		roots = append(roots, pathrule.Root{Path: dir, Hide: hide})
	}
	hasHidePatterns := false
	for _, share := range append([]config.Share{r.sandbox.Workspace}, r.sandbox.Shares...) {
		if source, err := r.sandbox.HostPath(share.Source); err == nil && len(share.Hide) > 0 {
			roots = append(roots, pathrule.Root{Path: hostfs.Resolve(source), Hide: share.Hide})
			hasHidePatterns = true
		}
	}
	selection.Hidden = pathrule.Compile(roots, pathrule.Findings{})

	// If a hidden path is a symbolic link, its target must be hidden too, and only a scan finds such links. An incomplete
	// scan is an error, or a guest could expose the target by making the link's directory unreadable.
	if hasHidePatterns && len(selection.Sources) > 0 {
		const noHeldDir, forceScan = "", true
		result, err := scan.New(scan.Scope{Roots: roots, Dirs: dirs}, noHeldDir).Current(ctx, forceScan)
		if err != nil {
			return nil, hint.Wrap(err, "make that directory readable, so that vivarium can look for hidden files in it")
		}
		selection.Hidden = result.Rules()
	}
	return imagebuild.Select(selection)
}
