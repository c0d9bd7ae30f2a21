package term

import (
	"bytes"
	"maps"
	"slices"
	"strings"

	"github.com/vivarium-sandbox/vivarium/internal/sys/lazy"
)

// A screen keeps enough of an application's output to make a new terminal look and behave like the last terminal. It
// keeps the modes that the application has set, and the end of what the application has drawn.
type screen struct {
	// tail is the end of the output.
	tail []byte
	// modes has an entry for each terminal mode, such as mouse reports, that the application has turned on. The key is the
	// escape sequence that resets the mode, and the value is the sequence that has set it.
	modes map[string]string
}

const (
	// csi is the control sequence introducer.
	csi = "\x1b["
	// clearScreen moves the cursor to the top left, and erases the display.
	clearScreen = csi + "H" + csi + "2J"
	// cursorVisibleMode is the DEC private mode that shows the cursor. Unlike the other modes, it is on by default.
	cursorVisibleMode = "25"
)

// modeSequence matches a sequence that sets or resets a mode.
var modeSequence = lazy.Regexp(`\x1b\[(` +
	`\?[\d;]{1,40}[hl]` + // DEC private modes
	`|[<>]\d{0,3}u` + // kitty's keyboard protocol
	`|>4(;\d)?m` + // xterm's modifyOtherKeys
	`)`)

// oneTimeSequence matches a sequence that must not be replayed. A terminal would answer a query again, and the
// answer would look like typed keys. Other such sequences would notify the user or set the clipboard again.
var oneTimeSequence = lazy.Regexp(
	`\x1b\[([=>?]?[\d;]*([cnt]|\$p)|\?u|>\d*q)` + // queries and window operations
		`|\x1b\](\d+;(\d+;)?\?|(9|52|777);[^\a\x1b]*)(\a|\x1b\\)` + // colour queries, notifications and the clipboard
		`|\x1b[P_][^\x1b]*\x1b\\`) // device control strings and APC strings

// trackedModes are the DEC private modes that a screen restores, apart from [cursorVisibleMode].
var trackedModes = []string{
	"1",                    // application cursor keys
	"1000", "1002", "1003", // mouse reports
	"1004", // focus reports
	"1006", // the SGR encoding of mouse reports
	"1049", // the alternate screen
	"2004", // bracketed paste
	"2031", // reports of a new colour scheme
}

// add records more of the application's output.
func (s *screen) add(p []byte) {
	const (
		tailSize          = 256 << 10
		maxSequenceLength = 48
	)

	// A sequence may have been split between two writes, so the search starts a little before p.
	// Tracking a sequence twice does no harm.
	start := max(0, len(s.tail)-maxSequenceLength)
	s.tail = append(s.tail, p...)
	for _, sequence := range modeSequence().FindAll(s.tail[start:], -1) {
		s.track(string(sequence[len(csi):]))
	}

	if len(s.tail) > 2*tailSize {
		kept := s.tail[len(s.tail)-tailSize:]
		firstWholeLine := bytes.IndexByte(kept, '\n') + 1
		s.tail = bytes.Clone(kept[firstWholeLine:])
	}
}

// track records the effect of a match of [modeSequence], which is given without its [csi].
func (s *screen) track(sequence string) {
	final := sequence[len(sequence)-1]
	switch final {
	case 'u': // kitty's keyboard protocol
		isSet := sequence[0] == '>'
		s.recordMode(sequence, "<u", isSet)
	case 'm': // xterm's modifyOtherKeys
		isReset := sequence == ">4m" || sequence == ">4;0m"
		s.recordMode(sequence, ">4m", !isReset)
	default: // "?", a list of DEC private modes, and then "h" to set them or "l" to reset them
		for mode := range strings.SplitSeq(sequence[1:len(sequence)-1], ";") {
			s.trackPrivateMode(mode, final == 'h')
		}
	}
}

func (s *screen) trackPrivateMode(mode string, on bool) {
	switch {
	case mode == cursorVisibleMode: // The cursor is visible by default, so the mode to restore is "hidden".
		s.recordMode("?25l", "?25h", !on)
	case slices.Contains(trackedModes, mode):
		s.recordMode("?"+mode+"h", "?"+mode+"l", on)
	}
}

// recordMode records whether a mode is set. The sequences that set and reset the mode are given without their [csi].
func (s *screen) recordMode(set, reset string, isSet bool) {
	if !isSet {
		delete(s.modes, csi+reset)
		return
	}
	if s.modes == nil {
		s.modes = map[string]string{}
	}
	s.modes[csi+reset] = csi + set
}

// replay returns the output that brings a new terminal up to date, or nil if the application has printed nothing.
func (s *screen) replay() []byte {
	if len(s.tail) == 0 {
		return nil
	}

	// The main and the alternate screen each have their own keyboard mode, so the switch to the alternate screen must be
	// sent before the keyboard mode. The switch starts with "?" and a keyboard mode starts with ">", so sorting in reverse
	// puts the switch first.
	setModes := slices.Sorted(maps.Values(s.modes))
	slices.Reverse(setModes)

	// setModes has the final state of each mode, so the changes of mode within the output are dropped.
	drawing := modeSequence().ReplaceAll(s.tail, nil)
	drawing = oneTimeSequence().ReplaceAll(drawing, nil)
	return append([]byte(strings.Join(setModes, "")+clearScreen), drawing...)
}

// resetModes returns the output that resets every mode that is set.
func (s *screen) resetModes() []byte {
	resets := slices.Sorted(maps.Keys(s.modes))
	return []byte(strings.Join(resets, ""))
}
