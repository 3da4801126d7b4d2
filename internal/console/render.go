package console

import (
	"bytes"
	"embed"
	"html/template"
	"io/fs"
	"net/http"
	"path"
	"strings"
	"sync"

	"github.com/settle/settle/internal/console/respond"
)

//go:embed static templates
var files embed.FS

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
		template.Must(shared.ParseFS(files, "templates/layout.html", "templates/parts.html"))
		names, _ := fs.Glob(files, "templates/pages/*.html") // the pattern is well formed
		pages := map[string]*template.Template{}
		for _, name := range names {
			pages[strings.TrimSuffix(path.Base(name), ".html")] = template.Must(template.Must(shared.Clone()).ParseFS(files, name))
		}
		return pages
	})}
}

// adminSite is the site of the admin address.
var adminSite = newSite("")

type siteKey struct{}

func siteOf(r *http.Request) *site {
	if s, ok := r.Context().Value(siteKey{}).(*site); ok {
		return s
	}
	return adminSite
}

// A view is what a page's handler answers with: a template and its data, or a redirect.
type view struct {
	template string
	status   int // 200 if zero
	redirect string

	Title   string
	Section string // the entry of the menu that it belongs to
	Data    any    // of the type that the template is written for

	// render fills these in.
	Namespace string
	Menu      bool
	SignedIn  bool
}

func seeOther(target string) (view, error) { return view{redirect: target}, nil }

func (c *Console) render(w http.ResponseWriter, r *http.Request, v view) {
	if v.redirect != "" {
		http.Redirect(w, r, siteOf(r).root+v.redirect, http.StatusSeeOther)
		return
	}
	_, v.Menu = r.Context().Value(actorKey{}).(string)
	v.Namespace, v.SignedIn = string(c.config.Namespace), v.Menu && c.guard.Token != ""
	var page bytes.Buffer
	if err := siteOf(r).templates()[v.template].Execute(&page, v); err != nil {
		c.config.Logger.Error("a page of the console could not be rendered", "page", v.template, "error", err)
		http.Error(w, "This page could not be rendered. The log says why.", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(max(v.status, http.StatusOK))
	_, _ = page.WriteTo(w) // the browser may have hung up
}

// fail answers in JSON under /api/, and with a page elsewhere.
func (c *Console) fail(w http.ResponseWriter, r *http.Request, err error) {
	if isAPI(r) {
		respond.Error(w, err)
		return
	}
	problem := respond.ProblemOf(err)
	c.render(w, r, view{template: "error", status: problem.Status, Title: http.StatusText(problem.Status), Data: problem})
}

func isAPI(r *http.Request) bool { return strings.HasPrefix(r.URL.Path, "/api/") }
