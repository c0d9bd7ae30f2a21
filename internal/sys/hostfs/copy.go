package hostfs

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// CopyContent copies the content of source to the empty file target, and keeps the holes of a sparse file. On Linux,
// the copy uses copy_file_range, so the two files share their blocks if the file system supports reflinks.
func CopyContent(target, source *os.File) error {
	size, err := source.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}

	// Each pass skips a hole, and copies the run of data from start to end.
	for end := int64(0); end < size; {
		start, err := source.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) { // The file ends in a hole.
			return target.Truncate(size)
		}
		if err != nil {
			return err
		}
		end, err = source.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		if err := copyRange(target, source, start, end); err != nil {
			return err
		}
	}
	return nil
}

func copyRange(target, source *os.File, start, end int64) error {
	_, sourceErr := source.Seek(start, io.SeekStart)
	_, targetErr := target.Seek(start, io.SeekStart)
	if err := errors.Join(sourceErr, targetErr); err != nil {
		return err
	}
	_, err := io.CopyN(target, source, end-start)
	return err
}
