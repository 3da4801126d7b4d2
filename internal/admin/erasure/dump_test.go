//go:build deploy

package erasure_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestADumpHasNothingOfAPerson(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.serve()
	r.spread("a1", ann)
	r.spread("b2", bob)
	dumpHas := func(word string) bool {
		dump, err := exec.CommandContext(t.Context(), "pg_dump", "--schema", string(r.Namespace), "--schema", string(r.Namespace)+`[_" "]*`, r.DatabaseURL).CombinedOutput()
		require.NoError(t, err, "pg_dump: %s", dump)
		return slices.ContainsFunc(spellings(word), func(s string) bool { return strings.Contains(string(dump), s) })
	}
	require.True(t, dumpHas(ann))
	r.forget("a1", r.letters(`"custmer":"a1"`)...)
	require.False(t, dumpHas(ann))
	require.True(t, dumpHas(bob))
}
