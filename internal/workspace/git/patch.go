package git

import (
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/aymanbagabas/go-udiff"
)

// MaxPatchFileSize is the size of the largest file whose content a patch shows.
const MaxPatchFileSize = 1 << 20

// A PatchFile is one side of a patch.
type PatchFile struct {
	Mode fs.FileMode
	Size int64
	// Text is the content of a regular file that is not too large to show, or the target of a symbolic link.
	Text string
}

// FormatPatch returns the change of one file as a diff in git's format. oldFile is nil for a new file, and newFile is
// nil for a deleted file, but they must not both be nil. For a binary or very large file, the diff has a "Not shown"
// line, which ends with caveat.
func FormatPatch(name string, oldFile, newFile *PatchFile, caveat string) string {
	oldLabel := "a/" + name
	newLabel := "b/" + name
	header := "diff --git " + oldLabel + " " + newLabel + "\n"
	switch {
	case oldFile == nil:
		header += "new file mode " + FormatMode(newFile.Mode) + "\n"
		oldLabel = os.DevNull
	case newFile == nil:
		header += "deleted file mode " + FormatMode(oldFile.Mode) + "\n"
		newLabel = os.DevNull
	case FormatMode(oldFile.Mode) != FormatMode(newFile.Mode):
		header += "old mode " + FormatMode(oldFile.Mode) + "\nnew mode " + FormatMode(newFile.Mode) + "\n"
	}

	var texts [2]string // the old text and the new text
	for i, file := range []*PatchFile{oldFile, newFile} {
		if file == nil {
			continue
		}
		if file.Size > MaxPatchFileSize || strings.ContainsRune(file.Text, 0) {
			return header + fmt.Sprintf("Not shown: the file is binary or over 1 MiB (%d bytes)%s\n", file.Size, caveat)
		}
		texts[i] = file.Text
	}
	return header + udiff.Unified(oldLabel, newLabel, texts[0], texts[1])
}

// FormatMode returns a file's mode as git writes it. Special files, which git cannot store, get the mode of a pipe.
func FormatMode(mode fs.FileMode) string {
	switch {
	case mode.IsRegular() && mode&0o111 != 0:
		return "100755"
	case mode.IsRegular():
		return "100644"
	case mode.Type() == fs.ModeSymlink:
		return "120000"
	case mode.IsDir():
		return "040000"
	}
	return "010000"
}
