package console

import (
	"context"
	"net/http"
	"net/url"
	"strings"
	"unicode"

	"github.com/settle/settle/internal/console/respond"
)

const (
	maxUnsent = 1 << 20
	maxSignIn = 2 * maxUnsent

	// unsentPrefix starts the names of an unsent form's fields in the sign-in form.
	unsentPrefix = "unsent."
)

// An unsentForm is one that was not acted on. A page offers to send it again, so that nothing typed is lost.
type unsentForm struct {
	Action string
	Fields url.Values
}

// unsentFormOf returns nil if the request has no form, or one that is too large to keep.
func unsentFormOf(w http.ResponseWriter, r *http.Request) *unsentForm {
	r.Body = http.MaxBytesReader(w, r.Body, maxUnsent)
	if r.Method != http.MethodPost || r.ParseForm() != nil {
		return nil
	}
	return &unsentForm{Action: localPath(r.URL.RequestURI()), Fields: r.PostForm}
}

type signInPage struct {
	Next, Name string
	Refused    bool
	Ended      bool // a form was sent with no session
	Unsent     *unsentForm
}

func signInView(page signInPage) view {
	return view{template: "sign-in", status: http.StatusUnauthorized, Title: "Sign in", Data: page}
}

// challenge answers a request that has not been let in.
func (c *Console) challenge(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("WWW-Authenticate", `Bearer realm="settle"`)
	switch {
	case isAPI(r):
		c.fail(w, r, respond.Problemf(http.StatusUnauthorized, "send the admin token as Authorization: Bearer TOKEN"))
	case r.Method == http.MethodGet:
		c.render(w, r, signInView(signInPage{Next: r.URL.RequestURI()}))
	default:
		c.render(w, r, signInView(signInPage{Next: "/", Ended: true, Unsent: unsentFormOf(w, r)}))
	}
}

func readSignIn(form url.Values) signInPage {
	page := signInPage{Next: localPath(form.Get("next")), Name: strings.TrimSpace(form.Get("name")), Ended: form.Has("unsent")}
	if page.Ended {
		page.Unsent = &unsentForm{Action: localPath(form.Get("unsent")), Fields: url.Values{}}
		for name, values := range form {
			if name, ok := strings.CutPrefix(name, unsentPrefix); ok {
				page.Unsent.Fields[name] = values
			}
		}
	}
	return page
}

func (c *Console) signIn(w http.ResponseWriter, r *http.Request) {
	r.Body = http.MaxBytesReader(w, r.Body, maxSignIn)
	if err := parseForm(r); err != nil {
		c.fail(w, r, err)
		return
	}
	page := readSignIn(r.PostForm)
	page.Refused = c.guard.Token != "" && !c.guard.SignIn(w, r, page.Name, strings.TrimSpace(r.PostForm.Get("token")))
	switch {
	case page.Refused:
		c.render(w, r, signInView(page))
	case page.Unsent != nil:
		r = r.WithContext(context.WithValue(r.Context(), actorKey{}, page.Name)) // for the menu
		c.render(w, r, view{template: "unsent", Title: "Not done", Data: page.Unsent})
	default:
		c.render(w, r, view{redirect: page.Next})
	}
}

// signedIn serves the sign-in page's address to those who have no need of it.
func signedIn(*http.Request) (view, error) { return seeOther("/") }

func (c *Console) signOut(w http.ResponseWriter, r *http.Request) {
	if err := c.guard.SignOut(w, r); err != nil {
		c.fail(w, r, err)
		return
	}
	c.render(w, r, view{redirect: "/"})
}

// localPath returns target unless a browser could take it for another site.
func localPath(target string) string {
	if !strings.HasPrefix(target, "/") || strings.HasPrefix(target, "//") ||
		strings.ContainsFunc(target, func(r rune) bool { return r == '\\' || unicode.IsControl(r) }) {
		return "/"
	}
	return target
}
