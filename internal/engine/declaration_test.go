package engine

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyWhatCanChangeRowsChangesTheFingerprint(t *testing.T) {
	t.Parallel()
	of := func(tables string) string {
		s := &Subscriber{SubscriberDef: SubscriberDef{Kind: Inline, Tables: tables}}
		s.fingerprint()
		return s.Fingerprint
	}
	const table = `CREATE TABLE t (id text DEFAULT 'a  -- b', "N" int CHECK ("N">=1.5), s text DEFAULT $x$ ;'$x$, e text DEFAULT E'\' /*')`
	for _, same := range []string{
		"-- it's a table\r\n" + table + ";;\n/* that /* is */ all; */",
		`create  table T(id text default 'a  -- b' ,"N" int check("N" >=-- c` + "\n" + `1.5),s text default $x$ ;'$x$,e text default E'\' /*')`,
		table + `; CREATE INDEX ON t (id); create index if not exists "by;" on t using hash (s); COMMENT ON TABLE t IS 'x'`,
	} {
		require.Equal(t, of(table), of(same), same)
	}
	for _, change := range [][2]string{{"a  -- b", "a -- b"}, {"-- b", "-- c"}, {`"N" int`, `"n" int`}, {" ;'", ";'"}, {"/*'", "/*x'"}, {">=", ">"}, {"1.5", "15"}} {
		require.NotEqual(t, of(table), of(strings.Replace(table, change[0], change[1], 1)), change)
	}
	require.NotEqual(t, of(table), of(table+`; CREATE UNIQUE INDEX ON t (s)`))
}
