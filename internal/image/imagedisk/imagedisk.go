// Package imagedisk turns the layers of a container image into one read-only disk, in Linux's EROFS format.
//
// Layers are untrusted, so nothing in them ever becomes a file on the host. A [Writer] appends the content of each file
// to the disk as the layer streams past, and keeps the directory tree in memory. It writes the tree last.
package imagedisk

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/termtext"
)

// These limits hold for all the layers of an image together, including files that a later layer deletes.
const (
	// MaxSize limits the unpacked size of the layers, in bytes.
	MaxSize = 32 << 30
	// maxFiles limits the number of files, directories and links.
	maxFiles = 2_000_000
	// maxText limits the total size of names, link targets and extended attributes, in bytes.
	maxText = 256 << 20
)

// ErrTooLarge is the error for an image that is past one of the limits.
var ErrTooLarge = hint.Wrap(
	errors.New("the image is too large: the limits are 32 GiB unpacked, 2 million files, 256 MiB of names, "+
		"and 256 MiB for a feature"), "use a smaller image")

// A Writer writes one disk.
type Writer struct {
	file *os.File
	out  *bufio.Writer
	// size is how many bytes have been written to out.
	size int64
	tree *tree
	// copyBuffer is reused for the content of every file.
	copyBuffer []byte
	// readBudget is how many more bytes of layers may be read.
	readBudget int64
}

// NewWriter returns a Writer that fills an empty file.
func NewWriter(file *os.File) *Writer {
	w := &Writer{file: file, out: bufio.NewWriterSize(file, 1<<20), tree: newTree(), readBudget: MaxSize}
	w.copyBuffer = make([]byte, 256<<10)
	w.writeZeros(blockSize) // Close puts the superblock here.
	return w
}

// AddLayer applies an uncompressed tar archive on top of the earlier layers.
func (w *Writer) AddLayer(layer io.Reader) error {
	limited := &io.LimitedReader{R: layer, N: w.readBudget}
	err := w.addEntries(tar.NewReader(bufio.NewReaderSize(limited, 64<<10)))
	w.readBudget = limited.N
	if w.readBudget == 0 { // The limit has cut the archive short, so err would only be a symptom.
		return ErrTooLarge
	}
	return err
}

func (w *Writer) addEntries(archive *tar.Reader) error {
	w.tree.layer++
	for {
		header, err := archive.Next()
		if err == io.EOF {
			return nil
		}
		// An absolute path or a path with ".." is harmless here, because the tree keeps every path inside its own root.
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}

		err = w.addEntry(header, archive)
		if errors.Is(err, ErrTooLarge) {
			return err
		}
		if err != nil {
			return fmt.Errorf("%s: %w", termtext.Line(termtext.Summary(header.Name, 200)), err)
		}
	}
}

func (w *Writer) addEntry(header *tar.Header, content io.Reader) error {
	// A sparse file takes more space on the disk than in the layer, so the size of the disk is checked separately.
	if header.Size > MaxSize-w.size {
		return ErrTooLarge
	}
	file, err := w.tree.apply(header)
	if err != nil {
		return err
	}
	if file == nil { // The entry has no content to store.
		return nil
	}

	file.block = w.nextBlock()
	if header.Typeflag == tar.TypeSymlink { // EROFS stores a link's target as its content.
		content = strings.NewReader(header.Linkname)
	}
	// The struct hides bufio.Writer's ReadFrom method, which would write small files to the disk one by one.
	file.size, err = io.CopyBuffer(struct{ io.Writer }{w.out}, content, w.copyBuffer)
	w.size += file.size
	w.padBlock()
	return err
}

// write appends to the disk. A bufio.Writer remembers an error, so a later write or the final flush reports it.
func (w *Writer) write(data []byte) {
	_, _ = w.out.Write(data)
	w.size += int64(len(data))
}

// writeZeros appends count zero bytes, where count is at most blockSize.
func (w *Writer) writeZeros(count int64) { w.write(zeroBlock[:count]) }

// padBlock fills the rest of the current block with zeros.
func (w *Writer) padBlock() {
	if used := w.size % blockSize; used > 0 {
		w.writeZeros(blockSize - used)
	}
}

func (w *Writer) nextBlock() uint32 { return uint32(w.size / blockSize) }

// Close writes the directory tree, and syncs the disk. It does not close the file.
func (w *Writer) Close() error {
	superblock := w.writeTree()
	if err := w.out.Flush(); err != nil {
		return err
	}
	if _, err := w.file.WriteAt(superblock, superblockOffset); err != nil {
		return err
	}
	return w.file.Sync()
}
