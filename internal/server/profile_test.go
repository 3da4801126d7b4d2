package server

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
	plain := opsHandler(&Health{}, prometheus.NewRegistry())
	for _, c := range []struct {
		handler      http.Handler
		path, prefix string
	}{
		{plain, "/debug/pprof/heap", "404"},
		{withProfiles(plain), "/healthz", "ok"},
		{withProfiles(plain), "/debug/pprof/heap", gzipped},
		{withProfiles(plain), "/debug/pprof/profile?seconds=1", gzipped},
		{withProfiles(plain), "/debug/pprof/profile?seconds=601", "seconds must"},
		{withProfiles(plain), "/debug/pprof/other", "no such"},
	} {
		w := httptest.NewRecorder()
		c.handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, c.path, nil))
		if !strings.HasPrefix(w.Body.String(), c.prefix) {
			t.Errorf("%s: got %.40q, want %q", c.path, w.Body, c.prefix)
		}
	}
}
