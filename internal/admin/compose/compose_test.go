package compose

import (
	"net/url"
	"os/exec"
	"strings"
	"testing"
	"text/template"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/client"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/test/must"
)

type (
	money struct {
		Cents    int64  `json:"cents" min:"1"`
		Currency string `json:"currency" enum:"USD,EUR" default:"USD"`
	}
	order struct {
		Note  string     `json:"note"`
		Total money      `json:"total"`
		Tip   *money     `json:"tip"`
		Gift  bool       `json:"gift,omitempty"`
		Items []money    `json:"items,omitempty"`
		By    *time.Time `json:"by"`
		Next  *order     `json:"next"`
	}
)

func TestAFormGivesTheBodyThatWasTypedOrNamesTheField(t *testing.T) {
	t.Parallel()
	schema := must.Get(body.For[order]())
	require.NoError(t, schema.Check(NewForm(schema, nil).Example()))
	for typed, want := range map[string]string{
		"": `{"note":"","total":{"cents":9007199254740993}}`,
		"body/note=+<é>+&body/gift=false&body/tip/cents=+2": `{"note":" <é> ","total":{"cents":9007199254740993},"tip":{"cents":2},"gift":false}`,
		`body/items=[%0D%0A{"cents":+1}]&body/note=12`:      `{"note":"12","total":{"cents":9007199254740993},"items":[{"cents":1}]}`,

		"body/total/cents=":                "total.cents",
		"body/total/cents=0":               "total.cents",
		"body/total/cents=1,000":           "total.cents",
		`body/total/cents=1,"currency":""`: "total.cents",
		"body/tip/currency=EUR":            "tip.cents",
		"body/items=[":                     "items",
		"body/items=[{}]":                  "items",
		"body/by=tomorrow":                 "by",
		"body/note=%ff":                    "note",
	} {
		form := NewForm(schema, must.Get(url.ParseQuery(typed+"&body/total/cents=9007199254740993")))
		err, got := form.Check(), string(form.Body())
		for _, f := range form.Fields() {
			if f.Problem != "" {
				got = f.Label
			}
		}
		require.Equal(t, want, got, typed)
		require.Equal(t, want[0] != '{', err != nil, typed)
	}
}

// arguments returns what a shell gives the program of a line.
func arguments(t *testing.T, line string) []string {
	t.Helper()
	out, err := exec.Command("bash", "-c", `show() { printf '%s\0' "$@"; }; SETTLE_ADMIN_TOKEN=secret; show `+line).Output()
	require.NoError(t, err, line)
	return strings.Split(strings.TrimSuffix(string(out), "\x00"), "\x00")
}

func TestAShellGivesEachLinesProgramTheExactCommand(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"", "plain", "it's", `$HOME "a" \ !! *`, "~", "=a", "a  b", "a\nb", "\u202e7'\\", "\xff", "José"} {
		require.Equal(t, []string{text}, arguments(t, ShellQuote(text)))
	}
	data := `{"note":"it's $5 {{{Count}}"}`
	command := AsSent(client.Command{Aggregate: "order", Name: "place", AggregateID: "a/b. c'", ID: "{{ID}}", ExpectedVersion: new(int64(0)), Body: []byte(data)})
	require.Equal(t, []string{
		"curl", "https://ops.example/admin/api/v1/commands/order/place/a%2Fb.%20c%27", "-H", "Settle-Command-Id: {{ID}}", "-H", "Settle-Expected-Version: 0",
		"--data-raw", data, "-H", "Authorization: Bearer secret",
	}, arguments(t, CurlLine("https://ops.example/admin", true, command)))

	words := arguments(t, NATSLine("", "shop", command))
	for i, word := range words {
		var filled strings.Builder
		require.NoError(t, template.Must(template.New("").Parse(word)).Execute(&filled, nil))
		words[i] = filled.String()
	}
	require.Equal(t, []string{"nats", "pub", "-H", "Settle-Command-Id:{{ID}}", "-H", "Settle-Expected-Version:0", "shop.cmd.order.place.a/b%2E%20c'"}, words[:7])
	require.JSONEq(t, data, words[7])
}
