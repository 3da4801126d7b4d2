package guard

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestASessionHoldsOnlyWhileItsTokenAndTimeDo(t *testing.T) {
	t.Parallel()
	g := Guard{Token: "the-first-long-token", Namespace: "bank"}
	signIn, w := httptest.NewRequest(http.MethodPost, "/sign-in", nil), httptest.NewRecorder()
	signIn.Header.Set("Origin", "https://console.example")
	require.True(t, g.SignIn(w, signIn, "Ada\n", g.Token))
	cookie, err := http.ParseSetCookie(w.Header().Get("Set-Cookie"))
	require.NoError(t, err)
	require.True(t, cookie.HttpOnly && cookie.Secure)
	require.NotContains(t, cookie.Value, g.Token)

	s, ok := g.open(cookie.Value)
	require.True(t, ok)
	require.Equal(t, `Ada\n`, s.name)

	expired := g.seal(session{id: "id", expires: time.Now().Add(-time.Second)})
	for _, session := range []string{"", "..", cookie.Value + "AAAA", cookie.Value[1:], expired} {
		_, ok := g.open(session)
		require.False(t, ok, session)
	}
	for _, other := range []Guard{{Token: "the-second-long-token", Namespace: "bank"}, {Token: g.Token, Namespace: "shop"}} {
		_, ok := other.open(cookie.Value)
		require.False(t, ok)
	}
}
