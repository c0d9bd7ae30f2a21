package term

import (
	"io"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// WatchLines returns a reader that passes on what the user types into a terminal. When the user presses Enter after
// some text, the reader calls entered with that text before it passes the key on.
//
// The text is only a good guess at what the program in the terminal shows: Backspace, Ctrl-U and Ctrl-C are obeyed,
// and other editing keys are not.
func WatchLines(keys io.Reader, entered func(line string)) io.Reader {
	return &lineWatcher{keys: keys, entered: entered}
}

type lineWatcher struct {
	keys    io.Reader
	entered func(line string)
	line    []rune
	// isPasting is true between the terminal's marks of the start and the end of pasted text.
	isPasting bool
}

// keyPattern matches one escape sequence or one character. After the ESC, its alternatives are a control sequence
// (CSI), a control string (OSC or DCS), a function key (SS3), and a key that is pressed with Alt.
var keyPattern = lazy.Regexp(`(?s)\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P].*?(?:\x07|\x1b\\)|O.|.)?|.`)

func (w *lineWatcher) Read(p []byte) (int, error) {
	n, err := w.keys.Read(p)
	for _, key := range keyPattern().FindAllString(string(p[:n]), -1) {
		w.press(key)
	}
	return n, err
}

func (w *lineWatcher) press(key string) {
	const (
		maxLength  = 1024
		pasteStart = "\x1b[200~"
		pasteEnd   = "\x1b[201~"
		backspace  = "\x7f"
		ctrlC      = "\x03"
		ctrlU      = "\x15"
	)
	isEnter := key == "\r" || key == "\n"
	isText := key[0] >= ' ' // Control keys and escape sequences start with a lower byte. A key is never empty.
	switch {
	case key == pasteStart || key == pasteEnd:
		w.isPasting = key == pasteStart
	case isEnter && w.isPasting:
		w.press(" ")
	case isEnter:
		if line := strings.TrimSpace(string(w.line)); line != "" {
			w.entered(line)
		}
		w.line = nil
	case key == backspace:
		w.line = w.line[:max(0, len(w.line)-1)]
	case key == ctrlC || key == ctrlU:
		w.line = nil
	case isText && len(w.line) < maxLength:
		w.line = append(w.line, []rune(key)...)
	}
}
