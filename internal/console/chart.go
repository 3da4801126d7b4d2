package console

import (
	"fmt"
	"math"
	"strings"
	"time"
)

// A chart is drawn in a square of this side, which the page stretches.
const chartSide = 1000

// A chart is one series, ready for SVG.
type chart struct {
	Title, Unit, Tone string
	Now, Peak, Span   string
	Stroke, Area      string
}

func charts(points []trafficPoint) []chart {
	return []chart{
		draw(chart{Title: "Throughput", Unit: "commands a second", Tone: "accent"}, points, func(p trafficPoint) *float64 { return p.Settled }),
		draw(chart{Title: "Lag", Unit: "waiting to be decided", Tone: "info"}, points, func(p trafficPoint) *float64 { return p.Lag }),
		draw(chart{Title: "New dead letters", Unit: "a second", Tone: "warn"}, points, func(p trafficPoint) *float64 { return p.DeadLetters }),
	}
}

// draw leaves a gap where a figure is missing, so that an outage does not look like calm.
func draw(c chart, points []trafficPoint, value func(trafficPoint) *float64) chart {
	c.Now, c.Span = "–", "1 min ago"
	if len(points) == 0 {
		return c
	}
	last, peak := points[len(points)-1], 0.0
	for _, p := range points {
		if v := value(p); v != nil {
			peak = max(peak, *v)
		}
	}
	c.Now = "unknown"
	if v := value(last); v != nil {
		c.Now = figure(*v)
	}
	minutes := max(math.Ceil(last.Time.Sub(points[0].Time).Minutes()), 1)
	c.Peak, c.Span = figure(peak), fmt.Sprintf("%.0f min ago", minutes)

	var stroke, area, run strings.Builder
	var left, right float64
	flush := func() {
		if run.Len() > 0 {
			fmt.Fprintf(&stroke, "M%sh0", &run) // h0 makes a lone point a dot
			fmt.Fprintf(&area, "M%.0f,%d %s%.0f,%dz", left, chartSide, &run, right, chartSide)
			run.Reset()
		}
	}
	for _, p := range points {
		v := value(p)
		if v == nil {
			flush()
			continue
		}
		right = chartSide * (1 - float64(last.Time.Sub(p.Time))/(minutes*float64(time.Minute)))
		if run.Len() == 0 {
			left = right
		}
		fmt.Fprintf(&run, "%.0f,%.0f ", right, chartSide*(1-*v/max(peak, 1)))
	}
	flush()
	c.Stroke, c.Area = stroke.String(), area.String()
	return c
}

func figure(v float64) string {
	if v < 10 {
		return strings.TrimSuffix(fmt.Sprintf("%.1f", v), ".0")
	}
	return thousands(int64(math.Round(v)))
}
