// Package imagebuild builds a container image from a Dockerfile and from devcontainer features.
//
// A Dockerfile is untrusted, so Buildah runs it inside a builder guest that has none of the user's shares or secrets.
// The host sends that guest the base images and the context, and reads the finished file system back as one layer.
package imagebuild

import (
	"context"
	_ "embed" // for buildah.sh
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/dockerfile"
	"github.com/vivarium-sandbox/vivarium/internal/image/imagedisk"
	"github.com/vivarium-sandbox/vivarium/internal/image/oci"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/transfer"
)

// A Guest is a running builder guest. Its disk keeps Buildah's cache of layers from one build to the next.
type Guest struct {
	AsRoot, AsUser transfer.ExecFunc
	// Refused returns the destinations that the host has kept the guest from reaching, as entries for an allow list.
	Refused func(context.Context) []string
	Stop    func() error
	// CABundle is the guest's path of the certificates that a build's steps must trust. It is "" if the image's own
	// certificates are enough.
	CABundle string
}

// withCABundle changes a Dockerfile's text and Buildah's flags so that each step of the build trusts the
// certificates in g.CABundle. Neither the certificates nor the variables that point to them remain in the built image.
// Each stage of the returned Dockerfile has one extra step, right after its FROM.
func (g Guest) withCABundle(text string, flags []string) (string, []string, error) {
	var args []string
	for _, name := range certs.Variables {
		args = append(args, name+"="+g.CABundle)
	}
	text, err := dockerfile.WithArgs(text, args)
	mountBundle := "--volume=" + g.CABundle + ":" + g.CABundle + ":ro"
	return text, append(slices.Clip(flags), mountBundle), err
}

// A Job is everything that one build needs. All of it is on the host already.
type Job struct {
	// Name is the Dockerfile's path, for messages. It is "" if the project has no Dockerfile, and vivarium generated a
	// FROM line to install features on.
	Name       string
	Dockerfile *dockerfile.File
	Context    *Context
	Args       map[string]string
	Target     string
	// Bases maps each of the Dockerfile's bases to its directory in [oci.DownloadsDir].
	Bases map[string]string
	// Features is nil if the image has no features.
	Features *Features
	// CheckContext is called after files of the project have been sent. It returns an error if they have changed since
	// the image's ID was worked out, because the image would then be cached under the wrong ID.
	CheckContext func() error
	Progress     func(string)
}

// buildahScript defines the shell functions that a build calls in the guest.
//
//go:embed buildah.sh
var buildahScript string

// A builder runs one job in a guest.
type builder struct {
	Job
	guest Guest
}

// call returns a shell script that runs the named function of buildah.sh, and passes its own arguments on to it.
func call(function string) string { return buildahScript + "\n" + function + ` "$@"` }

// Run builds the job's image, writes its files to a disk, and returns its configuration.
func Run(ctx context.Context, guest Guest, job Job, disk *imagedisk.Writer) (oci.Config, error) {
	b := builder{Job: job, guest: guest}
	if err := guest.AsRoot.Script(ctx, nil, nil, call("prepare")); err != nil {
		return oci.Config{}, fmt.Errorf("preparing the builder: %w", err)
	}
	if err := b.buildDockerfile(ctx); err != nil {
		return oci.Config{}, err
	}
	imageConfig, err := b.inspect(ctx)
	if err != nil {
		return oci.Config{}, err
	}
	if job.Features != nil {
		imageConfig, err = b.installFeatures(ctx, imageConfig)
		if err != nil {
			return oci.Config{}, err
		}
	}

	job.Progress("Converting the image")
	if err := guest.AsRoot.Receive(ctx, nil, disk.AddLayer, call("export_files")); err != nil {
		return oci.Config{}, fmt.Errorf("converting the built image: %w", err)
	}
	return imageConfig, nil
}

func (b builder) buildDockerfile(ctx context.Context) error {
	localNames := map[string]string{}
	for _, ref := range slices.Sorted(maps.Keys(b.Bases)) {
		localName, err := b.importBase(ctx, ref)
		if err != nil {
			return fmt.Errorf("giving %s to the builder: %w", ref, err)
		}
		localNames[ref] = localName
	}

	var flags []string
	for _, name := range slices.Sorted(maps.Keys(b.Args)) {
		flags = append(flags, "--build-arg="+name+"="+b.Args[name])
	}
	if b.Target != "" {
		flags = append(flags, "--target="+b.Target)
	}

	addContext := func(archive transfer.Archive) error { return b.Context.addTo(archive, "context") }
	failure, err := b.build(ctx, b.Dockerfile.WithBases(localNames), addContext, flags)
	if err != nil {
		return err
	}
	if failure == nil {
		return nil
	}
	diagnostic := config.Diagnostic{Summary: "The build failed", Detail: failure.detail}
	diagnostic.Line, diagnostic.Snippet = b.Dockerfile.LineOf(failure.stage, failure.step)
	if diagnostic.Line > 0 {
		diagnostic.File = b.Name
	}
	return &config.Error{Diagnostics: []config.Diagnostic{diagnostic}}
}

// importBase gives Buildah a base image, unless Buildah has the image from an earlier build. It returns Buildah's name
// for the image. The guest never contacts the image's registry, so it needs no login and no network rule for the
// registry.
func (b builder) importBase(ctx context.Context, ref string) (string, error) {
	dir := b.Bases[ref]
	cacheKey := dir[strings.LastIndexByte(dir, '/')+1:]
	localName := "localhost/vivarium-base:" + cacheKey
	isImported := b.guest.AsRoot.Script(ctx, nil, nil, call("has_image"), localName) == nil
	if isImported {
		return localName, nil
	}

	root, err := os.OpenRoot(dir)
	if err != nil {
		return "", err
	}
	defer root.Close()
	b.Progress("Loading " + ref + " into the builder")
	skipNothing := func(string, os.FileMode) bool { return false }
	addFiles := func(archive transfer.Archive) error { return archive.Tree("base", root, ".", skipNothing) }
	return localName, b.guest.AsRoot.Send(ctx, addFiles, call("import_image"), localName)
}

// A failure says where and why Buildah gave up. Stages and steps count from 1.
type failure struct {
	stage, step int
	detail      string
}

// build sends a Dockerfile and its context to the guest, and builds them. addContext must add the directory "context".
// If Buildah runs and fails, build returns a *failure and a nil error. Both results are nil if the build succeeds.
func (b builder) build(
	ctx context.Context, text string, addContext func(transfer.Archive) error, flags []string,
) (*failure, error) {
	needsCABundle := b.guest.CABundle != ""
	if needsCABundle {
		var err error
		text, flags, err = b.guest.withCABundle(text, flags)
		if err != nil {
			return nil, err
		}
	}
	addFiles := func(archive transfer.Archive) error {
		if err := archive.Text("Dockerfile", text); err != nil {
			return err
		}
		return addContext(archive)
	}
	if err := b.guest.AsRoot.Send(ctx, addFiles, call("receive")); err != nil {
		return nil, fmt.Errorf("sending the context to the builder: %w", err)
	}

	if err := b.CheckContext(); err != nil {
		return nil, err
	}

	log := &buildLog{progress: b.Progress, tail: &termtext.Ring{}}
	lines := termtext.NewPlainWriter(log)
	args := slices.Concat([]string{"sh", "-ec", call("build"), "vivarium"}, flags)
	status, err := b.guest.AsRoot(ctx, args, proto.Stdio{Stdout: lines, Stderr: io.Discard})
	_ = lines.Close()
	if err != nil {
		return nil, err
	}
	if status == 0 {
		return nil, nil
	}

	const shownLines = 8
	failed := &failure{stage: log.stage, step: log.step, detail: log.tail.Tail(shownLines)}
	// Buildah has counted the extra step from withCABundle, which the caller's Dockerfile does not have.
	if needsCABundle && failed.step > 1 {
		failed.step--
	}
	if refused := b.guest.Refused(ctx); len(refused) > 0 {
		failed.detail += fmt.Sprintf("\n\nThe network refused %q. Add what the build needs to its `allow`.", refused)
	}
	return failed, nil
}

// stepPattern matches the line with which Buildah announces a step. Buildah leaves out the stage if the Dockerfile has
// only one stage.
var stepPattern = lazy.Regexp(`^(?:\[(\d+)/\d+\] )?STEP (\d+)/\d+: `)

// A buildLog takes whole lines of Buildah's output, passes them on, and remembers the last step and its output.
type buildLog struct {
	progress    func(string)
	stage, step int
	tail        *termtext.Ring
}

func (l *buildLog) Write(p []byte) (int, error) {
	for line := range strings.Lines(string(p)) {
		// The prefix keeps the build's output from being mistaken for a message from vivarium.
		l.progress("  | " + strings.TrimSuffix(line, "\n"))
		match := stepPattern().FindStringSubmatch(line)
		if match == nil {
			_, _ = io.WriteString(l.tail, line)
			continue
		}
		stage, _ := strconv.Atoi(match[1]) // 0 if Buildah has left out the stage
		l.stage = max(stage, 1)
		l.step, _ = strconv.Atoi(match[2])
		l.tail = &termtext.Ring{}
	}
	return len(p), nil
}

// inspect returns the configuration of the image that was built last.
func (b builder) inspect(ctx context.Context) (oci.Config, error) {
	var imageConfig oci.Config
	read := func(r io.Reader) (err error) {
		imageConfig, err = oci.ReadConfig(r)
		return err
	}
	err := b.guest.AsRoot.Receive(ctx, nil, read, call("print_config"))
	return imageConfig, err
}
