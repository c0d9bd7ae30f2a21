package guestimage

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/devcontainer"
	"github.com/vivarium-sandbox/vivarium/internal/image/imagebuild"
	"github.com/vivarium-sandbox/vivarium/internal/image/imagedisk"
	"github.com/vivarium-sandbox/vivarium/internal/image/oci"
	"github.com/vivarium-sandbox/vivarium/internal/sys/fds"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// This file pulls or builds the container image of a recipe.

// produce returns the recipe's image from the cache, and first makes the image if the cache lacks it.
// It sets the ID and the pins of image.
func (r *recipe) produce(ctx context.Context, image *Image, request BuildRequest) (oci.Image, error) {
	client := oci.NewClient(request.Approve, request.Progress)
	defer client.Close()

	if image.ID == "" { // The ID depends on every reference's digest, and some reference is not pinned yet.
		for _, ref := range r.sandbox.ImageRefs {
			if _, err := r.pin(ctx, client, ref); err != nil {
				return oci.Image{}, err
			}
		}
		var err error
		image.ID, err = r.id(ctx)
		if err != nil {
			return oci.Image{}, err
		}
	}

	stored, err := oci.Make(ctx, image.ID, r.filler(ctx, client, request, image.ID))
	image.Pins = r.sandbox.ImagePins
	return stored, err
}

// pin returns the digest of a reference, and asks the registry if the reference is not pinned yet.
func (r *recipe) pin(ctx context.Context, client *oci.Client, ref string) (string, error) {
	if digest := r.sandbox.ImageDigest(ref); digest != "" {
		return digest, nil
	}
	digest, err := client.Latest(ctx, ref)
	if err != nil {
		return "", err
	}
	r.sandbox.ImagePins[ref] = digest
	return digest, nil
}

// filler returns the function that writes the image's disk: by building the image, pulling it, or reading its archive.
func (r *recipe) filler(ctx context.Context, client *oci.Client, request BuildRequest, id string) oci.Filler {
	ref := string(r.sandbox.Image)
	switch {
	case r.needsBuilder():
		return func(disk *imagedisk.Writer, _ string) (oci.Config, error) {
			return r.build(ctx, client, request, id, disk)
		}
	case r.hostPath == "": // The image is neither built nor in an archive.
		return client.FromRegistry(ctx, ref, r.sandbox.ImageDigest(ref))
	}

	return func(disk *imagedisk.Writer, _ string) (oci.Config, error) {
		request.Progress("Reading " + ref)
		imageConfig, err := r.readArchive(ctx, disk, request.Progress)
		if err != nil {
			return oci.Config{}, fmt.Errorf("reading %s: %w", ref, err)
		}
		return imageConfig, nil
	}
}

// readArchive converts the image in the recipe's archive.
func (r *recipe) readArchive(ctx context.Context, disk *imagedisk.Writer, progress func(string)) (oci.Config, error) {
	// At any time, a guest may replace the archive or its directory with a symbolic link. So the archive is opened once,
	// without following a link out of that directory, and is then read only through the open descriptor.
	dir, err := hostfs.OpenDir(filepath.Dir(r.hostPath))
	if err != nil {
		return oci.Config{}, err
	}
	defer dir.Close()
	// Without O_NONBLOCK, opening would hang if the archive had been replaced with a named pipe.
	file, err := dir.OpenFile(filepath.Base(r.hostPath), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return oci.Config{}, err
	}
	defer file.Close()

	if strings.HasPrefix(string(r.sandbox.Image), config.OCIArchivePrefix) {
		return oci.ReadOCIArchive(ctx, fds.PathOf(file), disk, progress)
	}
	return oci.ReadDockerArchive(ctx, fds.PathOf(file), disk)
}

// build downloads what the build needs, and then builds the image in the sandbox's builder guest.
func (r *recipe) build(
	ctx context.Context, client *oci.Client, request BuildRequest, id string, disk *imagedisk.Writer,
) (oci.Config, error) {
	job, err := r.newJob(ctx)
	if err != nil {
		return oci.Config{}, err
	}
	job.Progress = request.Progress
	job.CheckContext = func() error { return r.checkUnchanged(ctx, id) }
	job.Bases = map[string]string{}
	for _, ref := range job.Dockerfile.Bases() {
		job.Bases[ref], err = client.Base(ctx, ref, r.sandbox.ImageDigest(ref))
		if err != nil {
			return oci.Config{}, err
		}
	}
	if r.hasFeatures() {
		fetch := func(featureID string) (imagebuild.FeatureSource, error) {
			return r.fetchFeature(ctx, client, featureID)
		}
		job.Features, err = imagebuild.LoadFeatures(r.featureOptions(), r.devcontainer.InstallOrder, fetch)
		if err != nil {
			return oci.Config{}, err
		}
		job.Features.Settings = r.devcontainer.Metadata
	}

	dir, err := BuilderDir(r.sandbox)
	if err != nil {
		return oci.Config{}, err
	}
	onWait := func() { request.Progress("Waiting for another build") }
	lock, err := hostfs.Lock(ctx, filepath.Join(dir, BuilderLock), onWait)
	if err != nil {
		return oci.Config{}, err
	}
	defer lock.Close()

	request.Progress(fmt.Sprintf("Building the image of sandbox %q in a guest", r.sandbox.Name))
	guest, err := request.StartBuilder(ctx, builderSandbox(r.sandbox), dir)
	if err != nil {
		return oci.Config{}, fmt.Errorf("starting the builder: %w", err)
	}
	imageConfig, buildErr := imagebuild.Run(ctx, guest, job, disk)
	stopErr := guest.Stop()
	if buildErr != nil {
		return oci.Config{}, buildErr
	}
	return imageConfig, stopErr
}

// checkUnchanged returns an error unless the recipe's image still has the given ID.
func (r *recipe) checkUnchanged(ctx context.Context, id string) error {
	current, err := r.id(ctx)
	if err != nil {
		return err
	}
	if current != id {
		return errChanged
	}
	return nil
}

var errChanged = hint.Wrap(errors.New("the files of the image changed while they were being read"), "try again")

func (r *recipe) fetchFeature(ctx context.Context, client *oci.Client, id string) (imagebuild.FeatureSource, error) {
	if devcontainer.IsLocalFeature(id) {
		files, err := r.selectFeature(ctx, path.Join(path.Dir(r.sandbox.Devcontainer.Path), id))
		return imagebuild.FeatureSource{Local: files}, err
	}
	ref := devcontainer.FeatureRef(id)
	digest, err := r.pin(ctx, client, ref)
	if err != nil {
		return imagebuild.FeatureSource{}, err
	}
	archive, err := client.Feature(ctx, ref, digest)
	return imagebuild.FeatureSource{Archive: archive}, err
}

// BuilderLock is the name of a lock file in a [BuilderDir]. The lock is held while the builder runs.
const BuilderLock = "builder.lock"

// BuilderDir returns the directory that keeps the disk of a sandbox's builder guest.
func BuilderDir(sandbox *config.Sandbox) (string, error) {
	// A disk cannot shrink, so each size has a directory of its own.
	return hostfs.CacheDir(oci.BuildersDir, hostfs.Key(builderName(sandbox), sandbox.Disk.String()))
}

func builderName(sandbox *config.Sandbox) string {
	return hostfs.Key(sandbox.Dir, sandbox.File, sandbox.Name)
}

// builderSandbox returns the settings of the guest that builds a sandbox's image. That guest is always a VM on the host
// image. It gets the sandbox's CPUs, memory, disk size and network policy, but not its shares, secrets or tools.
func builderSandbox(sandbox *config.Sandbox) *config.Sandbox {
	builder := &config.Sandbox{
		Name:       "builder",
		Dir:        sandbox.Dir,
		Image:      config.HostImage,
		Isolation:  config.VM,
		Hypervisor: sandbox.Hypervisor,
		Channel:    config.Vsock,
		CPUs:       sandbox.CPUs,
		PinCPUs:    sandbox.PinCPUs,
		Memory:     sandbox.Memory,
		Disk:       sandbox.Disk,
		Tools:      []string{"buildah"},
		Workspace:  config.Share{Mode: config.NoShare},
		Network:    sandbox.Network,
	}
	if sandbox.InContainer() || sandbox.Hypervisor == config.QEMU {
		builder.Hypervisor = config.QEMU
		builder.Channel = config.Serial
	}

	builder.Network.Forwards = nil
	// The build block may allow more destinations. That matters only if the sandbox cannot reach the whole internet.
	hasBuildAllowList := sandbox.Build != nil && len(sandbox.Build.Allow) > 0
	if hasBuildAllowList && sandbox.Network.Mode != config.Internet {
		builder.Network.Mode = config.Allowlist
		builder.Network.Allow = slices.Concat(sandbox.Network.Allow, sandbox.Build.Allow)
	}
	return builder
}

// addBuilder plans the builder guest, and adds that guest's grants and problems to p.
func (p *Plan) addBuilder(ctx context.Context, r *recipe, privateDirs []string) {
	if _, err := hostcmd.Find("buildah"); err != nil {
		p.addProblem(r.setting(), "The host lacks Buildah, which builds the image in a guest", err)
		return
	}
	builder := hostBuilder{}.Plan(ctx, PlanRequest{Sandbox: builderSandbox(r.sandbox), PrivateDirs: privateDirs})
	p.Grants = append(p.Grants, builder.Grants...)
	p.Problems = append(p.Problems, builder.Problems...)
}
