package guard

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/internal/wire"
)

const (
	// MinToken is the fewest bytes in a token, so that guessing needs no rate limit.
	MinToken = 16

	// HeaderActor names who calls the API, for the history of what they change.
	HeaderActor = "Settle-Actor"

	sessionLife = 12 * time.Hour
	maxName     = 64
)

// Identify reports whether a request has the token or a session, or needs
// neither. The name is the caller's own claim, and may be empty.
func (g Guard) Identify(r *http.Request) (name string, ok bool) {
	name = wire.Printable(r.Header.Get(HeaderActor), maxName)
	if g.Token == "" {
		return name, true
	}
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return name, g.isToken(strings.TrimSpace(token))
	}
	if _, password, ok := r.BasicAuth(); ok && g.isToken(password) { // for senders that can be given only a URL
		return name, true
	}
	for _, cookie := range r.CookiesNamed(g.cookieName()) {
		if name, ok := g.open(cookie.Value); ok {
			return name, true
		}
	}
	return "", false
}

// SignIn gives the browser a session if token is right. The session is signed,
// not stored, so every replica honours it and a new token ends it.
func (g Guard) SignIn(w http.ResponseWriter, r *http.Request, name, token string) bool {
	if g.Token == "" || !g.isToken(token) {
		return false
	}
	claim := strconv.FormatInt(time.Now().Add(sessionLife).Unix(), 10) + "." +
		base64.RawURLEncoding.EncodeToString([]byte(wire.Printable(name, maxName)))
	g.setCookie(w, r, g.sign(claim)+"."+claim, int(sessionLife.Seconds()))
	return true
}

// SignOut makes the browser forget its session.
func (g Guard) SignOut(w http.ResponseWriter, r *http.Request) { g.setCookie(w, r, "", -1) }

// setCookie uses SameSite=Lax, so that a link in an alert opens signed in.
func (g Guard) setCookie(w http.ResponseWriter, r *http.Request, value string, maxAge int) {
	http.SetCookie(w, &http.Cookie{ //nolint:gosec // Secure follows the scheme that the browser used.
		Name: g.cookieName(), Value: value, Path: "/", MaxAge: maxAge, HttpOnly: true, SameSite: http.SameSiteLaxMode,
		Secure: strings.HasPrefix(r.Header.Get("Origin"), "https://"),
	})
}

func (g Guard) open(session string) (name string, ok bool) {
	signature, claim, _ := strings.Cut(session, ".")
	if !hmac.Equal([]byte(signature), []byte(g.sign(claim))) {
		return "", false
	}
	expiry, encoded, _ := strings.Cut(claim, ".")
	seconds, err := strconv.ParseInt(expiry, 10, 64)
	if err != nil || time.Now().Unix() >= seconds {
		return "", false
	}
	decoded, err := base64.RawURLEncoding.DecodeString(encoded)
	return string(decoded), err == nil
}

func (g Guard) sign(claim string) string {
	mac := hmac.New(sha256.New, []byte(g.Token))
	mac.Write([]byte("session " + g.Namespace + " " + claim))
	return base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}

// isToken compares digests, so that the time taken gives away not even the length.
func (g Guard) isToken(given string) bool {
	a, b := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(g.Token))
	return hmac.Equal(a[:], b[:])
}

func (g Guard) cookieName() string { return g.Namespace + "_session" }
