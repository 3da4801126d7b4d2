package guard

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

const (
	// MinToken is the fewest bytes in a token, so that guessing needs no rate limit.
	MinToken = 16

	// HeaderActor names who calls the API, for the history of what they change.
	HeaderActor = "Settle-Actor"

	sessionLife = 12 * time.Hour
	maxName     = 64

	// queryTimeout is short, so that the overview still opens while PostgreSQL hangs.
	queryTimeout = 2 * time.Second
)

// A session is what a signed cookie says.
type session struct {
	id, name string
	expires  time.Time
}

// Identify reports whether a request has the token or a live session, or needs
// neither. The name is the caller's own claim, and may be empty. An error means
// that the cookie is genuine, but PostgreSQL could not say if its session has ended.
func (g Guard) Identify(r *http.Request) (name string, ok bool, err error) {
	name = wire.Printable(r.Header.Get(HeaderActor), maxName)
	if g.Token == "" {
		return name, true, nil
	}
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return name, g.isToken(strings.TrimSpace(token)), nil
	}
	if _, password, ok := r.BasicAuth(); ok && g.isToken(password) { // for senders that can be given only a URL
		return name, true, nil
	}
	s, ok := g.sessionOf(r)
	if !ok {
		return "", false, nil
	}
	ctx, cancel := context.WithTimeout(r.Context(), queryTimeout)
	defer cancel()
	var ended bool
	if err := g.DB.QueryRow(ctx, g.sql(`SELECT EXISTS (SELECT FROM settle.ended_sessions WHERE id = $1::text)`), s.id).Scan(&ended); err != nil {
		return "", false, respond.Problemf(http.StatusServiceUnavailable, "PostgreSQL is needed to check the session, and did not answer: try again")
	}
	return s.name, !ended, nil
}

// SignIn gives the browser a session if token is right. The session is signed,
// not stored, so every replica honours it and a new token ends it.
func (g Guard) SignIn(w http.ResponseWriter, r *http.Request, name, token string) bool {
	if g.Token == "" || !g.isToken(token) {
		return false
	}
	s := session{id: rand.Text(), name: wire.Printable(name, maxName), expires: time.Now().Add(sessionLife)}
	g.setCookie(w, r, g.seal(s), int(sessionLife.Seconds()))
	return true
}

// SignOut ends the request's session on every replica. If that fails, the
// browser keeps its cookie, so that the operator can try again.
func (g Guard) SignOut(w http.ResponseWriter, r *http.Request) error {
	if s, ok := g.sessionOf(r); ok {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), queryTimeout)
		defer cancel()
		// A row outlives its session by a day, for replicas whose clocks are behind.
		_, err := g.DB.Exec(ctx, g.sql(`
			WITH expired AS (DELETE FROM settle.ended_sessions WHERE expires_at < now() - interval '1 day')
			INSERT INTO settle.ended_sessions VALUES ($1::text, $2::timestamptz) ON CONFLICT DO NOTHING`), s.id, s.expires)
		if err != nil {
			return respond.Problemf(http.StatusServiceUnavailable, "you are still signed in, since PostgreSQL could not record the sign-out: try again")
		}
	}
	g.setCookie(w, r, "", -1)
	return nil
}

func (g Guard) sql(statement string) string { return postgres.Schema(g.Namespace).SQL(statement) }

// setCookie uses SameSite=Lax, so that a link in an alert opens signed in.
func (g Guard) setCookie(w http.ResponseWriter, r *http.Request, value string, maxAge int) {
	http.SetCookie(w, &http.Cookie{ //nolint:gosec // Secure follows the scheme that the browser used.
		Name: g.cookieName(), Value: value, Path: cmp.Or(g.Public.Path, "/"), MaxAge: maxAge, HttpOnly: true, SameSite: http.SameSiteLaxMode,
		Secure: strings.HasPrefix(r.Header.Get("Origin"), "https://"),
	})
}

// sessionOf returns the session of the request's first genuine, unexpired cookie.
func (g Guard) sessionOf(r *http.Request) (session, bool) {
	for _, cookie := range r.CookiesNamed(g.cookieName()) {
		if s, ok := g.open(cookie.Value); ok && g.Token != "" {
			return s, true
		}
	}
	return session{}, false
}

// seal writes a session as SIGNATURE.EXPIRY.ID.NAME.
func (g Guard) seal(s session) string {
	claim := strconv.FormatInt(s.expires.Unix(), 10) + "." + s.id + "." + base64.RawURLEncoding.EncodeToString([]byte(s.name))
	return g.sign(claim) + "." + claim
}

// open is the inverse of [Guard.seal]. It refuses a forged or expired cookie.
func (g Guard) open(cookie string) (session, bool) {
	signature, claim, _ := strings.Cut(cookie, ".")
	parts := strings.Split(claim, ".")
	if !hmac.Equal([]byte(signature), []byte(g.sign(claim))) || len(parts) != 3 {
		return session{}, false
	}
	seconds, expiryErr := strconv.ParseInt(parts[0], 10, 64)
	name, nameErr := base64.RawURLEncoding.DecodeString(parts[2])
	s := session{id: parts[1], name: string(name), expires: time.Unix(seconds, 0)}
	return s, expiryErr == nil && nameErr == nil && time.Now().Before(s.expires)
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
