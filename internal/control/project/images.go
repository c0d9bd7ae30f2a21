package project

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/guestimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/npmagent"
	"github.com/vivarium-sandbox/vivarium/internal/image/oci"
	"github.com/vivarium-sandbox/vivarium/internal/policy/trust"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/runner"
)

// This file pins container images, and finds the cached images that nothing uses. A pin is an entry of the lock file
// that maps an image reference, such as "debian:12", to a digest.

// realize builds a change's blueprint with opts. If the build has resolved image references to digests, realize pins
// those digests in the change and in the lock file.
func (p *Project) realize(ctx context.Context, c *Change, opts runner.Options) error {
	opts.Progress = p.Progress
	opts.Output = func(name string) io.Writer { return c.Dir.Log(state.OutputLog(name)) }
	opts.Approve = func(grants []trust.Grant) error { return p.approveDuringPull(c.Dir.Name, grants) }
	if err := c.Blueprint.Realize(ctx, opts); err != nil {
		return err
	}
	c.Next.Built = c.Blueprint.Built()

	pins := c.Blueprint.ImagePins()
	if maps.Equal(pins, c.Next.Sandbox.ImagePins) {
		return nil
	}
	pinned := *c.Next.Sandbox
	pinned.ImagePins = pins
	files, err := gen.Generate(&pinned)
	if err != nil {
		return err
	}
	c.Next.Sandbox = &pinned
	c.Next.Files = files
	if err := p.addPins(pins); err != nil {
		p.Progress(fmt.Sprintf(
			"warning: the image could not be pinned, so the next run asks its registry again: %v", err))
	}
	return nil
}

// approveDuringPull asks for grants that cannot be known before an image is pulled, such as the grant for a redirect to
// a private address.
func (p *Project) approveDuringPull(sandboxName string, grants []trust.Grant) error {
	return hint.Wrap(p.requireGrants(sandboxName, grants), "run this command on a terminal, or pass --trust")
}

// addPins adds pins to the lock file. If the file already pins a reference, that pin stays as it is.
func (p *Project) addPins(pins map[string]string) error {
	dir := filepath.Dir(p.Path)
	lock, err := config.LoadLock(dir)
	if err != nil {
		return err
	}
	var added []string
	for _, ref := range slices.Sorted(maps.Keys(pins)) {
		if lock.Images[ref] == "" {
			lock.Images[ref] = pins[ref]
			added = append(added, ref)
		}
	}
	if len(added) == 0 {
		return nil
	}
	if err := lock.Save(dir); err != nil {
		return err
	}
	p.Progress(fmt.Sprintf("Pinned %s in %s, which you should check in", strings.Join(added, ", "), config.LockFileName))
	return nil
}

// LatestImagePins asks the registries for the present digest of each image reference that the sandboxes use. It skips a
// reference that already names a digest. current has the pins in the lock file.
func (p *Project) LatestImagePins(
	ctx context.Context, sandboxes []*config.Sandbox, current map[string]string,
) (map[string]string, error) {
	pins := map[string]string{}
	for _, sandbox := range sandboxes {
		approve := func(grant trust.Grant) error { return p.approveDuringPull(sandbox.Name, []trust.Grant{grant}) }
		client := oci.NewClient(approve, p.Progress)
		defer client.Close()

		for _, ref := range sandbox.ImageRefs {
			if pins[ref] != "" || strings.Contains(ref, "@sha256:") {
				continue
			}
			digest, err := client.Latest(ctx, ref)
			if err != nil {
				return nil, err
			}
			pins[ref] = digest
		}
	}

	hasDevcontainer := slices.ContainsFunc(sandboxes, func(s *config.Sandbox) bool { return s.Devcontainer != nil })
	if !hasDevcontainer {
		return pins, nil
	}
	// A devcontainer's features can depend on other features, which ImageRefs does not list. Keep the rest of the current
	// pins, because they may be for those features.
	merged := maps.Clone(current)
	maps.Copy(merged, pins)
	return merged, nil
}

// imageCacheOf returns the cache paths that an applied sandbox needs for its container image.
func imageCacheOf(applied *state.Applied) ([]string, error) {
	image, imageErr := hostfs.CacheDir(oci.ImagesDir, applied.Built)
	downloads, downloadsErr := hostfs.CacheDir(oci.DownloadsDir)
	builder, builderErr := guestimage.BuilderDir(applied.Sandbox)

	paths := []string{image, builder}
	for _, ref := range applied.Sandbox.ImageRefs {
		for _, name := range oci.DownloadNames(ref, applied.Sandbox.ImageDigest(ref)) {
			paths = append(paths, filepath.Join(downloads, name))
		}
	}
	return paths, errors.Join(imageErr, downloadsErr, builderErr)
}

// unusedImages lists the images, downloads, builders and agents in the cache, except for the paths in keep and for
// whatever a running pull or build is writing.
func unusedImages(keep []string) ([]Garbage, error) {
	labels := map[string]string{
		oci.ImagesDir:      "image ",
		oci.DownloadsDir:   "download ",
		oci.BuildersDir:    "build cache ",
		npmagent.CacheName: "agent ",
	}
	var found []Garbage
	for _, kind := range slices.Sorted(maps.Keys(labels)) {
		dir, err := hostfs.CacheDir(kind)
		if err != nil {
			return nil, err
		}
		entries, _ := os.ReadDir(dir) // the directory may not exist
		for _, entry := range entries {
			path := filepath.Join(dir, entry.Name())
			isBusy := hostfs.IsBeingMade(path) || hostfs.IsLocked(filepath.Join(path, guestimage.BuilderLock))
			// keep covers only applied sandboxes, but `vivarium run` needs no apply. So an agent also stays for a day
			// after its last use.
			isRecentAgent := kind == npmagent.CacheName && !isCollectable(kind, entry)
			if !entry.IsDir() || isBusy || isRecentAgent || slices.Contains(keep, path) {
				continue
			}
			found = append(found, Garbage{
				What:   labels[kind] + path,
				Remove: func(ctx context.Context) error { return hostfs.RemoveMade(ctx, path) },
			})
		}
	}
	return found, nil
}

// LeftChangesWarning is the warning for [Change.LeavesSystemChanges].
const LeftChangesWarning = "warning: the new image starts without what the guest has changed " +
	"outside its home directory\n" +
	"hint: those files stay on the disk, where root finds them in " + proto.DiskDir + "/roots"

// LeavesSystemChanges reports whether the change replaces the container image of a persistent sandbox. The guest's
// changes to the old image's system files are then left behind.
func (c *Change) LeavesSystemChanges() bool {
	if c.Last == nil || !c.Last.Sandbox.Persistent {
		return false
	}
	replacesImage := c.Last.Image.IsContainerImage() && c.Next.Built != c.Last.Built
	return replacesImage && !c.Plan.DropsDisk && runner.HasDisk(c.Dir.Root)
}
