// Package heaproom spaces out garbage collections while the heap is small.
//
// By default Go collects whenever the heap has doubled. A consumer keeps little
// alive and allocates quickly, so under load it would collect several times a
// second. A fixed, higher GOGC would cure that, and multiply a large heap too.
package heaproom

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

const (
	// room is the least that the heap may grow between two collections.
	room = 64 << 20

	defaultPercent = 100

	// minHeap is the live heap below which the runtime paces as if it were this.
	minHeap = 4 << 20
)

// Keep gives the heap room from now on. It is for a program's main function,
// since it affects the whole process. GOMEMLIMIT still holds, and it leaves the
// collector alone if GOGC is set, or once anyone else calls [debug.SetGCPercent].
func Keep() {
	if os.Getenv("GOGC") == "" {
		pace(defaultPercent)
	}
}

// pace sets the percentage that suits the live heap, and does so again after the
// next collection.
func pace(previous int) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	percent := max(defaultPercent, int(100*room/max(live[0].Value.Uint64(), minHeap)))
	if found := debug.SetGCPercent(percent); found != previous {
		debug.SetGCPercent(found)
		return
	}
	runtime.AddCleanup(new(*byte), pace, percent)
}
