package server

import (
	"fmt"
	"net/http"
	"runtime/pprof"
	"strconv"
	"time"

	"github.com/settle/settle/internal/base/wait"
)

const defaultProfileSeconds, maxProfileSeconds = 30, 600

// withProfiles adds what `go tool pprof` asks for under /debug/pprof/. Importing
// net/http/pprof would also put that on the default mux of every user's program.
func withProfiles(rest http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", rest)
	mux.HandleFunc("GET /debug/pprof/profile", profileCPU)
	mux.HandleFunc("GET /debug/pprof/{name}", func(w http.ResponseWriter, r *http.Request) {
		profile := pprof.Lookup(r.PathValue("name"))
		if profile == nil {
			http.Error(w, "no such profile: try profile, heap, allocs or goroutine", http.StatusNotFound)
			return
		}
		debug, _ := strconv.Atoi(r.FormValue("debug")) // anything else gives the binary form
		_ = profile.WriteTo(w, debug)                  // the caller may have hung up
	})
	return mux
}

func profileCPU(w http.ResponseWriter, r *http.Request) {
	seconds := defaultProfileSeconds
	if text := r.FormValue("seconds"); text != "" {
		var err error
		seconds, err = strconv.Atoi(text)
		if err != nil || seconds < 1 || seconds > maxProfileSeconds {
			http.Error(w, fmt.Sprintf("seconds must be from 1 to %d", maxProfileSeconds), http.StatusBadRequest)
			return
		}
	}
	length := time.Duration(seconds) * time.Second
	control, deadline := http.NewResponseController(w), time.Now().Add(length+requestTimeout)
	_, _ = control.SetReadDeadline(deadline), control.SetWriteDeadline(deadline) // a writer without deadlines needs none
	if err := pprof.StartCPUProfile(w); err != nil {
		http.Error(w, err.Error(), http.StatusConflict)
		return
	}
	defer pprof.StopCPUProfile()
	wait.Sleep(r.Context(), length, nil)
}
