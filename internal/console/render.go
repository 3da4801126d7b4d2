package console

import (
	"bytes"
	"embed"
	"net/http"
	"strings"

	"github.com/settle/settle/internal/console/respond"
)

//go:embed static templates
var files embed.FS

// A view is what a page's handler answers with: a template and its data, a redirect or a download.
type view struct {
	template string
	status   int // 200 if zero
	redirect string
	download *download

	Title   string
	Section string // the entry of the menu that it belongs to
	Data    any    // of the type that the template is written for

	// render fills these in.
	Namespace string
	Menu      bool
	SignedIn  bool
}

// A download is bytes that a browser saves, and does not show.
type download struct {
	name string // in ASCII
	data []byte
}

// statusOf returns the status of a page that shows a problem, or 0 for none.
func statusOf(problem error) int {
	if problem == nil {
		return 0
	}
	return respond.ProblemOf(problem).Status
}

func seeOther(target string) (view, error) { return view{redirect: target}, nil }

func (c *Console) render(w http.ResponseWriter, r *http.Request, v view) {
	if v.redirect != "" {
		http.Redirect(w, r, siteOf(r).root+v.redirect, http.StatusSeeOther)
		return
	}
	if v.download != nil {
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("Content-Disposition", "attachment; filename="+v.download.name)
		_, _ = w.Write(v.download.data) // the browser may have hung up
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

type errorPage struct { //nolint:errname // It embeds the error that it shows.
	*respond.ProblemError
	Unsent *unsentForm
}

// fail answers in JSON under /api/, and with a page elsewhere.
func (c *Console) fail(w http.ResponseWriter, r *http.Request, err error) {
	if isAPI(r) {
		respond.Error(w, err)
		return
	}
	page := errorPage{ProblemError: respond.ProblemOf(err)}
	if page.Status == http.StatusServiceUnavailable {
		page.Unsent = unsentFormOf(w, r)
	}
	c.render(w, r, view{template: "error", status: page.Status, Title: http.StatusText(page.Status), Data: page})
}

func isAPI(r *http.Request) bool { return strings.HasPrefix(r.URL.Path, "/api/") }
