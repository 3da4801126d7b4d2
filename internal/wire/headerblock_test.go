package wire_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/internal/wire"
)

func TestAStoredBlockKeepsOnlyTheValuesThatAreRead(t *testing.T) {
	allowed := []string{"X-User"}
	block := wire.EncodeHeaders(map[string][]string{
		"X-Auth-Token": {"s3cr3t", "other"}, "x-user": {"ada"}, "CE-ID": {"7"}, "ce-authtoken": {"s3cr3t"}, "Settle-Password": {"s3cr3t"},
	}, allowed)
	require.Equal(t, "CE-ID: 7\r\nSettle-Password: (masked)\r\nX-Auth-Token: (masked)\r\nX-Auth-Token: (masked)\r\nce-authtoken: (masked)\r\nx-user: ada\r\n", string(block))
	require.Equal(t, block, wire.MaskHeaders(block, allowed))
	require.Equal(t, map[string][]string{"CE-ID": {"7"}, "x-user": {"ada"}}, wire.DecodeHeaders(block))
	require.NoError(t, wire.CheckHeaders(block, allowed))
	require.ErrorContains(t, wire.CheckHeaders(block, []string{"X-Auth-Token"}), "X-Auth-Token was not kept")
	require.Equal(t, []string{"(masked)"}, wire.ShowHeaders(block, nil)["x-user"], "once the application no longer allows it")
}

func TestABlockThatCannotBeParsedIsMaskedToo(t *testing.T) {
	masked := wire.MaskHeaders([]byte("NATS/1.0\r\nX-Key:s3cr3t\r\ns3cr3t\r\nSettle-Command-Id: c1\nX-Token: s3cr3t\r\n\r\n"), nil)
	require.NotContains(t, string(masked), "s3cr3t")
	require.Equal(t, map[string][]string{"X-Key": {"(masked)"}, "Settle-Command-Id": {"c1"}, "X-Token": {"(masked)"}}, wire.ShowHeaders(masked, nil))
	require.ErrorContains(t, wire.CheckHeaders(masked, nil), "cannot be read")
}
