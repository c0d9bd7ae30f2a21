package hostinfo

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// TerminalEnv returns the NAME=VALUE entries that describe the user's terminal. A terminal such as kitty or Ghostty
// keeps its terminfo entry outside /usr, where no guest can see it, so TerminalEnv passes the whole entry in TERMINFO.
func TerminalEnv() []string {
	name := cmp.Or(os.Getenv("TERM"), "xterm-256color")
	env := []string{"TERM=" + name, "COLORTERM=" + os.Getenv("COLORTERM")}

	entry := findTerminfo(name)
	if entry == nil {
		return env
	}
	return append(env, "TERMINFO=b64:"+base64.URLEncoding.EncodeToString(entry))
}

// findTerminfo returns a terminal's compiled terminfo entry from the user's own directories or from /etc, or nil. name
// must not be empty.
func findTerminfo(name string) []byte {
	if strings.Contains(name, "/") {
		return nil
	}

	home, _ := os.UserHomeDir() // Without a home directory, that part of the search finds nothing.
	dirs := []string{os.Getenv("TERMINFO"), home + "/.terminfo"}
	dirs = append(dirs, filepath.SplitList(os.Getenv("TERMINFO_DIRS"))...)
	dirs = append(dirs, "/etc/terminfo")

	// The subdirectory is named after the first letter, or on some file systems after that letter's hexadecimal code.
	subdirs := []string{name[:1], fmt.Sprintf("%02x", name[0])}
	for _, dir := range dirs {
		if !filepath.IsAbs(dir) {
			continue
		}
		for _, subdir := range subdirs {
			content, _ := os.ReadFile(filepath.Join(dir, subdir, name))
			if hasTerminfoMagic(content) {
				return content
			}
		}
	}
	return nil
}

// hasTerminfoMagic reports whether content starts like a compiled terminfo entry. The entry is passed to the guest, so
// without this check a symlink in a terminfo directory could give the guest any of the user's files.
func hasTerminfoMagic(content []byte) bool {
	legacyMagic := []byte{0x1a, 0x01}
	extendedMagic := []byte{0x1e, 0x02} // This format has 32-bit numbers; see term(5).
	return bytes.HasPrefix(content, legacyMagic) || bytes.HasPrefix(content, extendedMagic)
}
