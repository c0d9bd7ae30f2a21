package task

import (
	"errors"
	"io"
	"strings"
	"unicode/utf8"

	"github.com/vivarium-sandbox/vivarium/internal/sys/hint"
	"github.com/vivarium-sandbox/vivarium/internal/sys/textfile"
)

// MaxPromptSize is the size of the largest prompt or answer, in bytes of UTF-8.
const MaxPromptSize = 1 << 20

var errPromptTooLong = hint.Wrap(errors.New("the text is over 1 MiB"),
	"put it in a file of the workspace, and name that file")

// ReadPrompt is [CleanPrompt] for a file or a pipe. It stops reading once the input is too long to be a prompt in any
// encoding.
func ReadPrompt(r io.Reader) (string, error) {
	// A file can be four times the size of its prompt, because in UTF-16 with CRLF, a line feed takes four bytes. The
	// extra 8 bytes allow for a byte order mark and a final line ending.
	const maxFileSize = 4*MaxPromptSize + 8
	raw, err := io.ReadAll(io.LimitReader(r, maxFileSize+1))
	if err != nil {
		return "", err
	}
	if len(raw) > maxFileSize {
		return "", errPromptTooLong
	}
	return CleanPrompt(raw)
}

// CleanPrompt returns a prompt or an answer as trimmed UTF-8 with Unix line endings, however an editor has saved it.
// It fails if the text is empty, too long, or in an unknown encoding.
func CleanPrompt(raw []byte) (string, error) {
	prompt := strings.TrimSpace(string(textfile.Decode(raw)))
	switch {
	case prompt == "":
		return "", errors.New("the text is empty")
	case len(prompt) > MaxPromptSize:
		return "", errPromptTooLong
	case !utf8.ValidString(prompt) || strings.ContainsRune(prompt, 0):
		return "", hint.Wrap(errors.New("the text is neither UTF-8 nor UTF-16 with a byte order mark"), "save it as UTF-8")
	}
	return prompt, nil
}
