package ops

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

func TestProfilesAreServedOnlyOnRequest(t *testing.T) {
	t.Parallel()
	const gzipped = "\x1f\x8b"
	plain := Handler(Checks{Alive: func() error { return nil }}, prometheus.NewRegistry())
	for _, c := range []struct {
		handler      http.Handler
		path, prefix string
	}{
		{plain, "/debug/pprof/heap", "404"},
		{WithProfiles(plain), "/healthz", "ok"},
		{WithProfiles(plain), "/debug/pprof/heap", gzipped},
		{WithProfiles(plain), "/debug/pprof/profile?seconds=1", gzipped},
		{WithProfiles(plain), "/debug/pprof/profile?seconds=601", "seconds must"},
		{WithProfiles(plain), "/debug/pprof/other", "no such"},
	} {
		w := httptest.NewRecorder()
		c.handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, c.path, nil))
		if !strings.HasPrefix(w.Body.String(), c.prefix) {
			t.Errorf("%s: got %.40q, want %q", c.path, w.Body, c.prefix)
		}
	}
}
