package gen

import (
	"crypto/sha256"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/nix-community/go-nix/pkg/nar"
	"github.com/nix-community/go-nix/pkg/nixhash"
)

// Hash returns the hash that `nix hash path` gives a directory that holds exactly these files.
// The hash is in SRI form: "sha256-" followed by the digest in base64.
func (f Files) Hash() (string, error) {
	digest := sha256.New()
	if err := f.writeNAR(digest); err != nil {
		return "", err
	}
	return nixhash.MustNewHash(nixhash.SHA256, digest.Sum(nil)).Format(nixhash.SRI, true), nil
}

// writeNAR writes the files as a Nix archive, which is the serialisation that Nix hashes.
func (f Files) writeNAR(w io.Writer) error {
	archive, err := nar.NewWriter(w)
	if err != nil {
		return err
	}

	nodes := f.narNodes()
	for _, nodePath := range slices.SortedFunc(maps.Keys(nodes), compareByComponent) {
		text := f[strings.TrimPrefix(nodePath, "/")] // The text is empty for a directory.
		header := &nar.Header{Path: nodePath, Type: nodes[nodePath], Size: int64(len(text))}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if header.Type != nar.TypeRegular {
			continue
		}
		if _, err := io.WriteString(archive, text); err != nil {
			return err
		}
	}
	return archive.Close()
}

// narNodes returns the type of each file and of each directory above a file, keyed by its path with a leading slash.
func (f Files) narNodes() map[string]nar.NodeType {
	nodes := map[string]nar.NodeType{"/": nar.TypeDirectory}
	for name := range f {
		// Add the file, and then each directory above it, until one is already there.
		nodeType := nar.TypeRegular
		for nodePath := "/" + name; nodes[nodePath] == ""; nodePath = path.Dir(nodePath) {
			nodes[nodePath] = nodeType
			nodeType = nar.TypeDirectory
		}
	}
	return nodes
}

// compareByComponent orders paths as a Nix archive does: each directory is directly followed by its entries.
func compareByComponent(a, b string) int {
	return slices.Compare(strings.Split(a, "/"), strings.Split(b, "/"))
}
