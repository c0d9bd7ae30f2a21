package initramfs

import (
	"fmt"
	"io"
	"path"

	"golang.org/x/sys/unix"
)

// writeCPIO writes members as a cpio archive, in the "newc" format that the kernel's buffer-format.rst describes.
// It ignores write errors, so w must be a buffered writer whose Flush reports them.
func writeCPIO(w io.Writer, members []member) error {
	archive := &cpioWriter{w: w, hasDir: map[string]bool{"/": true}}
	for _, m := range members {
		content, err := m.content()
		if err != nil {
			return err
		}
		archive.addDir(path.Dir(m.path))
		archive.addEntry(m.path[1:], unix.S_IFREG|0o755, content) // Names in the archive have no leading "/".
	}
	archive.addEntry("TRAILER!!!", 0, nil) // This name marks the end of a cpio archive.
	return nil
}

type cpioWriter struct {
	w         io.Writer
	lastInode int
	hasDir    map[string]bool
}

// addDir adds entries for an absolute directory and its parents, unless the archive has them already.
func (c *cpioWriter) addDir(dir string) {
	if c.hasDir[dir] {
		return
	}
	c.addDir(path.Dir(dir))
	c.hasDir[dir] = true
	c.addEntry(dir[1:], unix.S_IFDIR|0o755, nil)
}

func (c *cpioWriter) addEntry(name string, mode uint32, content []byte) {
	c.lastInode++
	nameSize := len(name) + 1 // The size includes the final NUL.
	fields := []int{
		c.lastInode,
		int(mode),
		0, 0, // user and group
		1, // number of links
		0, // modification time
		len(content),
		0, 0, 0, 0, // major and minor numbers of two devices
		nameSize,
		0, // checksum
	}

	const magic = "070701"
	header := []byte(magic)
	for _, field := range fields {
		header = fmt.Appendf(header, "%08X", field)
	}
	header = append(header, name...)
	header = append(header, 0)

	c.writePadded(header)
	c.writePadded(content)
}

// writePadded writes data, followed by zeros up to a multiple of four bytes.
func (c *cpioWriter) writePadded(data []byte) {
	padding := (4 - len(data)%4) % 4
	_, _ = c.w.Write(data)
	_, _ = c.w.Write(make([]byte, padding))
}
