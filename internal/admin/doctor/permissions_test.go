package doctor

import (
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

// The hub answers too, with the permissions of the link, and now and then it is the first.
func TestBehindALeafNodeThePermissionsAreTheUsersOwn(t *testing.T) {
	t.Parallel()
	login := nats.UserInfo("service", "p")
	_, leaf := testenv.BehindLeaf(t, func(*testenv.Env) string {
		return "\n" + `authorization {timeout: 60, users: [{user: service, password: p, permissions: {publish: {deny: ["secret"]}}}]}`
	}, login)
	conn := leaf.Connect(t, login)
	for range 5000 {
		require.Equal(t, []string{"secret"}, must.Get(askGrants(t.Context(), conn)).Publish.Deny)
	}
}
