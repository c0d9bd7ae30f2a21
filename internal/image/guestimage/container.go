package guestimage

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/guest/proto"
	"github.com/vivarium-sandbox/vivarium/internal/image/devcontainer"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/imagedisk"
	"github.com/vivarium-sandbox/vivarium/internal/image/oci"
	"github.com/vivarium-sandbox/vivarium/internal/net/certs"
	"github.com/vivarium-sandbox/vivarium/internal/policy/caps"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// containerBuilder makes a container image: an image from a registry, an archive or a Dockerfile, which a devcontainer
// may add to. The sandbox's tools and agents come from the host, as on the image "host".
type containerBuilder struct{}

func (containerBuilder) Plan(ctx context.Context, request PlanRequest) Plan {
	sandbox := request.Sandbox
	plan := Plan{Image: Image{Kind: sandbox.Image, RootOnDisk: true}}
	capabilities := caps.Of(sandbox.Backend())
	if !capabilities.Bootable || !hostinfo.RunsGuests { // The caller reports that no guest can boot.
		return plan
	}

	withRoot := capabilities.HasKernel // Only a VM has a root user.
	layout, err := hostimage.ForContainerImage(withRoot)
	if err != nil {
		plan.addProblem("image", "Cannot boot a container image", err)
		return plan
	}
	plan.addHostTools(ctx, layout, request)
	plan.Image.Tools.SharedPaths = append(plan.Image.Tools.SharedPaths, proto.HostRoot, proto.HelpersDir)
	// Tools cannot be copied into this guest while it runs. The file server patches each host executable that it serves,
	// so that the executable uses the host's dynamic loader. A plain copy would lack that patch, and would not start.
	plan.Image.Tools.Copyable = false

	recipe, err := newRecipe(sandbox)
	if err != nil {
		plan.addProblem("image", "Cannot read the image's files", err)
		return plan
	}
	plan.Image.Source = recipe.hostPath
	plan.Grants = append(plan.Grants, recipe.grants()...)
	if err := recipe.checkPaths(request.PrivateDirs); err != nil {
		plan.addProblem(recipe.setting(), "Cannot read the image's files", err)
		return plan
	}
	plan.Image.ID, err = recipe.id(ctx)
	if err != nil {
		plan.addProblem(recipe.setting(), "Cannot read the image's files", err)
	}
	if recipe.needsBuilder() && !oci.IsCached(plan.Image.ID) {
		plan.addBuilder(ctx, recipe, request.PrivateDirs)
	}
	return plan
}

func (p *Plan) addProblem(setting, summary string, err error) {
	detail := fmt.Sprintf("The cause: %s.", err)
	if advice := hint.Of(err); advice != "" {
		detail += fmt.Sprintf("\nThe fix: %s.", advice)
	}
	p.Problems = append(p.Problems, config.Problem{Setting: setting, Summary: summary, Detail: detail})
}

func (containerBuilder) Build(ctx context.Context, image *Image, request BuildRequest) error {
	if image.Root != nil { // The image has been built before.
		return nil
	}
	recipe, err := newRecipe(request.Sandbox)
	if err != nil {
		return err
	}
	// The sandbox's previous guest may still be running. Since Plan ran, that guest may have replaced the approved path
	// with a symbolic link to any other path on the host.
	if recipe.hostPath != image.Source {
		return errChanged
	}
	stored, err := recipe.produce(ctx, image, request)
	if err != nil {
		return err
	}
	disk, err := imagedisk.Open(stored.Disk)
	if err != nil {
		return hint.Wrap(err, "delete "+filepath.Dir(stored.Disk)+", and try again")
	}
	defer disk.Close()

	layout := hostimage.Layout{Exports: slices.Clone(image.Exports), Files: image.Files}
	if err := layout.AddLoader(ctx); err != nil {
		return err
	}
	image.Exports = layout.Exports
	image.Files = layout.Files
	image.Disk = stored.Disk

	env := imageEnv(stored.Env)
	userName := proto.User
	if recipe.devcontainer != nil {
		userName = image.applyDevcontainer(recipe, stored.Config, env)
		image.applyDockerOptions(stored.Config, disk, request.Progress)
	}
	if err := image.setAccount(disk, userName, request); err != nil {
		return err
	}
	image.Tools.Missing = stillMissing(image.Tools.Missing, disk, env["PATH"])
	image.Certificates = ownCertificates(env, disk)
	image.exportHostCertificates()
	// Agents' tasks run in jails. There, as in a container, the image's directories are read-only.
	hasReadOnlyImage := len(request.Sandbox.Agents) > 0 || request.Sandbox.InContainer()
	if hasReadOnlyImage && !image.RunsAsRoot {
		moveDownloadsToHome(env, disk)
	}
	adaptEnv(env)
	image.Boot.Env = env
	return nil
}

func (containerBuilder) Warnings(ctx context.Context, sandbox *config.Sandbox, shares []config.Share) []string {
	return slices.Concat(sandbox.Warnings(), hostBuilder{}.Warnings(ctx, sandbox, shares))
}

// exportHostCertificates lets the guest read the host's CA certificates from the file server. Sending them over the
// control channel would slow down every start.
func (i *Image) exportHostCertificates() {
	const name = "certificates"
	if path := certs.SystemPath(); path != "" {
		i.Exports = append(i.Exports, proto.Export{Name: name, Path: hostfs.Resolve(path)})
		i.HostCertificates = proto.FilesDir + "/" + name
	}
}

// stillMissing returns the entries of missing whose command the image lacks too. missing maps each package that the
// host lacks to its command, and imagePath is the image's PATH.
func stillMissing(missing map[string]string, disk *imagedisk.Disk, imagePath string) map[string]string {
	missing = maps.Clone(missing)
	maps.DeleteFunc(missing, func(_, command string) bool {
		hasCommand := func(dir string) bool { return disk.HasFile(path.Join(dir, command)) }
		return slices.ContainsFunc(filepath.SplitList(imagePath), hasCommand)
	})
	return missing
}

// applyDevcontainer adds a devcontainer's variables to env, and sets the image's lifecycle commands. It merges the
// devcontainer.json with the metadata in the image's label, and returns the user that commands should run as.
func (i *Image) applyDevcontainer(r *recipe, stored oci.Config, env map[string]string) string {
	fromImage := devcontainer.ParseLabel(stored.Labels[devcontainer.Label])
	entries := append(slices.Clone(fromImage), r.devcontainer.Metadata)
	variablesOf := func(entryIndex int) devcontainer.Variables {
		variables := r.variables
		variables.ContainerEnv = maps.Clone(env)
		// The user has approved the host's variables only for the project's devcontainer.json, so the entries from the
		// image's label do not get them.
		isFromImage := entryIndex < len(fromImage)
		if isFromImage {
			variables.LocalEnv = nil
		}
		return variables
	}
	addToEnv := func(entryIndex int, values map[string]string) {
		variables := variablesOf(entryIndex)
		for name, value := range values {
			isValid := name != "" && !strings.ContainsAny(name, "=\x00") && !strings.ContainsRune(value, 0)
			if isValid {
				env[name] = variables.Substitute(value)
			}
		}
	}

	// Every containerEnv is set before any remoteEnv, since a remoteEnv may refer to those variables or override them.
	for n, entry := range entries {
		addToEnv(n, entry.ContainerEnv)
	}
	for n, entry := range entries {
		addToEnv(n, entry.RemoteEnv)
	}
	var lifecycle devcontainer.Lifecycle
	for n, entry := range entries {
		lifecycle.Add(entry, variablesOf(n))
	}

	folder := r.variables.Substitute("${containerWorkspaceFolder}")
	i.WorkDir = folder
	if script := lifecycle.CreateScript(); script != "" {
		i.CreateCommand = []string{"sh", "-c", enterFolder + script, "devcontainer", folder}
	}
	if script := lifecycle.StartScript(); script != "" {
		// The script runs as a service, and a service that fails is restarted. The specification runs these commands only
		// once for each start, so the script reports a failure and then exits successfully.
		script = "(\n" + script + "\n) || echo \"vivarium: the command ended with status $?\""
		i.StartCommand = []string{"sh", "-c", enterFolder + script, "devcontainer", folder}
	}

	_, remoteUser := devcontainer.Users(entries, stored.User)
	return r.variables.Substitute(remoteUser)
}

// applyDockerOptions sets the volumes that the image's label asks for, and tells the user that the label's other
// options for Docker are ignored.
func (i *Image) applyDockerOptions(stored oci.Config, disk *imagedisk.Disk, progress func(string)) {
	volumes, ignored := devcontainer.SplitDockerOptions(devcontainer.ParseLabel(stored.Labels[devcontainer.Label]))
	// A volume is left out if the image has files at its path, because the volume would hide those files. The directory
	// then stays in the image's overlay, which is stored on the guest's disk too.
	i.Volumes = slices.DeleteFunc(volumes, disk.HasContent)
	if len(ignored) > 0 {
		names := termtext.Line(strings.Join(ignored, ", "))
		progress("Ignoring what the image and its features ask of Docker: " + names)
	}
}

// enterFolder is the first line of a script whose $1 is the workspace folder. The line changes to that directory only
// if it exists, because a guest may have no workspace.
const enterFolder = "if [ -d \"$1\" ]; then cd \"$1\"; fi\n"

// setAccount chooses which of the image's users is the guest's ordinary user. userName is a name or a numeric ID.
// If it stands for root, the ordinary user is [proto.User], and commands run as root where the sandbox allows that.
func (i *Image) setAccount(disk *imagedisk.Disk, userName string, request BuildRequest) error {
	if userName == "root" || userName == "0" {
		userName = proto.User
		isVM := caps.Of(request.Sandbox.Backend()).HasKernel
		// vivarium commits the work in a clone as the ordinary user, which would fail on files that root had written.
		i.RunsAsRoot = isVM && request.Sandbox.Workspace.Mode != config.Clone
		if !i.RunsAsRoot {
			request.Progress(`warning: the devcontainer's user is root, but commands run as "agent", ` +
				"because the sandbox is not a VM or its workspace is a clone")
		}
	}

	accounts, err := newAccounts(disk.ReadText("/etc/passwd"), disk.ReadText("/etc/group"), userName)
	if errors.Is(err, errNoSuchUser) {
		return hint.Wrap(fmt.Errorf("the image has no user %q", userName), "correct remoteUser in the devcontainer.json")
	}
	if err != nil {
		return err
	}
	i.Root = &proto.Root{
		ID:       hostfs.Key(i.ID, accounts.user.Name),
		Files:    append(accounts.files(), essentialFiles()...),
		Account:  accounts.user,
		Modprobe: hostimage.Modprobe,
	}
	return nil
}
