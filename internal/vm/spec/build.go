package spec

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/gen"
	"github.com/vivarium-sandbox/vivarium/internal/image/guestimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/initramfs"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/vm/backend"
	"github.com/vivarium-sandbox/vivarium/internal/workspace/git"
)

// Built is what [Resolved.Build] has found and built, in addition to the image.
type Built struct {
	Boot backend.Boot
	// Shell is nil unless the sandbox has a dev shell.
	Shell *nix.Shell
	User  UserSettings
}

// UserSettings are the user's own settings that carry over into the guest.
type UserSettings struct {
	Git  git.UserSettings
	Zone hostinfo.TimeZone
	// Locale holds NAME=VALUE entries.
	Locale []string
}

// Build builds or fetches everything that the guest boots from, and reuses what was built before. The caller sets
// request.Inputs and the request's callback functions, and Build sets the other fields.
func (r *Resolved) Build(ctx context.Context, request guestimage.BuildRequest) error {
	progress := request.Progress
	// Reading the user's settings starts several commands, so it runs concurrently with the build to save time.
	userSettings := make(chan UserSettings, 1)
	hasHostLocales := r.Image.UsesHostSystem
	declared := r.Sandbox // addImageSettings replaces r.Sandbox meanwhile.
	go func() { userSettings <- readUserSettings(ctx, declared, hasHostLocales) }()

	supervisor, err := initramfs.FindSupervisor()
	if err != nil {
		return err
	}

	request.Sandbox = r.Sandbox
	request.Files = r.Files
	request.Shares = r.Workspace.Shares
	image := r.Image
	if err := guestimage.For(image.Kind).Build(ctx, &image, request); err != nil {
		return err
	}
	if err := r.addImageSettings(image); err != nil {
		return err
	}

	built := &Built{Boot: backend.Boot{Boot: image.Boot, Supervisor: supervisor, ImageDisk: image.Disk}}
	if err := r.Backend().Complete(ctx, &built.Boot, r.Sandbox, progress); err != nil {
		return err
	}
	if built.Boot.HostKernel != nil {
		image.AddKernelModules(*built.Boot.HostKernel)
	}

	if r.Sandbox.Devshell != "" {
		built.Shell, err = nix.BuildShell(ctx, r.Sandbox.Dir, r.Sandbox.Devshell, progress)
		if err != nil {
			return err
		}
	}

	built.User = <-userSettings
	r.Image = image
	r.Built = built
	r.findSetupLayer(ctx, request.Inputs)
	for _, warning := range r.warnings(ctx) {
		progress(warning)
	}
	return nil
}

// InstallAgents installs into the cache each agent that the guest would otherwise lack. It returns a map from each such
// agent's npm package to its version. If an agent cannot be installed, InstallAgents only prints a warning. The caller
// sets the same fields of request as for [Resolved.Build].
func (r *Resolved) InstallAgents(ctx context.Context, request guestimage.BuildRequest) (map[string]string, error) {
	request.Sandbox = r.Sandbox
	image := r.Image
	// Whether a container image has an agent of its own is known only once the image is built.
	if image.Kind.IsContainerImage() && len(image.MissingAgents(r.Sandbox)) > 0 {
		if err := guestimage.For(image.Kind).Build(ctx, &image, request); err != nil {
			return nil, err
		}
	}

	installed := map[string]string{}
	for _, agent := range image.MissingAgents(r.Sandbox) {
		err := guestimage.InstallAgent(ctx, agent, request)
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if err != nil {
			advice := cmp.Or(hint.Of(err), "the next `vivarium apply` tries again")
			request.Progress(fmt.Sprintf("warning: %s could not be installed: %v\nhint: %s", agent, err, advice))
			continue
		}
		installed[agent.NPMPackage] = agent.Version
	}
	return installed, nil
}

// addImageSettings gives the sandbox the settings that are known only after its container image has been pulled or
// built: the digests that the image's references resolved to, and the commands of its devcontainer.
func (r *Resolved) addImageSettings(image guestimage.Image) error {
	if isContainerImage := image.Root != nil; !isContainerImage {
		return nil
	}
	sandbox := *r.Sandbox
	sandbox.ImagePins = image.Pins
	sandbox.Setup = setupWith(sandbox.Setup, image.CreateCommand)
	isDevcontainerService := func(service config.Service) bool { return service.Name == config.DevcontainerService }
	if image.StartCommand != nil && !slices.ContainsFunc(sandbox.Services, isDevcontainerService) {
		service := config.Service{Name: config.DevcontainerService, Command: image.StartCommand}
		sandbox.Services = append(slices.Clone(sandbox.Services), service)
	}

	var err error
	r.Sandbox = &sandbox
	r.Files, err = gen.Generate(r.Sandbox)
	return err
}

// setupWith combines a sandbox's declared setup with its devcontainer's command. Both may be nil. If the declared setup
// has a command, that command wins.
func setupWith(declared *config.Setup, command []string) *config.Setup {
	switch {
	case declared != nil && declared.Command != nil:
		return declared
	case command == nil: // Neither has a command, so there is no setup.
		return nil
	case declared == nil:
		return &config.Setup{Command: command}
	default:
		return &config.Setup{Command: command, Allow: declared.Allow, Inputs: declared.Inputs}
	}
}

func readUserSettings(ctx context.Context, sandbox *config.Sandbox, hasHostLocales bool) UserSettings {
	user := UserSettings{Git: git.ReadUserSettings(ctx, sandbox), Zone: hostinfo.LocalTimeZone()}
	if hasHostLocales {
		user.Locale = hostinfo.Locale(ctx)
	}
	return user
}

// Hardware returns the description of the guest that a backend needs, except for the devices, which the caller adds.
// [Resolved.Build] must have succeeded. throwaway says that the disk will not outlive the guest.
func (r *Resolved) Hardware(throwaway bool) backend.Spec {
	sandbox := r.Sandbox
	return backend.Spec{
		Boot:     r.Built.Boot,
		CPUs:     sandbox.CPUs,
		Memory:   sandbox.Memory,
		PinCPUs:  sandbox.PinCPUs,
		Vsock:    sandbox.Channel == config.Vsock,
		Balloon:  !sandbox.Persistent,
		DiskSize: sandbox.Disk,
		Scratch:  throwaway,
	}
}
