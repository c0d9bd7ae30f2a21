package hostcmd

import (
	"cmp"
	"os"
	"slices"
	"strings"
)

// A Family is a group of Linux distributions that share a package manager and package names.
type Family string

// The families whose package names vivarium knows.
const (
	Debian Family = "debian"
	Ubuntu Family = "ubuntu"
	Fedora Family = "fedora"
	ArchOS Family = "arch"
	NixOS  Family = "nixos"
)

// Distribution returns the family of the host's distribution, or "" if the family is unknown.
func Distribution() Family {
	release, _ := os.ReadFile("/etc/os-release")
	return parseRelease(string(release))
}

// parseRelease returns the family that the content of an os-release file names, or "".
func parseRelease(release string) Family {
	var ids []string
	for line := range strings.Lines(release) {
		name, value, _ := strings.Cut(line, "=")
		if name == "ID" || name == "ID_LIKE" {
			ids = append(ids, strings.Fields(strings.Trim(value, "\"'\n"))...)
		}
	}

	// Ubuntu comes before Debian, because its ID_LIKE names Debian too.
	for _, family := range []Family{Ubuntu, Debian, Fedora, ArchOS, NixOS} {
		if slices.Contains(ids, string(family)) {
			return family
		}
	}
	return ""
}

// packages maps a binary to the package that provides it, if the two names differ. The entry for the family "" applies
// to every family that has no entry of its own.
var packages = map[string]map[Family]string{
	"qemu-system-x86_64": {
		"":     "qemu-system-x86",
		Fedora: "qemu-system-x86-core",
		NixOS:  "qemu_kvm",
	},
	"qemu-system-aarch64": {
		"":     "qemu-system-arm",
		Fedora: "qemu-system-aarch64-core",
		ArchOS: "qemu-system-aarch64",
		NixOS:  "qemu_kvm",
	},
	"mkfs.ext4":   {"": "e2fsprogs"},
	"bwrap":       {"": "bubblewrap"},
	"depmod":      {"": "kmod"},
	"modprobe":    {"": "kmod"},
	"nft":         {"": "nftables"},
	"rpm2archive": {"": "rpm"},
	"nix":         {Debian: "nix-setup-systemd", Ubuntu: "nix-setup-systemd"},
}

// InstallHint says how to install a binary on this host.
func InstallHint(binary string) string {
	return installHint(Distribution(), binary)
}

func installHint(family Family, binary string) string {
	name := cmp.Or(packages[binary][family], packages[binary][""], binary)
	switch family {
	case Debian, Ubuntu:
		return "sudo apt-get install " + name
	case Fedora:
		return "sudo dnf install " + name
	case ArchOS:
		return "sudo pacman -S " + name
	case NixOS:
		return "add pkgs." + name + " to environment.systemPackages"
	}
	return "install " + name + " with your package manager"
}
