package bootcache

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// This file reads and writes the file of a snapshot. That file is a series of parts, each a partHeader followed by
// data. The last part holds the state of the devices, and the other parts hold the pages of memory that are not all
// zero. The file ends with a CRC-32C checksum of the entry's key and of all the parts.

const (
	pageSize = 4096
	// chunkSize is how much memory is read at a time.
	chunkSize = 256 << 10
	// stateOffset, as the offset of a part, marks the part that holds the state of the devices.
	stateOffset   = -1
	maxPartLength = 64 << 20
	// unusableMarker is the whole content of the file of an entry that was marked unusable.
	unusableMarker = "unusable"
)

// A partHeader gives the offset of a part's data in the guest's memory, and the length of the data.
type partHeader struct{ Offset, Length int64 }

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errDamaged = errors.New("the snapshot is damaged")
)

// write writes a snapshot to path. It does not sync the file, because if a crash damages the file, the checksum fails
// and the snapshot is made again.
func (e Entry) write(path string, memory *os.File, state []byte) error {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(file, chunkSize)
	checksum := crc32.New(castagnoli)
	_, _ = io.WriteString(checksum, e.key)

	// writePart ignores errors, because out.Flush reports them.
	checksummed := io.MultiWriter(checksum, out)
	writePart := func(offset int64, data []byte) {
		_ = binary.Write(checksummed, binary.LittleEndian, partHeader{Offset: offset, Length: int64(len(data))})
		_, _ = checksummed.Write(data)
	}
	memoryErr := eachNonZeroRun(memory, writePart)
	writePart(stateOffset, state)

	return errors.Join(memoryErr, binary.Write(out, binary.LittleEndian, checksum.Sum32()), out.Flush(), file.Close())
}

// eachNonZeroRun calls visit for each run of consecutive pages that are not all zero, up to chunkSize bytes at a time.
func eachNonZeroRun(memory *os.File, visit func(offset int64, pages []byte)) error {
	chunk := make([]byte, chunkSize)
	zeroPage := make([]byte, pageSize)
	var next int64
	for {
		offset, err := memory.Seek(next, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) { // The rest of the file is a hole.
			return nil
		}
		if err != nil {
			return err
		}
		n, err := memory.ReadAt(chunk, offset)
		if err != nil && err != io.EOF {
			return err
		}

		// The memory consists of whole pages, so n is a multiple of pageSize.
		for start := 0; start < n; {
			end := start
			for end < n && !bytes.Equal(chunk[end:end+pageSize], zeroPage) {
				end += pageSize
			}
			if end > start {
				visit(offset+int64(start), chunk[start:end])
			}
			start = end + pageSize // Skip the zero page that ended the run.
		}
		next = offset + chunkSize
	}
}

// A Snapshot is the open file of an [Entry]. Its content has not been verified yet.
type Snapshot struct {
	key  string
	file *os.File
}

func (e Entry) openFile() (*Snapshot, error) {
	file, err := os.Open(e.path)
	if err != nil {
		return nil, err
	}
	start := make([]byte, len(unusableMarker))
	_, _ = file.ReadAt(start, 0) // A file that is too short is damaged, which CopyTo reports.
	if string(start) == unusableMarker {
		_ = file.Close()
		return nil, ErrUnusable
	}
	return &Snapshot{key: e.key, file: file}, nil
}

// Close closes the snapshot's file.
func (s *Snapshot) Close() error { return s.file.Close() }

// CopyTo copies the snapshot's pages into an empty memory file, and returns the state of the devices.
// If CopyTo fails, memory may hold damaged pages, and must not be used.
func (s *Snapshot) CopyTo(memory *os.File) ([]byte, error) {
	in := bufio.NewReader(s.file)
	checksum := crc32.New(castagnoli)
	_, _ = io.WriteString(checksum, s.key)
	state, err := readParts(io.TeeReader(in, checksum), memory)
	if err != nil {
		return nil, err
	}

	var stored uint32
	if err := binary.Read(in, binary.LittleEndian, &stored); err != nil || stored != checksum.Sum32() {
		return nil, errDamaged
	}
	return state, nil
}

// readParts copies the parts that hold pages into memory, and returns the data of the last part, the device state.
func readParts(in io.Reader, memory *os.File) ([]byte, error) {
	var header partHeader
	data := make([]byte, chunkSize)
	for {
		err := binary.Read(in, binary.LittleEndian, &header)
		if err != nil || header.Length < 0 || header.Length > maxPartLength {
			return nil, errDamaged
		}

		data = slices.Grow(data[:0], int(header.Length))[:header.Length] // Reuse the buffer if it is large enough.
		if _, err := io.ReadFull(in, data); err != nil {
			return nil, errors.Join(errDamaged, err)
		}
		if header.Offset == stateOffset {
			return data, nil
		}

		// A damaged offset cannot enlarge the memory, because the file is sealed against growing.
		if _, err := memory.WriteAt(data, header.Offset); err != nil {
			return nil, errors.Join(errDamaged, err)
		}
	}
}
