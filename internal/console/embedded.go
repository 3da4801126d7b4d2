package console

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/settle/settle/internal/console/guard"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/wire"
)

// maxActor leaves room in the record for how a request came, and from which address.
const maxActor = 160

var errNotRunning = respond.Problemf(http.StatusServiceUnavailable, "Settle is not running here: it is starting, or has stopped")

// An Embedded is a console that a program serves itself. Its handlers may be made at
// any time, and work from [Embedded.Start] until [Embedded.Run] returns. While it has
// none, it opens no connection and reads nothing.
type Embedded struct {
	mu      sync.Mutex
	wanted  bool    // a handler has been made
	config  *Config // nil unless the service runs
	console *Console

	lifetime context.Context // of the console's requests and background work
	abandon  context.CancelFunc
	requests sync.WaitGroup
	work     sync.WaitGroup
}

// Handler serves the console under prefix, to the requests for which actor gives a
// name. It panics if prefix is not a plain path, or actor is nil.
func (e *Embedded) Handler(prefix string, actor func(*http.Request) string) http.Handler {
	root := strings.TrimSuffix(prefix, "/")
	if !isRoot(root) {
		panic(fmt.Sprintf(`settle: the console's prefix must be a path such as "/admin", of letters, digits and -._~, and is %q`, prefix))
	}
	if actor == nil {
		panic("settle: the console needs a function that says who has signed in")
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.wanted = true

	m := &mount{embedded: e, site: newSite(root), actor: actor, static: http.NewServeMux()}
	m.static.Handle(staticRoute, staticFiles())
	return m
}

// Start gives the console its servers.
func (e *Embedded) Start(ctx context.Context, config Config) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.config = &config
	e.lifetime, e.abandon = context.WithCancel(context.WithoutCancel(ctx))
	if !e.wanted {
		return nil
	}
	return e.open()
}

// open makes the console if there is none yet. The caller holds mu.
func (e *Embedded) open() error {
	if e.console != nil {
		return nil
	}
	c, err := New(*e.config)
	if err != nil {
		return err
	}
	e.console = c
	e.work.Go(func() { c.meter.Run(e.lifetime) })
	e.work.Go(func() { c.jobs.run(e.lifetime) })
	return nil
}

// enter counts a request in. Unless it fails, the caller must call requests.Done.
func (e *Embedded) enter() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.config == nil {
		return errNotRunning
	}
	if err := e.open(); err != nil {
		return err
	}
	e.requests.Add(1)
	return nil
}

// Run waits for ctx to end, and then stops as [Console.Run] does. The connections are
// the program's, so a request that does not give up in time is left to its server.
func (e *Embedded) Run(ctx context.Context) error {
	<-ctx.Done()
	e.mu.Lock()
	e.config = nil
	e.mu.Unlock()

	giveUp := time.AfterFunc(drainTimeout, e.abandon)
	defer giveUp.Stop()
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		e.requests.Wait()
	}()
	select {
	case <-drained:
	case <-time.After(2 * drainTimeout):
	}
	e.abandon()
	e.work.Wait()
	if e.console != nil {
		e.console.commands.Close()
	}
	return nil
}

// Alive implements server.Service, as [Console.Alive] does.
func (*Embedded) Alive() error { return nil }

// Ready implements server.Service, as [Console.Ready] does.
func (*Embedded) Ready() error { return nil }

// A mount is one handler of an [Embedded].
type mount struct {
	embedded *Embedded
	site     *site
	actor    func(*http.Request) string
	static   *http.ServeMux
}

func (m *mount) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	root := m.site.root
	if err := m.serve(w, r); err != nil {
		if strings.HasPrefix(r.URL.Path, root+"/api/") {
			respond.Error(w, err)
			return
		}
		problem := respond.ProblemOf(err)
		http.Error(w, problem.Message, problem.Status) // a page would need the files that this request was refused
	}
}

// serve returns an error if it has not answered.
func (m *mount) serve(w http.ResponseWriter, r *http.Request) error {
	root := m.site.root
	if err := (guard.Guard{}).Screen(w, r); err != nil {
		return err
	}
	name := strings.TrimSpace(m.actor(r))
	switch {
	case name == "":
		return respond.Problemf(http.StatusForbidden, "sign in to this program first")
	case r.URL.Path == root:
		http.Redirect(w, r, root+"/", http.StatusSeeOther)
		return nil
	case !m.site.holds(r.URL):
		return respond.Problemf(http.StatusNotFound, "the console is under %s/, and was given the path %.200s: do not strip its prefix", root, r.URL.Path)
	}

	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	r = m.site.enter(ctx, r)      // the program's middleware may still read the original
	r.Header.Del("Authorization") // the program's credential must not reach the journal
	if err := checkPath(r.URL); err != nil {
		return err
	}
	if _, pattern := m.static.Handler(r); pattern != "" {
		m.static.ServeHTTP(w, r)
		return nil
	}

	e := m.embedded
	if err := e.enter(); err != nil {
		return err
	}
	defer e.requests.Done()
	defer context.AfterFunc(e.lifetime, cancel)()
	e.console.serveAs(wire.Printable(name, maxActor), w, r)
	return nil
}
