package cli

import (
	"log/slog"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyTheDefaultAdminAddressGivesWay(t *testing.T) {
	t.Parallel()
	other, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer other.Close()
	taken, logger := other.Addr().String(), slog.New(slog.DiscardHandler)

	listener, err := AdminFlags{}.listen(t.Context(), taken, logger)
	require.NoError(t, err)
	defer listener.Close()
	require.NotEqual(t, taken, listener.Addr().String())

	_, err = AdminFlags{AdminAddr: taken}.listen(t.Context(), "127.0.0.1:0", logger)
	require.ErrorContains(t, err, "choose another --admin-addr")
}

func TestAdminFlagsAreCheckedBeforeAnythingStarts(t *testing.T) {
	t.Parallel()
	require.NoError(t, AdminFlags{}.checkAdmin())
	require.NoError(t, AdminFlags{AdminAddr: "off"}.checkAdmin())
	require.NoError(t, AdminFlags{AdminAddr: ":8080", AdminToken: "sixteen-letters!"}.checkAdmin())
	require.ErrorContains(t, AdminFlags{AdminAddr: ":8080"}.checkAdmin(), "needs a token")
	require.ErrorContains(t, AdminFlags{AdminAddr: "8080"}.checkAdmin(), "--admin-addr must be")
}
