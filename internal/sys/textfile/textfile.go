// Package textfile reads text as editors save it, and returns it as UTF-8 with Unix line ends.
package textfile

import (
	"bytes"
	"fmt"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode returns the text of a file with no byte order mark, and with every line ending in a line feed, including the
// last line.
//
// A file that starts with a UTF-16 byte order mark is converted to UTF-8. Any other file is not converted, so bytes
// that are not valid UTF-8 stay as they are for the caller to report.
func Decode(raw []byte) []byte {
	// The transformation never fails, because the UTF-16 decoder turns invalid input into U+FFFD.
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), raw)

	// The decoder removes only the first mark, and a file that was converted twice may start with several.
	text = bytes.TrimLeft(text, "\ufeff")

	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	if !bytes.HasSuffix(text, []byte("\n")) {
		text = append(text, '\n')
	}
	return text
}

// A LineError is a mistake on one line of a text file.
type LineError struct {
	// Line counts from 1.
	Line int
	// Message says in full sentences what is wrong.
	Message string
}

func (e LineError) Error() string { return fmt.Sprintf("line %d: %s", e.Line, e.Message) }
