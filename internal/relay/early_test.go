package relay

import (
	"bytes"
	"encoding/json"
	"strings"
	"sync"
	"testing"

	"github.com/settle/settle/internal/test/testenv"
)

func TestEarlyEventsAreDeletedAfterAFailure(t *testing.T) {
	for name, mend := range map[string]func(*rig, *running, *testenv.Proxy){
		"by the same relay": func(_ *rig, _ *running, natsLink *testenv.Proxy) { natsLink.Intercept(nil) },
		"by its successor":  func(r *rig, relay *running, _ *testenv.Proxy) { relay.stop(); r.start() },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			relay, _, natsLink := r.startProxied(Config{})
			records := r.records(10, "alice")
			for i := range records { // so large that the proxy passes them one by one
				records[i].Data = json.RawMessage(`"` + strings.Repeat("x", 100<<10) + `"`)
			}
			stray := sync.OnceFunc(func() {
				if err := r.publishStray(nil); err != nil {
					t.Error(err)
				}
			})
			natsLink.Intercept(func(d testenv.Direction, chunk []byte) testenv.Action {
				switch {
				case d != testenv.ToServer:
				case bytes.Contains(chunk, []byte("STREAM.MSG.DELETE")):
					return testenv.Drop
				case bytes.Contains(chunk, []byte(records[5].ID.String())):
					stray()
				}
				return testenv.Pass
			})
			r.store(r.Pool, records)
			r.eventually("some events to be stored twice", func() bool { return r.Stored(r.Namespace.EventStream()) > len(records)+1 })
			mend(r, relay, natsLink)
			r.wantEventsAmongStrays(records)
		})
	}
}
