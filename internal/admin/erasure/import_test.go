package erasure_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/admin/history"
	"github.com/settle/settle/internal/cli/commandfile"
	"github.com/settle/settle/internal/test/must"
)

func TestAnImportRespectsAnErasure(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	importer := history.Importer{Pool: r.Pool, Schema: r.Schema, Registry: r.eraser().Registry}
	run := func(lines ...string) (history.Totals, error) {
		return importer.Import(t.Context(), commandfile.Events(strings.NewReader(strings.Join(lines, "\n"))))
	}
	row := func(aggregate, id string, version int, name, rest string) string {
		return fmt.Sprintf(`{"aggregate":%q,"id":%q,"version":%d,"event":%q,"time":"2019-03-01T10:30:00Z","data":%s}`, aggregate, id, version, name, rest)
	}
	invoice := func(id string, cents int) string {
		return row("invoice", id, 1, "issued", fmt.Sprintf(`{"parties":[{"id":"a1","address":"%s Street"},{"id":"b2","address":%q}],"cents":%d},
			"claims":[{"scope":"address","key":"%s street %s"},{"scope":"number","key":%[5]q}]`, ann, bob, cents, strings.ToLower(ann), id))
	}
	oneLine := strings.NewReplacer("\n", "").Replace
	export := []string{row("customer", "a1", 1, "registered", registration(ann)), oneLine(invoice("i1", 100))}
	must.Get(run(export...))
	r.forget("a1")

	export = append(export, oneLine(invoice("i2", 200)))
	for _, want := range []history.Totals{{Present: 2, New: 1}, {Present: 3}} {
		totals, err := run(export...)
		require.NoError(t, err)
		require.Equal(t, want, totals)
	}
	r.quiet()
	require.Empty(t, r.places(ann))
	require.Equal(t, 2, r.Count(`settle.events WHERE data::text LIKE $1`, "%"+bob+"%"))
	require.Equal(t, 1, r.Count(`settle.claims WHERE holder = 'invoice/i2'`))

	_, err := run(oneLine(invoice("i1", 101)))
	assert.ErrorContains(t, err, "with other data")
	for _, version := range []int{2, 3} {
		_, err = run(row("customer", "a1", version, "reminded", `{}`))
		assert.ErrorContains(t, err, "an erasure")
	}
}
