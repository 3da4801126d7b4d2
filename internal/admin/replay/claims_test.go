package replay

import (
	"bytes"
	"context"
	"strings"
	"testing"

	"github.com/settle/settle/event"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
)

// Holder gives every key to the tally "holder".
func (*rig) Holder(context.Context, engine.ClaimKey) (event.StreamID, error) {
	return event.ParseStreamID("tally/holder"), nil
}

func TestClaimsAreAnsweredAsRecordedAndCompared(t *testing.T) {
	t.Parallel()
	claiming := func(keys ...string) engine.Part {
		return tallies(func(ctx *handlers.Context, _ tally, _ note) (handlers.Events, error) {
			for _, key := range keys {
				if err := ctx.Claim("names", key); err != nil {
					return nil, err
				}
			}
			return handlers.Events{extra{}}, nil
		})
	}
	r := newRig(t, claiming("ada"))
	r.decide("tally/holder", "note", "{}")
	r.decide("tally/rival", "note", "{}")
	report := r.replay("v1", Options{})
	expect(t, report, exactMatch, exactMatch)
	if got := report.Results[1].Replayed.String(); got != "rejected" {
		t.Errorf("the rival is %s", got)
	}

	var file bytes.Buffer
	must.Get(Export(t.Context(), &file, r.source(), Selection{}))
	expect(t, collect(t, r.registry, "v1", Options{}, must.Get(ReadBundle(&file)), Selection{}), exactMatch, exactMatch)

	report = r.replay("v2", Options{}, claiming())
	expect(t, report, "mismatch [other_build]", "mismatch [other_build]")
	if lines := report.Results[0].Lines(); !strings.HasPrefix(lines[0], `claims.names: ["claim `) {
		t.Errorf("a dropped claim shows as %q", lines)
	}
	expect(t, r.replay("v2", Options{Ignore: []string{"claims"}}, claiming()), "match_within_tolerance []", "mismatch [other_build]")
	expect(t, r.replay("v2", Options{AllowFetch: true}, claiming("ada", "bo")), "replay_failed [read_not_recorded claim]", exactMatch)
}
