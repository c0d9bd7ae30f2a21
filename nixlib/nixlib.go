// Package nixlib holds the NixOS modules that generated flakes import.
package nixlib

import "embed"

// Files are the modules, by the names they have in a flake's nixlib folder.
//
//go:embed *.nix
var Files embed.FS
