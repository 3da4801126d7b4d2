package console

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
)

func TestADiffMarksOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	show := func(spans []textRun) string {
		var out strings.Builder
		for _, s := range spans {
			if s.Changed {
				s.Text = "«" + s.Text + "»"
			}
			out.WriteString(s.Text)
		}
		return out.String()
	}
	long := strings.Repeat("x ", 1000)
	for _, want := range [][2]string{
		{`{"a": 1«,»}`, `{"a": 1}`},
		{`{«'»zoë«'»: «10»}`, `{«"»zoë«"»: «100»}`},
		{``, `«new»`},
		{"same\n", "same\n"},
		{"(«a» " + long + "«b»)", "(«c» " + long + "«d»)"},
	} {
		plain := strings.NewReplacer("«", "", "»", "").Replace
		d := compare(plain(want[0]), plain(want[1]))
		require.Equal(t, want, [2]string{show(d.Before), show(d.After)})
	}

	// With more differences than are worth aligning, both texts are still whole.
	before, after := strings.Repeat("a, ", maxBlock/3), strings.Repeat("b; ", maxBlock/3)
	d, plain := compare(before, after), strings.NewReplacer("«", "", "»", "").Replace
	require.Equal(t, []string{before, after}, []string{plain(show(d.Before)), plain(show(d.After))})
}

func TestAChartLeavesAGapForAnOutage(t *testing.T) {
	t.Parallel()
	var points []trafficPoint
	for i, lag := range []*float64{new(0.0), new(2000.0), nil, new(1000.0)} {
		points = append(points, trafficPoint{Time: time.Unix(int64(i)*15, 0), Lag: lag})
	}
	all := charts(points)
	require.Equal(t, []string{"M250,1000 500,0 h0M1000,500 h0", "1,000", "2,000"}, []string{all[1].Stroke, all[1].Now, all[1].Peak})
	require.Equal(t, []string{"", "unknown"}, []string{all[0].Stroke, all[0].Now})
}

func TestShownTextHidesNothing(t *testing.T) {
	t.Parallel()
	require.Equal(t, "a\n  \\x00\\xff\\u202e\\rb", showBlock("a\r\n\t\x00\xff\u202e\rb"))
	require.Equal(t, `"alice "`, showID("alice "))
	require.Equal(t, "{\n  \"n\": 9007199254740993\n}", showJSON(`{"n":9007199254740993}`))
	require.Less(t, len(showBlock(strings.Repeat("line\n", maxBlock))), maxBlock+100)
}

func TestTheEditorsEscapesLoseNoByte(t *testing.T) {
	t.Parallel()
	pieces := []string{`\`, "x", "4", "e", "{", "}", "\t", "\n", "\r", "\x00", "\xe9", "\u202e", "\u00a0", "\uFFFD", "é", `"`}
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		var text strings.Builder
		for range random.IntN(10) {
			text.WriteString(pieces[random.IntN(len(pieces))])
		}
		shown := escapeLines(text.String())
		require.Equal(t, text.String(), unescapeHidden(shown), shown)
		require.True(t, utf8.ValidString(shown) && !strings.ContainsAny(shown, "\r\x00\u202e"), shown)
	}
	const ordinary = "{\n\t\"a\": \"\\\"\\u00e9\\n C:\\\\x1 é\"\n}"
	require.Equal(t, ordinary, escapeLines(ordinary))
}
