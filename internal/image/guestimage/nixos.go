package guestimage

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/vivarium-sandbox/vivarium/config"
	"github.com/vivarium-sandbox/vivarium/internal/image/hostimage"
	"github.com/vivarium-sandbox/vivarium/internal/image/nix"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostfs"
)

// nixOSBuilder makes the image "nixos", which Nix builds from the sandbox's generated flake.
type nixOSBuilder struct{}

func (nixOSBuilder) Plan(_ context.Context, request PlanRequest) Plan {
	binDirOf := func(name string) string { return "/etc/vivarium/tools/" + name + "/bin" }
	return Plan{Image: Image{
		Kind:        config.NixOSImage,
		RunsSystemd: true,
		HasNixStore: true,
		Tools:       Tools{AgentBinDirs: agentBinDirs(request.Sandbox, binDirOf)},
	}}
}

func (nixOSBuilder) Build(ctx context.Context, image *Image, request BuildRequest) error {
	if err := checkInputs(request.Inputs, request.Shares); err != nil {
		return err
	}

	flake := request.Files.Flake()
	boot, err := nix.Build(ctx, flake, request.Inputs, request.Progress)
	if err != nil {
		return nix.ExplainFailure(ctx, err, request.Sandbox, flake, request.Inputs)
	}
	image.Boot = boot
	isVM := boot.Root == "" // Nix builds a root directory only for a container.
	if isVM {
		// A VM needs nothing but the disks that Nix has built.
		return nil
	}

	image.StoreNames, err = readStoreNames(boot.Closure)
	if err != nil {
		return err
	}
	image.Files, err = hostimage.FromTree(boot.Root)
	return err
}

func (nixOSBuilder) Warnings(context.Context, *config.Sandbox, []config.Share) []string { return nil }

// checkInputs refuses a flake input that the guest can change, because the inputs also define binaries that the host
// runs, such as the hypervisor.
func checkInputs(inputs map[string]string, shares []config.Share) error {
	for name, ref := range inputs {
		// A reference to a local flake looks like "path:/some/dir?option=value".
		withoutScheme := ref[strings.IndexByte(ref, ':')+1:]
		path, _, _ := strings.Cut(withoutScheme, "?")
		path = hostfs.Resolve(filepath.Clean(path))

		for _, share := range shares {
			if share.Mode == config.ReadWrite && hostfs.FirstOverlap(path, []string{share.Source}) != "" {
				err := fmt.Errorf("input %s overlaps %s, which the guest can change", name, share.Source)
				return hint.Wrap(err, "keep the input outside every writable share")
			}
		}
	}
	return nil
}

// readStoreNames reads a file with one store path on each line, and returns the last element of each path.
func readStoreNames(closureFile string) ([]string, error) {
	paths, err := os.ReadFile(closureFile)
	if err != nil {
		return nil, err
	}
	var names []string
	for path := range strings.Lines(string(paths)) {
		names = append(names, filepath.Base(strings.TrimSpace(path)))
	}
	return names, nil
}
