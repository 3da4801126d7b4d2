package postgres_test

import (
	"fmt"
	"net/url"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// roleWith returns the URL of a new role that has a setting.
func roleWith(env *testenv.Env, setting string) string {
	role := string(env.Namespace)
	env.Exec(fmt.Sprintf(`CREATE ROLE %[1]s LOGIN PASSWORD 'p'; ALTER ROLE %[1]s SET %[2]s`, role, setting))
	u := must.Get(url.Parse(env.DatabaseURL))
	u.User = url.UserPassword(role, "p")
	return u.String()
}

func TestValuesSurviveEverySettingInEveryMode(t *testing.T) {
	t.Parallel()
	type values struct {
		At     time.Time
		Span   time.Duration
		Bytes  []byte
		Float  float64
		Texts  []*string
		Length int
	}
	want := values{time.Date(2026, 2, 1, 3, 4, 5, 0, time.UTC), 90 * time.Minute, []byte{0, 'a', 255}, 0.30000000000000004, []*string{nil, new(`é\`)}, 3}
	for name, value := range map[string]string{
		"DateStyle": "SQL, DMY", "client_encoding": "LATIN1", "standard_conforming_strings": "off",
		"bytea_output": "escape", "IntervalStyle": "iso_8601", "extra_float_digits": "0", "array_nulls": "off",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, address := t.Context(), roleWith(testenv.New(t, testenv.Bare()), name+" = '"+value+"'")
			for _, mode := range []string{"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol"} {
				pool := must.Get(postgres.Open(ctx, address+"&default_query_exec_mode="+mode, "test"))
				defer pool.Close()
				var got values
				err := pool.QueryRow(ctx, `SELECT $1::timestamptz, $2::interval, $3::bytea, $4::float8, $5::text[], length('é\\')`,
					want.At, want.Span, want.Bytes, want.Float, want.Texts).Scan(&got.At, &got.Span, &got.Bytes, &got.Float, &got.Texts, &got.Length)
				require.NoError(t, err, mode)
				got.At = got.At.UTC()
				require.Equal(t, want, got, mode)
				require.NoError(t, postgres.CheckSession(ctx, pool), mode)
				if name == "DateStyle" {
					require.Equal(t, "ISO, DMY", must.Get(postgres.SelectValue[string](ctx, pool, "", `SHOW DateStyle`)), "the user's own dates are read as before")
				}
			}

			foreign := must.Get(pgxpool.New(ctx, address+"&default_query_exec_mode=exec"))
			defer foreign.Close()
			err := postgres.CheckSession(ctx, foreign)
			require.ErrorContains(t, err, name)
			require.False(t, errors.IsRetryable(err))
		})
	}
}

func TestOnlyAToolOrTheUsersOwnChoiceTakesAReadOnlyServer(t *testing.T) {
	t.Parallel()
	ctx, address := t.Context(), roleWith(testenv.New(t, testenv.Bare()), "default_transaction_read_only = on")
	open := func(parameters string) *pgxpool.Pool {
		pool := must.Get(postgres.Open(ctx, address+parameters, "test"))
		t.Cleanup(pool.Close)
		return pool
	}
	err := postgres.Classify("", open("").Ping(ctx))
	require.ErrorContains(t, err, "PostgreSQL is read-only")
	require.True(t, postgres.IsOutage(err))
	require.NoError(t, open("&target_session_attrs=any").Ping(ctx))

	tool := postgres.AllowStandby(ctx, open(""))
	defer tool.Close()
	require.NoError(t, tool.Ping(ctx))
	require.True(t, postgres.IsReadOnly(postgres.AllowStandby(ctx, open("&target_session_attrs=read-write")).Ping(ctx)))
}
