// Package jsonl reads files of JSON lines. Other processes may be appending to such a file, and a crash may have cut a
// line short.
package jsonl

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
)

// Decode unmarshals a line, and reports whether it succeeded. The line must hold a JSON object whose first key is
// "version".
//
// A crash can leave a partial record with no line feed, and the next record is then appended to the same line. Decode
// skips the partial record by starting at the last `{"version":`.
func Decode(line []byte, value any) bool {
	start := max(0, bytes.LastIndex(line, []byte(`{"version":`)))
	return json.Unmarshal(line[start:], value) == nil
}

// ReadLines is like [ReadFrom], but opens the file at path. A file that does not exist yet counts as empty.
func ReadLines(path string, offset int64, visit func(line []byte) error) (int64, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return offset, nil
	}
	if err != nil {
		return offset, err
	}
	defer file.Close()
	return ReadFrom(file, offset, visit)
}

// ReadFrom calls visit with each complete line of file from offset on, including the line feed. It returns the offset
// at which to resume, which is just after the last line that visit accepted.
func ReadFrom(file *os.File, offset int64, visit func(line []byte) error) (int64, error) {
	const unlimited = 1 << 62
	lines := bufio.NewReader(io.NewSectionReader(file, offset, unlimited))
	for {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return offset, nil
		}
		if err != nil {
			return offset, err
		}
		if err := visit(line); err != nil {
			return offset, err
		}
		offset += int64(len(line))
	}
}
