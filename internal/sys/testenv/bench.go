package testenv

import (
	"slices"
	"testing"
	"time"
)

// Report compares vivarium's times, in times[0], with a baseline's times, in times[1]. It reports the two medians and
// their ratio as metrics, and logs the range of each list of times. Neither list may be empty.
func Report(b *testing.B, times [2][]time.Duration) {
	ours := reportMedian(b, times[0], "ms")
	baseline := reportMedian(b, times[1], "baseline-ms")
	b.ReportMetric(ours/baseline, "ratio")
	b.ReportMetric(0, "ns/op") // A value of zero suppresses the default metric.
}

// reportMedian reports the median of times in milliseconds, logs their range, and returns the median.
func reportMedian(b *testing.B, times []time.Duration, unit string) float64 {
	const precision = 10 * time.Microsecond

	sorted := slices.Sorted(slices.Values(times))
	median := sorted[len(sorted)/2].Seconds() * 1000
	b.ReportMetric(median, unit)

	fastest := sorted[0].Round(precision)
	slowest := sorted[len(sorted)-1].Round(precision)
	b.Logf("%s: from %v to %v, in %d rounds", unit, fastest, slowest, len(sorted))
	return median
}
