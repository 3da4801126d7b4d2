package report

import (
	"bytes"
	"fmt"
	"html"
	"slices"

	"github.com/settle/settle/bench/internal/workload"
)

// The chart's layout, in pixels.
const (
	chartWidth = 800
	margin     = 16
	barsLeft   = 250
	barsWidth  = 470
	rowHeight  = 26
	barHeight  = 18
)

var systemLabels = map[string]string{
	workload.Settle:      "Settle",
	workload.Peer:        "Watermill stack, unordered",
	workload.PeerOrdered: "Watermill stack, ordered",
	workload.Floor:       "Floor: a bare pipeline",
}

// SVG draws the median rates of commands, without the baseline's, as bars on one scale.
func (r *Report) SVG() []byte {
	titles, top := map[string]string{}, 0.0
	for _, w := range workload.All(r.Setup.Scale) {
		titles[w.Name] = w.Title
	}
	bars := slices.DeleteFunc(slices.Clone(r.Medians), func(m Median) bool {
		return m.Rate == 0 || m.System == workload.Baseline || m.Workload == workload.CatchUp
	})
	for _, m := range bars {
		top = max(top, m.Rate)
	}

	var body bytes.Buffer
	text := func(x float64, y int, style, s string) {
		fmt.Fprintf(&body, "<text x=\"%.0f\" y=\"%d\"%s>%s</text>\n", x, y, style, html.EscapeString(s))
	}
	y, section := margin+14, ""
	text(margin, y, ` font-size="16" font-weight="bold"`, "Commands a second, from the first taken to the last event stored (medians)")
	for _, m := range bars {
		heading, label, color := "Settle on other workloads", titles[m.Workload], "#0b6bcb"
		if m.Workload == workload.Backlog {
			heading, label = titles[m.Workload], systemLabels[m.System]
		}
		if m.System != workload.Settle {
			color = "#8c959f"
		}
		if heading != section {
			y, section = y+rowHeight+8, heading
			text(margin, y, ` font-weight="bold"`, heading)
		}
		y += rowHeight
		width := barsWidth * m.Rate / top
		text(barsLeft-8, y, ` text-anchor="end"`, label)
		fmt.Fprintf(&body, "<rect x=\"%d\" y=\"%d\" width=\"%.1f\" height=\"%d\" fill=%q/>\n", barsLeft, y-barHeight+4, width, barHeight, color)
		text(barsLeft+width+6, y, "", grouped(m.Rate))
	}
	y += rowHeight + 4
	text(margin, y, ` font-size="10" fill="#57606a"`, r.Setup.Machine)

	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="sans-serif" font-size="13" fill="#1f2328">
<title>Commands a second, by system and workload</title>
<rect width="100%%" height="100%%" fill="#fff"/>
%[3]s</svg>
`, chartWidth, y+margin, &body)
}
