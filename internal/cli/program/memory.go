package program

import (
	"math"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// limitMemory has the garbage collector keep the process within nine tenths of
// its container's limit, unless GOMEMLIMIT or the application has set a limit.
func limitMemory(container memlimit.Provider) {
	if debug.SetMemoryLimit(-1) == math.MaxInt64 {
		_, _ = memlimit.Set(memlimit.WithProvider(container)) // a system without cgroups has no limit to keep
	}
}
