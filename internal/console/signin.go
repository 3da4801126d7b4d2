package console

import (
	"net/http"
	"strings"
	"unicode"
)

const maxSignIn = 16 << 10

type signInPage struct {
	Next, Name string
	Refused    bool
}

func signInView(page signInPage) view {
	return view{template: "sign-in", status: http.StatusUnauthorized, Title: "Sign in", Data: page}
}

func (c *Console) signIn(w http.ResponseWriter, r *http.Request) {
	r.Body = http.MaxBytesReader(w, r.Body, maxSignIn)
	if err := parseForm(r); err != nil {
		c.fail(w, r, err)
		return
	}
	page := signInPage{Next: localPath(r.PostForm.Get("next")), Name: strings.TrimSpace(r.PostForm.Get("name")), Refused: true}
	if c.guard.Token == "" || c.guard.SignIn(w, r, page.Name, strings.TrimSpace(r.PostForm.Get("token"))) {
		c.render(w, r, view{redirect: page.Next})
		return
	}
	c.render(w, r, signInView(page))
}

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
