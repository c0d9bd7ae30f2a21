package imagedisk

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/erofs/go-erofs"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

// A member is one entry of a test's layer.
type member struct {
	tar.Header
	content string
}

func file(name, content string) member {
	return member{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(content))}, content}
}

func dir(name string) member {
	return member{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}}
}

func link(typeflag byte, name, target string) member {
	return member{Header: tar.Header{Typeflag: typeflag, Name: name, Linkname: target}}
}

func layerOf(members ...member) []byte {
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	for _, m := range members {
		testenv.ExitOnError(archive.WriteHeader(&m.Header))
		_, _ = io.WriteString(archive, m.content)
	}
	_ = archive.Close() // A member may claim more content than it has.
	return layer.Bytes()
}

// write converts layers, and returns the path of the disk.
func write(t testing.TB, layers ...[]byte) (string, error) {
	disk, err := os.Create(t.TempDir() + "/disk")
	testenv.Must(t, err)
	defer disk.Close()
	w := NewWriter(disk)
	for _, layer := range layers {
		if err := w.AddLayer(bytes.NewReader(layer)); err != nil {
			return "", err
		}
	}
	return disk.Name(), w.Close()
}

// convert is like write, but has erofs-utils check the disk, and returns its files.
func convert(t *testing.T, layers ...[]byte) fs.FS {
	t.Helper()
	path, err := write(t, layers...)
	testenv.Must(t, err)
	if out, err := exec.Command(testenv.Binary("fsck.erofs"), "--extract", path).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	disk, err := Open(path)
	testenv.Must(t, err)
	t.Cleanup(func() { _ = disk.Close() })
	return disk.files
}

// describe lists a tree on one line.
func describe(t *testing.T, files fs.FS) string {
	var words []string
	testenv.Must(t, fs.WalkDir(files, ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || path == ".":
		case entry.IsDir():
			words = append(words, path+"/")
		case entry.Type() == fs.ModeSymlink:
			target, _ := fs.ReadLink(files, path)
			words = append(words, path+"->"+target)
		default:
			content, _ := fs.ReadFile(files, path)
			words = append(words, path+"="+string(content))
		}
		return err
	}))
	return strings.Join(words, " ")
}

func TestLayersAreMerged(t *testing.T) {
	lower := layerOf(file("d/a", "1"), file("d/sub/b", "2"), file("f", "3"), link(tar.TypeSymlink, "l", "/d/sub"))
	const unchanged = "d/ d/a=1 d/sub/ d/sub/b=2 f=3 l->/d/sub"
	tests := map[string]struct {
		upper []member
		want  string
	}{
		"a directory keeps its files": {[]member{dir("./d/")}, unchanged},
		"whiteouts":                   {[]member{file(".wh.d", ""), file(".wh.l", ""), file(".wh.none", "")}, "f=3"},
		"an opaque marker after its siblings": {
			[]member{file("d/sub/new", "4"), file("d/.wh..wh..opq", "")}, "d/ d/sub/ d/sub/new=4 f=3 l->/d/sub",
		},
		"a whiteout spares its own layer": {
			[]member{file("f", "4"), file(".wh.f", ""), file(".wh.d", "")}, "f=4 l->/d/sub",
		},
		"a file and a directory swap": {[]member{file("d", "4"), dir("f"), dir("l")}, "d=4 f/ l/"},
		"a path through a link":       {[]member{file("l/b", "4")}, "d/ d/a=1 d/sub/ d/sub/b=4 f=3 l->/d/sub"},
		"paths stay inside": {
			[]member{file(".wh.d", ""), link(tar.TypeSymlink, "l", "../../.."), file("l/x", "4"), file("../../y", "5")},
			"f=3 l->../../.. x=4 y=5",
		},
		"a hard link keeps a replaced file": {
			[]member{link(tar.TypeLink, "g", "f"), file("f", "4"), file(".wh.d", "")}, "f=4 g=3 l->/d/sub",
		},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			testenv.Equal(t, describe(t, convert(t, lower, layerOf(test.upper...))), test.want)
		})
	}
}

func TestAttributesAreKept(t *testing.T) {
	program := file("program", strings.Repeat("x", 3*blockSize+1))
	program.Mode, program.Uid, program.Gid = 0o4751, 100000, 70000
	program.PAXRecords = map[string]string{
		"SCHILY.xattr.security.capability":    "\x01\x00\x02",
		"SCHILY.xattr.user.note":              "n",
		"SCHILY.xattr.trusted.overlay.opaque": "y",
	}
	device := member{Header: tar.Header{Typeflag: tar.TypeChar, Name: "null", Devmajor: 1, Devminor: 3}}
	files := convert(t, layerOf(program, link(tar.TypeLink, "twin", "program"), device))

	stat := func(name string) *erofs.Stat {
		info, err := fs.Lstat(files, name)
		testenv.Must(t, err)
		return info.Sys().(*erofs.Stat)
	}
	twin := stat("twin")
	testenv.Equal(t, fmt.Sprintf("%v %d:%d %d %d %q", twin.Mode, twin.UID, twin.GID, twin.Size, twin.Nlink, twin.Xattrs),
		`urwxr-x--x 100000:70000 12289 2 map["security.capability":"\x01\x00\x02" "user.note":"n"]`)
	testenv.Equal(t, fmt.Sprint(twin.Ino == stat("program").Ino, stat("null").Rdev), "true 259")
}

func TestEveryNameOfALargeDirectoryIsFound(t *testing.T) {
	var members []member
	for i := range 2000 {
		// Some of these names sort before "." and "..".
		name := fmt.Sprint(string("!-.a"[i%4]), i, strings.Repeat("n", i%250))
		members = append(members, file(name, name))
	}
	files := convert(t, layerOf(members...))
	for _, m := range members {
		content, err := fs.ReadFile(files, m.Name)
		testenv.Must(t, err)
		testenv.Equal(t, string(content), m.content)
	}
}

func TestBadLayersAreRefused(t *testing.T) {
	huge := member{Header: tar.Header{Typeflag: tar.TypeReg, Name: "huge", Size: MaxSize + 1}}
	for want, layer := range map[string][]byte{
		"the image is too large": layerOf(huge),
		"hard link":              layerOf(link(tar.TypeLink, "passwd", "../../etc/passwd")),
		"to a directory":         layerOf(dir("d"), link(tar.TypeLink, "d/loop", "d")),
		"is not a directory":     layerOf(link(tar.TypeSymlink, "a", "a"), file("a/b", "")),
		"is too long":            layerOf(file(strings.Repeat("n", 256), "")),
		"unexpected EOF":         layerOf(file("cut", strings.Repeat("x", 2000)))[:1000],
	} {
		_, err := write(t, layer)
		testenv.ErrorContains(t, err, want)
	}
}

func TestTheNumberOfFilesIsLimited(t *testing.T) {
	merged := newTree()
	merged.fileCount = maxFiles - 2
	_, err := merged.apply(&tar.Header{Typeflag: tar.TypeReg, Name: "a/b"})
	testenv.Must(t, err)
	_, err = merged.apply(&tar.Header{Typeflag: tar.TypeReg, Name: "a/c"})
	testenv.ErrorIs(t, err, ErrTooLarge)
}

// FuzzLayer checks that whatever layer is accepted gives a disk that can be read to its end.
func FuzzLayer(f *testing.F) {
	f.Add(layerOf(file("d/a", "1"), link(tar.TypeSymlink, "l", "d"), link(tar.TypeLink, "l/b", "d/a"), file(".wh.x", "")))
	f.Fuzz(func(t *testing.T, layer []byte) {
		path, err := write(t, layer, layer)
		if err != nil {
			return
		}
		disk, err := Open(path)
		testenv.Must(t, err)
		defer disk.Close()
		describe(t, disk.files)
	})
}
