package heaproom

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"testing"
	"time"
)

func percent() int {
	sample := []metrics.Sample{{Name: "/gc/gogc:percent"}}
	metrics.Read(sample)
	return int(sample[0].Value.Uint64())
}

func collectUntil(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); runtime.GC() {
		if time.Now().After(deadline) {
			t.Fatalf("%s: the percentage is still %d", what, percent())
		}
	}
}

func TestKeep(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(defaultPercent))

	t.Setenv("GOGC", "100")
	Keep()
	if percent() != defaultPercent {
		t.Fatalf("with GOGC set, the percentage became %d", percent())
	}

	t.Setenv("GOGC", "")
	debug.SetGCPercent(70)
	Keep()
	if percent() != 70 {
		t.Fatalf("the application's own percentage became %d", percent())
	}

	debug.SetGCPercent(defaultPercent)
	Keep()
	if percent() <= defaultPercent {
		t.Fatalf("a small heap has the percentage %d", percent())
	}
	large := make([]byte, 2*room)
	collectUntil(t, "a large heap", func() bool { return percent() == defaultPercent })
	runtime.KeepAlive(large)
	collectUntil(t, "a heap that has shrunk", func() bool { return percent() > defaultPercent })
}
