package usage

import (
	"context"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/agent/task"
	"github.com/vivarium-sandbox/vivarium/internal/control/state"
	"github.com/vivarium-sandbox/vivarium/internal/sys/meter"
)

// A DailyRow is what one agent and model of a sandbox have used on one day. It appears in the HTTP API.
type DailyRow struct {
	// Day is the date in the host's time zone, as 2006-01-02.
	Day string `json:"day"`
	Row
}

// Daily returns what a sandbox has used since a time, by day. It does not tell tasks apart.
func Daily(ctx context.Context, dir state.Dir, since time.Time) ([]DailyRow, error) {
	var rows []DailyRow
	// indexOf finds a row by its day and its Key. To hold both, the map's key is a DailyRow with no amounts.
	indexOf := map[DailyRow]int{}
	add := func(at time.Time, key Key, amounts Amounts) {
		dayAndKey := DailyRow{Day: at.Local().Format(time.DateOnly), Row: Row{Key: key}}
		if _, isKnown := indexOf[dayAndKey]; !isKnown {
			indexOf[dayAndKey] = len(rows)
			rows = append(rows, dayAndKey)
		}
		rows[indexOf[dayAndKey]].Add(amounts)
	}

	err := task.With(ctx, dir, func(queue *task.Queue) error {
		uses, err := queue.UsageOverTime(ctx, since)
		for _, use := range uses {
			add(use.Time, keyOf(dir, use.Agent, "" /* taskID */, use.Model), Amounts{Usage: use.Usage})
		}
		return err
	})
	if err != nil {
		return rows, err
	}
	_, err = meter.Read(dir.Path(state.MeterFile), 0 /* offset */, func(span meter.Span) {
		if !span.Time.Before(since) {
			add(span.Time, keyOf(dir, span.Agent, "" /* taskID */, "" /* model */), Amounts{Use: span.Use})
		}
	})
	return rows, err
}
