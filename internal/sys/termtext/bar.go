package termtext

import (
	"fmt"
	"strings"
	"sync"
)

// BarPrefix starts each message of a [Bar]. On a terminal, such a message should replace the previous message.
const BarPrefix = "\r"

// A Bar reports how many bytes of a transfer are done, as messages that show a progress bar. It is safe for concurrent
// use.
type Bar struct {
	label  string
	total  int64
	report func(string)

	mu   sync.Mutex
	done int64
	// percent is the figure in the last message, or -1 before the first message.
	percent int64
}

// NewBar returns a bar that calls report whenever its percentage changes.
func NewBar(label string, total int64, report func(string)) *Bar {
	return &Bar{label: label, total: max(total, 1), report: report, percent: -1}
}

// Add counts more bytes as done. A negative number lowers the count, for a part of the transfer that has to be
// repeated.
func (b *Bar) Add(bytes int64) {
	const width = 25
	b.mu.Lock()
	defer b.mu.Unlock()
	b.done += bytes
	percent := min(max(100*b.done/b.total, 0), 100)
	if percent == b.percent {
		return
	}
	b.percent = percent
	filled := strings.Repeat("=", int(percent*width/100))
	totalMB := float64(b.total) / 1e6
	b.report(fmt.Sprintf("%s%s [%-*s] %3d%% of %.1f MB", BarPrefix, b.label, width, filled, percent, totalMB))
}

// Write counts the bytes of p as done.
func (b *Bar) Write(p []byte) (int, error) {
	b.Add(int64(len(p)))
	return len(p), nil
}
