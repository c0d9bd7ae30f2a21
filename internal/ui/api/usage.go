package api

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/overview"
	"github.com/vivarium-sandbox/vivarium/internal/control/usage"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
)

// A UsageRequest selects a period that ends today.
type UsageRequest struct {
	Days int `json:"-" query:"days" doc:"How many days to include, with today: 30 by default, and at most 366."`
}

// Usage has the rows of `vivarium usage --json` for each day, without their tasks.
type Usage struct {
	// Days lists every day of the period, oldest first.
	Days  []string         `json:"days"`
	Rows  []usage.DailyRow `json:"rows"`
	Total usage.Amounts    `json:"total"`
	Warned
}

// GetUsage returns the usage of all sandboxes.
func GetUsage(ctx context.Context, s *overview.Session, in UsageRequest) (Usage, error) {
	const defaultDays, maxDays = 30, 366
	days := cmp.Or(in.Days, defaultDays)
	if days > maxDays {
		return Usage{}, errkind.BadRequest.Mark(fmt.Errorf("the period must have at most %d days", maxDays))
	}
	year, month, today := time.Now().Date()
	firstDay := today - days + 1 // If this is below 1, time.Date goes back into earlier months.
	start := time.Date(year, month, firstDay, 0, 0, 0, 0, time.Local)

	bySandbox := make([][]usage.DailyRow, len(s.Sandboxes))
	s.Each(ctx, func(i int, sandbox *overview.Sandbox) (err error) {
		bySandbox[i], err = usage.Daily(ctx, sandbox.Dir, start)
		return err
	})
	rows := append([]usage.DailyRow{}, slices.Concat(bySandbox...)...) // never nil, which JSON would show as null
	result := Usage{Rows: rows, Warned: Warned{Warnings: s.Warnings()}}
	slices.SortStableFunc(result.Rows, func(a, b usage.DailyRow) int { return cmp.Compare(a.Day, b.Day) })
	for _, row := range result.Rows {
		result.Total.Add(row.Amounts)
	}
	for i := range days {
		// Noon is used because a change to daylight saving time can skip midnight.
		noon := time.Date(year, month, firstDay+i, 12, 0, 0, 0, time.Local)
		result.Days = append(result.Days, noon.Format(time.DateOnly))
	}
	return result, nil
}
