package kernel

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostcmd"
	"github.com/vivarium-sandbox/vivarium/internal/sys/hostinfo"
	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// A source is the way to download a kernel on one family of distributions.
type source struct {
	// commands are the host commands that fetch needs.
	commands []string
	// fetch unpacks the kernel's packages into root, and may keep other files in workDir.
	fetch func(ctx context.Context, root, workDir string, progress func(string)) error
}

var sources = map[hostcmd.Family]source{
	// Debian's 6.12 kernel is tried first. It boots faster, because most of the drivers that a guest needs are built in.
	hostcmd.Debian: aptSource("linux-image-6.12-cloud-"+runtime.GOARCH, "linux-image-cloud-"+runtime.GOARCH),
	// The default kernel of Ubuntu 22.04 is 5.15, which is too old for jails.
	hostcmd.Ubuntu: aptSource("linux-image-virtual-hwe-22.04", "linux-image-virtual"),
	hostcmd.Fedora: {commands: []string{"dnf", "rpm2archive", "depmod"}, fetch: fetchWithDnf},
}

func aptSource(metapackages ...string) source {
	return source{
		commands: []string{"apt-get", "dpkg-deb", "depmod"},
		fetch: func(ctx context.Context, root, workDir string, progress func(string)) error {
			return fetchWithApt(ctx, root, workDir, progress, metapackages...)
		},
	}
}

// CheckDownload returns an error if [Get] has no way to download a kernel on this host. It contacts no server.
func CheckDownload() error {
	family := hostcmd.Distribution()
	familySource, known := sources[family]
	if !known {
		install := "install your distribution's kernel package"
		if family == hostcmd.ArchOS {
			install = "run `sudo pacman -S linux`"
		}
		err := errors.New("no kernel that a guest can use is installed, and vivarium cannot download one on this " +
			"distribution")
		return hint.Wrap(err, install+", or point VIVARIUM_KERNEL at a vmlinuz")
	}

	for _, command := range familySource.commands {
		if _, err := hostcmd.Find(command); err != nil {
			return fmt.Errorf("cannot download the guest's kernel: %w", err)
		}
	}
	return nil
}

// download unpacks the distribution's kernel into root. The package manager
// checks the signatures, and uses the host's mirrors and proxy.
func download(ctx context.Context, root string, progress func(string)) error {
	workDir := filepath.Join(root, "packages")
	if err := os.MkdirAll(workDir, 0o700); err != nil {
		return err
	}
	if err := sources[hostcmd.Distribution()].fetch(ctx, root, workDir, progress); err != nil {
		return err
	}
	progress("Indexing its modules")
	return errors.Join(indexModules(ctx, root), os.RemoveAll(workDir))
}

// indexModules runs depmod on the kernel that was unpacked into root, and checks that the kernel can run a guest.
func indexModules(ctx context.Context, root string) error {
	images := imagesIn(root)
	if len(images) == 0 {
		return errors.New("the packages hold no kernel")
	}

	// depmod looks in either lib/modules or usr/lib/modules, depending on how it was built, so both must lead to the
	// modules. The packages have only one of the two. A link cannot be made where a directory exists, so one of the two
	// Symlink calls is expected to fail, and the errors are ignored.
	_ = os.Symlink("usr/lib", filepath.Join(root, "lib"))
	_ = os.MkdirAll(filepath.Join(root, "usr/lib"), 0o755)
	_ = os.Symlink("../../lib/modules", filepath.Join(root, "usr/lib/modules"))

	k, err := locate(images[0])
	if err != nil {
		return err
	}
	if _, err := hostcmd.Run(ctx, root, "depmod", "-b", root, k.Release); err != nil {
		return err
	}
	_, err = locateAndCheck(images[0]) // The check needs the index that depmod has just written.
	return err
}

// fetchWithApt downloads the kernel of the first metapackage that apt knows, and unpacks it into root.
func fetchWithApt(ctx context.Context, root, workDir string, progress func(string), metapackages ...string) error {
	err := aptDownload(ctx, workDir, progress, nil, metapackages)
	if err != nil && ctx.Err() == nil { // The system's package lists may be stale, so try again with fresh lists.
		err = aptUpdateAndDownload(ctx, workDir, progress, metapackages)
	}
	if err != nil {
		return err
	}

	return eachPackage(workDir, ".deb", func(deb string) error {
		_, err := hostcmd.Run(ctx, workDir, "dpkg-deb", "-x", deb, root)
		return err
	})
}

// aptUpdateAndDownload is like aptDownload, but first fetches private package lists into workDir.
// The system's lists may be stale or missing, and only root can update them.
func aptUpdateAndDownload(ctx context.Context, workDir string, progress func(string), metapackages []string) error {
	progress("Reading the package lists")
	for _, dir := range []string{"/lists/partial", "/cache"} {
		if err := os.MkdirAll(workDir+dir, 0o700); err != nil {
			return err
		}
	}

	options := []string{"-o", "Dir::State::Lists=" + workDir + "/lists", "-o", "Dir::Cache=" + workDir + "/cache"}
	// The update fails if even one package source is broken, although the other sources may have the kernel. So the
	// update's error is reported only if the download fails too.
	_, updateErr := hostcmd.Run(ctx, workDir, "apt-get", append(options, "update")...)
	if err := aptDownload(ctx, workDir, progress, options, metapackages); err != nil {
		return errors.Join(err, updateErr)
	}
	return nil
}

// versionedPackage matches a line of `apt-cache depends` that names a package of one kernel release, such as
// linux-image-6.8.0-31-generic.
var versionedPackage = lazy.Regexp(`(?m)^\s+Depends: (linux-(?:image|binary|modules)-\d\S+)$`)

// aptDownload downloads into workDir the kernel packages of the first metapackage that apt knows. options are extra
// arguments for apt, and may be nil. metapackages must not be empty.
func aptDownload(ctx context.Context, workDir string, progress func(string), options, metapackages []string) error {
	for _, metapackage := range metapackages {
		names := kernelDependencies(ctx, workDir, options, metapackage)
		if len(names) == 0 {
			continue
		}
		// The package with the kernel image may in turn depend on packages such as the one with its modules.
		imagePackage := names[0]
		names = append(names, kernelDependencies(ctx, workDir, options, imagePackage)...)

		progress("Downloading " + imagePackage + " (once)")
		_, err := hostcmd.Run(ctx, workDir, "apt-get", slices.Concat(options, []string{"download"}, names)...)
		return err
	}
	return fmt.Errorf("apt knows no package %s", metapackages[len(metapackages)-1])
}

// kernelDependencies returns the versioned kernel packages that a package depends on directly.
// It returns nil for a package that apt does not know.
func kernelDependencies(ctx context.Context, workDir string, options []string, name string) []string {
	// LC_ALL=C keeps apt-cache from translating the word "Depends".
	args := slices.Concat([]string{"LC_ALL=C", "apt-cache"}, options, []string{"depends", name})
	out, _ := hostcmd.Run(ctx, workDir, "env", args...)

	var found []string
	for _, match := range versionedPackage().FindAllStringSubmatch(out, -1) {
		found = append(found, match[1])
	}
	return found
}

// fetchWithDnf downloads Fedora's kernel packages, and unpacks them into root.
func fetchWithDnf(ctx context.Context, root, workDir string, progress func(string)) error {
	progress("Downloading kernel-core (once)")
	args := []string{"download", "--arch", hostinfo.Arch(), "kernel-core", "kernel-modules-core"}
	if _, err := hostcmd.Run(ctx, workDir, "dnf", args...); err != nil {
		return err
	}
	return eachPackage(workDir, ".rpm", func(rpm string) error {
		_, err := hostcmd.Run(ctx, root, "sh", "-c", `rpm2archive - <"$1" | tar -xz`, "sh", rpm)
		return err
	})
}

// eachPackage calls unpack for each file in dir that has the given extension, and stops at the first error.
func eachPackage(dir, extension string, unpack func(path string) error) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}

	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != extension {
			continue
		}
		if err := unpack(filepath.Join(dir, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}
