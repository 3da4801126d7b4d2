// Package guard decides which requests may reach the admin address.
//
// Without a token, being on the machine is the only credential, so the checks
// keep other sites from acting through an operator's browser: the origin check
// stops a forged form, and the Host check stops a name that was pointed at
// loopback after its page had loaded.
package guard

import (
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/store/postgres"
)

// policy lets a page use this server's own files and nothing else, not even inline.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// A Guard holds the checks of one server.
type Guard struct {
	Token     string // empty for none
	Namespace string // keeps apart the cookies of services on one host
	Loopback  bool   // the server listens on loopback alone

	// Public is where browsers find the server behind a proxy, with no final slash. It may be zero.
	Public url.URL

	DB postgres.Querier // holds the sessions that were ended by signing out
}

// Screen sets the headers that every answer needs, and checks where a request
// comes from. Who sends it is for [Guard.Identify].
func (g Guard) Screen(w http.ResponseWriter, r *http.Request) error {
	h := w.Header()
	h.Set("Content-Security-Policy", policy)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "same-origin") // with no-referrer, a form's own origin would read as null
	h.Set("Cross-Origin-Opener-Policy", "same-origin")
	h.Set("Cross-Origin-Resource-Policy", "same-origin")
	h.Set("Cache-Control", "no-store")

	if g.Loopback && !IsLoopback(r.Host) && !g.isPublicHost(r.Host) {
		return respond.Problemf(http.StatusForbidden, "this address answers only to localhost, and the Host header is %.100q: behind a proxy, set --admin-url", r.Host)
	}
	var origins http.CrossOriginProtection
	if g.Public.Host != "" { // a proxy may have replaced the Host header, which an origin is otherwise compared with
		_ = origins.AddTrustedOrigin(g.Public.Scheme + "://" + g.Public.Host) // it is well formed
	}
	if origins.Check(r) != nil {
		return respond.Problemf(http.StatusForbidden, "a page from another origin may not change anything here")
	}
	return nil
}

func (g Guard) isPublicHost(host string) bool {
	return g.Public.Host != "" && strings.EqualFold((&url.URL{Host: host}).Hostname(), g.Public.Hostname())
}

// IsLoopback reports whether a host, with or without a port, can only mean this
// machine. It asks no resolver, since that is what an attacker would control.
func IsLoopback(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	addr, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return err == nil && addr.Unmap().IsLoopback() || strings.EqualFold(host, "localhost")
}
