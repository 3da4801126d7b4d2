package subscription

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/testenv"
)

// A commit's events join the log after its writes. So the log has the order in
// which the tables saw two commits only if the second waited for the first.
func TestCommitsWaitForEachOtherWhereTheirOrderCouldShow(t *testing.T) {
	t.Parallel()
	env := testenv.New(t)
	env.Exec(`CREATE TABLE settle.balances (account text PRIMARY KEY, balance bigint)`)
	rows := func(verb engine.Verb, accounts ...string) []engine.Write {
		var w engine.Writes
		for _, account := range accounts {
			row := w.Row(verb, "balances", []any{account})
			if verb != engine.Delete {
				w.Set(row, "balance", 1)
			}
		}
		return w.List
	}
	halve := []engine.Write{{SQL: env.Schema.SQL(`UPDATE settle.balances SET balance = balance / 2`)}}
	write := func(tx pgx.Tx, writes []engine.Write) error {
		b := &pgx.Batch{}
		require.NoError(t, balances(env.Schema.Name()).queue(b, writes))
		return tx.SendBatch(t.Context(), b).Close()
	}
	begin := func() pgx.Tx {
		tx, err := env.Pool.BeginTx(t.Context(), pgx.TxOptions{BeginQuery: `BEGIN; SET LOCAL lock_timeout = '50ms'`})
		require.NoError(t, err)
		return tx
	}
	waits := func(first, second []engine.Write) bool {
		one, other := begin(), begin()
		defer func() { require.NoError(t, errors.Join(one.Rollback(t.Context()), other.Rollback(t.Context()))) }()
		require.NoError(t, write(one, first))
		err := write(other, second)
		require.Contains(t, []string{"", "55P03"}, postgres.State(err), "%v", err)
		return err != nil
	}
	waits(halve, halve) // reads the catalog

	for _, creation := range [][]engine.Write{rows(engine.Upsert, "a"), rows(engine.Upsert, "a", "b")} {
		require.False(t, waits(creation, rows(engine.Upsert, "c")))
		require.False(t, waits(creation, rows(engine.Upsert, "c", "d")))
		for _, blind := range [][]engine.Write{rows(engine.Update, "a"), rows(engine.Update, "a", "b"), rows(engine.Delete, "a"), rows(engine.Delete, "a", "b"), halve} {
			require.True(t, waits(creation, blind), "%v after %v", blind, creation)
			require.True(t, waits(blind, creation), "%v after %v", creation, blind)
		}
	}
}
