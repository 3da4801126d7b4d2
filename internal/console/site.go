package console

import (
	"cmp"
	"context"
	"fmt"
	"html/template"
	"io/fs"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"strings"
	"sync"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/console/guard"
)

// A site is the console's pages under one path. Go code names paths as if that were
// the root, and templates start each link with {{root}}.
type site struct {
	root string // empty, or such as "/admin"

	// templates holds each page, parsed with the layout and the parts. They are
	// parsed on first use, so that other subcommands do not pay for it.
	templates func() map[string]*template.Template
}

func newSite(root string) *site {
	return &site{root: root, templates: sync.OnceValue(func() map[string]*template.Template {
		shared := template.New("layout.html").Funcs(functions).Funcs(template.FuncMap{"root": func() string { return root }})
		template.Must(shared.ParseFS(files, "templates/*.html"))
		names, _ := fs.Glob(files, "templates/pages/*.html") // the pattern is well formed
		pages := map[string]*template.Template{}
		for _, name := range names {
			pages[strings.TrimSuffix(path.Base(name), ".html")] = template.Must(template.Must(shared.Clone()).ParseFS(files, name))
		}
		return pages
	})}
}

type siteKey struct{}

// siteOf takes a request from [site.enter].
func siteOf(r *http.Request) *site { return r.Context().Value(siteKey{}).(*site) }

// holds reports whether a path lies under the root.
func (s *site) holds(u *url.URL) bool {
	return strings.HasPrefix(cmp.Or(u.RawPath, u.Path)+"/", s.root+"/")
}

// enter returns a copy of a request that belongs to the site, and whose path is without the root.
func (s *site) enter(ctx context.Context, r *http.Request) *http.Request {
	r = r.Clone(context.WithValue(ctx, siteKey{}, s))
	if s.holds(r.URL) {
		r.URL.Path, r.URL.RawPath = cmp.Or(strings.TrimPrefix(r.URL.Path, s.root), "/"), strings.TrimPrefix(r.URL.RawPath, s.root)
	}
	return r
}

var plainPath = regexp.MustCompile(`^(/[\w.~-]+)*$`)

// isRoot reports whether a path is the same in a URL, a page and a route.
func isRoot(root string) bool {
	return plainPath.MatchString(root) && (root == "" || root == path.Clean(root))
}

// ParsePublicURL reads the address at which a proxy serves the console. Empty text gives the zero URL.
func ParsePublicURL(text, token string) (url.URL, error) {
	if text == "" {
		return url.URL{}, nil
	}
	u, err := url.Parse(strings.TrimSuffix(text, "/"))
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.User != nil || u.RawQuery+u.Fragment != "" || !isRoot(u.EscapedPath()):
		return url.URL{}, errors.New("the admin URL must be such as https://ops.example.com/settle, with no user or query, and a path of letters, digits and -._~")
	case token == "" && !guard.IsLoopback(u.Host):
		return url.URL{}, fmt.Errorf("the admin URL's host %s is not loopback, so it needs a token: set SETTLE_ADMIN_TOKEN", u.Host)
	}
	return url.URL{Scheme: u.Scheme, Host: strings.ToLower(u.Host), Path: u.Path}, nil
}
