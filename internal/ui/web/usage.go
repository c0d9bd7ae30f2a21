package web

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/vivarium-sandbox/vivarium/internal/control/usage"
	"github.com/vivarium-sandbox/vivarium/internal/sys/errkind"
	"github.com/vivarium-sandbox/vivarium/internal/ui/api"
)

// This file prepares the plots of the usage page. A plot has one stacked bar for each day.

// These sizes are in the units of a plot's SVG, whose y axis points down.
const (
	plotHeight = 100.0
	dayWidth   = 10
	barMargin  = 1
)

// maxSeries is the number of colours in the style sheet. Any further series share the last colour.
const maxSeries = 6

type usageRequest struct {
	api.UsageRequest
	// By is "agent" or "model".
	By string `query:"by"`
}

type usageView struct {
	api.Usage
	Here  location
	By    string
	Plots []plot
	// Table has a row for each agent and model.
	Table []usage.Row
}

// A measure is one of the amounts that are plotted.
type measure struct {
	title  string
	value  func(usage.Amounts) float64
	format func(float64) string
}

type plot struct {
	Title, Total string
	// Top labels the top of the vertical axis, and First and Last label the ends of the horizontal axis.
	Top, First, Last string
	// Width is [dayWidth] times the number of days.
	Width  int
	Bars   []bar
	Series []series
}

type bar struct {
	X         int
	Y, Height float64
	Colour    int
	Label     string
}

type series struct {
	Name, Total string
	Colour      int
}

func usagePage(ctx context.Context, r request, in usageRequest) (page, error) {
	by := cmp.Or(in.By, "agent")
	if by != "agent" && by != "model" {
		return page{}, errkind.BadRequest.Mark(errors.New("usage is plotted by agent or by model"))
	}
	used, err := api.GetUsage(ctx, r.session, in.UsageRequest)
	if err != nil {
		return page{}, err
	}

	// A row may count model calls, a sandbox's CPU and memory, or both.
	var calls, machines []usage.DailyRow
	var callRows []usage.Row
	for _, row := range used.Rows {
		if row.Calls > 0 {
			calls = append(calls, row)
			callRows = append(callRows, row.Row)
		}
		if row.CPUSeconds > 0 || row.MemoryHours > 0 {
			machines = append(machines, row)
		}
	}
	dollars := func(value float64) string { return fmt.Sprintf("$%.2f", value) }
	duration := func(seconds float64) string { return (time.Duration(seconds) * time.Second).String() }
	gibHours := func(value float64) string { return formatQuantity(value) + " GiB-hours" }
	cost := measure{"Cost", func(a usage.Amounts) float64 { return a.USD }, dollars}
	tokens := measure{"Tokens", func(a usage.Amounts) float64 { return float64(a.Total()) }, formatQuantity}
	cpu := measure{"CPU time", func(a usage.Amounts) float64 { return a.CPUSeconds }, duration}
	memory := measure{"Memory", func(a usage.Amounts) float64 { return a.MemoryHours }, gibHours}

	v := usageView{Usage: used, Here: r.here, By: by, Table: usage.Sum(callRows, []string{"agent", "model"}).Rows}
	v.Plots = []plot{
		newPlot(cost, used.Days, calls, by),
		newPlot(tokens, used.Days, calls, by),
		newPlot(cpu, used.Days, machines, "sandbox"),
		newPlot(memory, used.Days, machines, "sandbox"),
	}
	return page{Title: "Usage", Section: "usage", template: "usage", data: v}, nil
}

// newPlot plots a measure by day, with a series for each value that rows have in column. column is one of
// [usage.Columns], such as "agent". days must not be empty.
func newPlot(m measure, days []string, rows []usage.DailyRow, column string) plot {
	names := seriesNames(rows, column)
	values := map[string][]float64{} // by day, and then by series
	totals := make([]float64, len(names))
	for _, day := range days {
		values[day] = make([]float64, len(names))
	}
	for _, row := range rows {
		i := slices.Index(names, *row.Column(column))
		if i < 0 {
			i = len(names) - 1 // the series "others"
		}
		if ofDay := values[row.Day]; ofDay != nil { // A row from outside the period is left out.
			ofDay[i] += m.value(row.Amounts)
			totals[i] += m.value(row.Amounts)
		}
	}

	highest := 0.0
	for _, ofDay := range values {
		highest = max(highest, sum(ofDay))
	}
	top := roundUp(highest)
	p := plot{
		Title: m.title, Total: m.format(sum(totals)), Top: m.format(top), Width: dayWidth * len(days),
		First: formatDay(days[0]), Last: formatDay(days[len(days)-1]),
	}
	for i, name := range names {
		p.Series = append(p.Series, series{Name: name, Total: m.format(totals[i]), Colour: i})
	}
	for x, day := range days {
		y := plotHeight // Each bar is stacked from the bottom up.
		for i, value := range values[day] {
			if value <= 0 {
				continue
			}
			height := plotHeight * value / top
			y -= height
			label := fmt.Sprintf("%s, %s: %s", formatDay(day), names[i], m.format(value))
			p.Bars = append(p.Bars, bar{X: dayWidth*x + barMargin, Y: y, Height: height, Colour: i, Label: label})
		}
	}
	return p
}

// seriesNames returns the values of a column, with the most used first. If there are too many, the last is "others".
func seriesNames(rows []usage.DailyRow, column string) []string {
	var plain []usage.Row
	for _, row := range rows {
		plain = append(plain, row.Row)
	}
	sums := usage.Sum(plain, []string{column}).Rows
	slices.SortStableFunc(sums, func(a, b usage.Row) int {
		return cmp.Or(cmp.Compare(b.Total(), a.Total()), cmp.Compare(b.MemoryHours, a.MemoryHours))
	})
	var names []string
	for _, row := range sums {
		names = append(names, *row.Column(column))
	}
	if len(names) > maxSeries {
		return append(names[:maxSeries-1], "others")
	}
	return names
}

func sum(values []float64) float64 {
	total := 0.0
	for _, value := range values {
		total += value
	}
	return total
}

// roundUp rounds up to one significant digit, so that 812 becomes 900. It never returns less than 0.01.
func roundUp(value float64) float64 {
	value = max(value, 0.01)
	unit := math.Pow(10, math.Floor(math.Log10(value)))
	return math.Ceil(value/unit) * unit
}

func formatDay(day string) string {
	parsed, _ := time.Parse(time.DateOnly, day)
	return parsed.Format("2 Jan")
}
