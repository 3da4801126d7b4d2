package console

import (
	"cmp"
	"context"
	"io/fs"
	"net"
	"net/http"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/console/respond"
)

const (
	// maxWorking keeps most of the pool for the consumer, however many people look. Of a
	// small pool, the console takes at most half.
	maxWorking = 6

	// getTimeout bounds a GET. A POST lasts for as long as its sender waits.
	getTimeout = 30 * time.Second

	// requestRoom is for all of a request but a command's body, which JSON's
	// escapes can make six times as long.
	requestRoom = 2 << 20
)

func (c *Console) privateRoutes() *http.ServeMux {
	searchKeys := []string{"cause", "code", "stage", "aggregate", "aggregate_id", "command", "command_id", "status", "since", "until", "limit"}
	private := http.NewServeMux()
	for pattern, handler := range map[string]http.Handler{
		"POST /api/v1/commands":                               http.HandlerFunc(c.postCommand),
		"POST /api/v1/commands/{aggregate}/{command}":         http.HandlerFunc(c.postCommand),
		"POST /api/v1/commands/{aggregate}/{command}/{id...}": http.HandlerFunc(c.postCommand),

		"GET /api/v1/commands":                               endpoint(c, c.getCommands),
		"POST /api/v1/dry-run/{aggregate}/{command}/{id...}": endpoint(c, c.postDryRun),
		"GET /api/v1/trace":                                  endpoint(c, c.getTrace, "id", "in", "limit", "skip"),

		"GET /commands":                        c.page(c.commandsPage),
		"GET /commands/{aggregate}/{command}":  c.page(c.commandPage),
		"POST /commands/{aggregate}/{command}": c.page(c.commandPage),
		"GET /trace":                           c.page(c.tracePage),

		"GET /api/v1/status":  endpoint(c, c.getStatus),
		"GET /api/v1/traffic": endpoint(c, c.getTraffic),
		"POST /api/v1/pause":  endpoint(c, withoutOptions(c.pause)),
		"POST /api/v1/resume": endpoint(c, withoutOptions(c.resume)),

		"POST /api/v1/pause/{name}":  endpoint(c, withoutOptions(c.pause)),
		"POST /api/v1/resume/{name}": endpoint(c, withoutOptions(c.resume)),

		"GET /api/v1/projections":              endpoint(c, c.getProjections),
		"POST /api/v1/projections/{name}/wait": http.HandlerFunc(c.waitForModel),

		"GET /api/v1/dead-letters":                   endpoint(c, c.getLetters, append(searchKeys, "cursor")...),
		"GET /api/v1/dead-letters/causes":            endpoint(c, c.getCauses, searchKeys...),
		"GET /api/v1/dead-letters/repairs":           endpoint(c, c.getRepairs),
		"GET /api/v1/dead-letters/{letter}":          endpoint(c, c.getLetter),
		"POST /api/v1/dead-letters/redrive":          endpoint(c, c.postChange(deadletter.Redrive)),
		"POST /api/v1/dead-letters/repair":           endpoint(c, c.postChange(deadletter.Repair)),
		"POST /api/v1/dead-letters/discard":          endpoint(c, c.postChange(deadletter.Discard)),
		"POST /api/v1/dead-letters/{letter}/redrive": endpoint(c, c.postChange(deadletter.Redrive)),
		"POST /api/v1/dead-letters/{letter}/repair":  endpoint(c, c.postChange(deadletter.Repair)),
		"POST /api/v1/dead-letters/{letter}/discard": endpoint(c, c.postChange(deadletter.Discard)),

		"GET /api/v1/aggregates/{aggregate}":               endpoint(c, c.getAggregates, "prefix", "limit", "cursor"),
		"GET /api/v1/aggregates/{aggregate}/{id}":          endpoint(c, c.getState, "version"),
		"GET /api/v1/aggregates/{aggregate}/{id}/timeline": endpoint(c, c.getTimeline, "limit", "cursor"),
		"POST /api/v1/aggregates/{aggregate}/{id}/forget":  endpoint(c, c.postForget),
		"GET /api/v1/erasures":                             endpoint(c, c.getErasures),
		"POST /api/v1/replay":                              endpoint(c, c.postReplay),

		"GET /dead-letters/{letter}/body": c.page(c.letterBody),

		"GET /{$}":                    c.page(c.overviewPage),
		"POST /pause":                 c.page(thenOverview(c.pause)),
		"POST /resume":                c.page(thenOverview(c.resume)),
		"GET /dead-letters":           c.page(c.causesPage),
		"GET /dead-letters/list":      c.page(c.lettersPage),
		"GET /dead-letters/{letter}":  c.page(c.letterPage),
		"POST /dead-letters/{letter}": c.page(c.letterAction),
		"GET /sign-in":                c.page(signedIn),
		"GET /jobs":                   c.page(c.jobsPage),
		"GET /bulk":                   c.page(c.bulkPage),
		"POST /bulk":                  c.page(c.startBulk),
		"GET /jobs/{job}":             c.page(c.jobPage),
		"POST /jobs/{job}":            c.page(c.stopJob),
		"GET /aggregates":             c.page(c.aggregatesPage),
		"GET /timeline":               c.page(c.timelinePage),
		"POST /replay":                c.page(c.replayPage),
	} {
		private.Handle(pattern, handler)
	}
	for pattern, handler := range c.actionRoutes() {
		private.Handle(pattern, handler)
	}
	return private
}

func (c *Console) routes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle(staticRoute, staticFiles())
	mux.HandleFunc("POST /sign-in", c.signIn)
	mux.HandleFunc("POST /sign-out", c.signOut)
	mux.HandleFunc("/", c.admit)
	return mux
}

const staticRoute = "GET /static/{file}"

func staticFiles() http.Handler {
	static, _ := fs.Sub(files, "static") // the name is well formed
	return http.StripPrefix("/static", http.FileServerFS(static))
}

// ServeHTTP screens every request, whatever its path.
func (c *Console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	r = c.site.enter(r.Context(), r)
	if err := cmp.Or(c.guard.Screen(w, r), checkPath(r.URL)); err != nil {
		c.fail(w, r, err)
		return
	}
	c.mux.ServeHTTP(w, r)
}

type actorKey struct{}

// actorOf returns who made a request, for the history of what it changes.
func actorOf(r *http.Request) string { return r.Context().Value(actorKey{}).(string) }

// admit lets in the requests that have the token, if there is one.
func (c *Console) admit(w http.ResponseWriter, r *http.Request) {
	name, ok, err := c.guard.Identify(r)
	switch {
	case err != nil && r.URL.Path == "/": // the overview changes nothing, and is most needed while PostgreSQL is down
	case err != nil:
		c.fail(w, r, err)
		return
	case !ok:
		c.challenge(w, r)
		return
	}
	if c.guard.Token != "" {
		r.Header.Del("Authorization") // an application may let its handlers see this header, and the journal keeps it
	}
	c.serveAs(cmp.Or(name, "someone"), w, r)
}

// serveAs serves a request that has been let in.
func (c *Console) serveAs(name string, w http.ResponseWriter, r *http.Request) {
	via := "console"
	if isAPI(r) {
		via = "api"
	}
	address, _, _ := net.SplitHostPort(r.RemoteAddr)
	r = r.WithContext(context.WithValue(r.Context(), actorKey{}, name+" ("+via+", "+address+")"))
	r.Header.Del("Cookie")

	if _, pattern := c.private.Handler(r); pattern == "" {
		c.fail(w, r, unrouted(c.private, w, r))
		return
	}
	c.private.ServeHTTP(w, r)
}

// unrouted tells a wrong method from a wrong path.
func unrouted(mux *http.ServeMux, w http.ResponseWriter, r *http.Request) error {
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		other := r.Clone(r.Context())
		other.Method = method
		if _, pattern := mux.Handler(other); pattern != "" {
			w.Header().Set("Allow", method)
			return respond.Problemf(http.StatusMethodNotAllowed, "%.200s takes %s", r.URL.Path, method)
		}
	}
	return respond.Problemf(http.StatusNotFound, "there is nothing at %.200s", r.URL.Path)
}

// postCommand hands a command to package ingress, which has its own limits.
func (c *Console) postCommand(w http.ResponseWriter, r *http.Request) {
	if err := cmp.Or(checkQuery(r, []string{"wait"}), checkEscapedID(r)); err != nil {
		c.fail(w, r, err)
		return
	}
	c.commands.ServeHTTP(w, r)
}

// withoutOptions serves an API request that takes no options, and refuses any that it is given.
func withoutOptions[T any](handle func(*http.Request) (T, error)) func(*http.Request) (T, error) {
	return func(r *http.Request) (answer T, err error) {
		if _, err := decode[struct{}](r); err != nil {
			return answer, err
		}
		return handle(r)
	}
}

// endpoint serves a request of the API whose query may have these keys.
func endpoint[T any](c *Console, handle func(*http.Request) (T, error), keys ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		answer, err := limited(c, w, r, func(r *http.Request) (none T, err error) {
			if r.Method != http.MethodPost && r.ContentLength != 0 {
				return none, errors.Invalid("a GET takes no body; it takes any options in its query")
			}
			if err := checkQuery(r, keys); err != nil {
				return none, err
			}
			return handle(r)
		})
		if err != nil {
			c.fail(w, r, err)
			return
		}
		respond.JSON(w, http.StatusOK, answer)
	}
}

func (c *Console) page(handle func(*http.Request) (view, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		v, err := limited(c, w, r, func(r *http.Request) (view, error) {
			if err := parseForm(r); err != nil {
				return view{}, err
			}
			return handle(r)
		})
		if err != nil {
			c.fail(w, r, err)
			return
		}
		c.render(w, r, v)
	}
}

// limited runs a handler within the limits on size, time and concurrency.
func limited[T any](c *Console, w http.ResponseWriter, r *http.Request, handle func(*http.Request) (T, error)) (answer T, err error) {
	ctx, cancel := context.WithTimeout(r.Context(), getTimeout)
	defer cancel()
	select {
	case c.working <- struct{}{}:
		defer func() { <-c.working }()
	case <-ctx.Done():
		return answer, respond.Problemf(http.StatusServiceUnavailable, "the console is busy with other requests")
	}
	if r.Method != http.MethodPost {
		r = r.WithContext(ctx)
	}
	r.Body = http.MaxBytesReader(w, r.Body, 6*int64(c.config.MaxBody)+requestRoom)
	// The time for writing must not run out while the handler works.
	control := http.NewResponseController(w)
	_ = control.SetWriteDeadline(time.Time{}) // a connection that refuses has no deadline
	defer func() { _ = control.SetWriteDeadline(time.Now().Add(writeTimeout)) }()

	answer, err = handle(r)
	if errors.Is(err, deadletter.ErrNotFound) {
		err = respond.Problemf(http.StatusNotFound, "%v", err)
	}
	return answer, err
}
