package program

import (
	"math"
	"runtime/debug"
	"testing"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/stretchr/testify/require"
)

func TestTheContainersMemoryLimitHoldsUnlessAnotherIsSet(t *testing.T) {
	t.Setenv("GOMEMLIMIT", "")
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(math.MaxInt64))

	limitMemory(memlimit.Limit(1000 << 20))
	require.EqualValues(t, 900<<20, debug.SetMemoryLimit(-1))

	debug.SetMemoryLimit(500 << 20)
	limitMemory(memlimit.Limit(1000 << 20))
	require.EqualValues(t, 500<<20, debug.SetMemoryLimit(-1))
}
