package term

import (
	"io"
	"strings"
	"testing"

	"github.com/vivarium-sandbox/vivarium/internal/sys/testenv"
)

func TestWatchLinesGuessesWhatWasTyped(t *testing.T) {
	const keys = "\x1b]11;rgb:0/0/0\x07fix the bgu\x7f\x7fug\r" + "\x1b[B\r" + "dropped\x15" +
		"\x1b[200~café\rau lait\x1b[201~\r" + "not sent"
	var lines []string
	passed, err := io.ReadAll(WatchLines(strings.NewReader(keys), func(line string) { lines = append(lines, line) }))
	testenv.Must(t, err)
	testenv.Equal(t, string(passed), keys)
	testenv.Equal(t, strings.Join(lines, "|"), "fix the bug|café au lait")
}
