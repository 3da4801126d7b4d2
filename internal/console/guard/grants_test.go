package guard

import (
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestSignOutWorksUnderGrantsThatPredateItsTable(t *testing.T) {
	t.Parallel()
	env, ctx := testenv.New(t, testenv.Bare()), t.Context()
	grants, err := os.ReadFile("../../../deploy/grants.sql")
	require.NoError(t, err)
	schema, err := migrations.SQL("settle", 0)
	require.NoError(t, err)
	upgrade, err := migrations.SQL("settle", 1)
	require.NoError(t, err)
	firstVersion, ok := strings.CutSuffix(schema, upgrade)
	require.True(t, ok)

	tx, err := env.Pool.Begin(ctx)
	require.NoError(t, err)
	defer tx.Rollback(ctx) //nolint:errcheck // The roles and the schema last only for this test.
	_, err = tx.Exec(ctx, "CREATE ROLE settle_service;"+firstVersion+string(grants)+upgrade+"SET LOCAL ROLE settle_service")
	require.NoError(t, err)

	g := Guard{Token: "a-long-enough-token", Namespace: "settle", DB: tx}
	request, signIn := httptest.NewRequest(http.MethodPost, "/", nil), httptest.NewRecorder()
	require.True(t, g.SignIn(signIn, request, "Ada", g.Token))
	request.AddCookie(signIn.Result().Cookies()[0])
	for _, want := range []bool{true, false} {
		_, admitted, err := g.Identify(request)
		require.NoError(t, err)
		require.Equal(t, want, admitted)
		require.NoError(t, g.SignOut(httptest.NewRecorder(), request))
	}
}
