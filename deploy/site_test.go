//go:build deploy

package deploy

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire/broker"
)

// A site is a pair of empty servers, with an administrator's connections.
type site struct {
	t        *testing.T
	postgres *devstack.Postgres
	nats     *devstack.NATS
	pool     *pgxpool.Pool
	js       jetstream.JetStream
	load     load
}

func newSite(t *testing.T, settings map[string]string, natsConfig string, admin ...nats.Option) *site {
	t.Helper()
	return newSiteIn(t, t.TempDir(), t.TempDir(), settings, natsConfig, admin...)
}

// newSiteIn is newSite with the servers' directories.
func newSiteIn(t *testing.T, postgresDir, natsDir string, settings map[string]string, natsConfig string, admin ...nats.Option) *site {
	t.Helper()
	s := &site{t: t}
	s.postgres = must.Get(devstack.StartPostgres(t.Context(), devstack.PostgresOptions{Dir: postgresDir, Settings: settings}))
	t.Cleanup(func() { must.Get(0, s.postgres.Crash()) })
	s.nats = must.Get(devstack.StartNATS(t.Context(), devstack.NATSOptions{Dir: natsDir, Config: natsConfig, Binary: os.Getenv(testenv.NATSServerVariable)}))
	t.Cleanup(func() { must.Get(0, s.nats.Crash()) })
	s.pool = must.Get(pgxpool.New(t.Context(), s.postgres.URL()+"&client_encoding=UTF8"))
	t.Cleanup(s.pool.Close)
	conn := must.Get(broker.Connect(s.nats.URL(), "test", admin...))
	t.Cleanup(conn.Close)
	s.js = must.Get(jetstream.New(conn, jetstream.WithDefaultTimeout(testenv.Patience)))
	s.load.js = s.js
	return s
}

func (s *site) secrets() map[string]string {
	return map[string]string{"settle/DATABASE_URL": s.postgres.URL(), "settle/NATS_URL": s.nats.URL()}
}

func (s *site) count(query string) (n int) {
	must.Get(0, s.pool.QueryRow(s.t.Context(), query).Scan(&n))
	return n
}

func (s *site) stored(stream string) int {
	return int(must.Get(s.js.Stream(s.t.Context(), stream)).CachedInfo().State.Msgs)
}

// progress waits until some hundreds more commands have been decided.
func (s *site) progress() {
	s.t.Helper()
	const decided = `SELECT count(*) FROM settle.journal`
	goal := s.count(decided) + 300
	testenv.Eventually(s.t, "commands to be decided", func() bool { return s.count(decided) >= goal })
}

func (s *site) awaitQuiet() {
	s.t.Helper()
	testenv.Eventually(s.t, "everything to be decided and published", func() bool {
		return s.stored("SETTLE_COMMANDS") == 0 && s.stored("SETTLE_EVENTS") == s.count(`SELECT count(*) FROM settle.events`) &&
			s.count(`SELECT count(*) FROM settle.dead_letter_outbox`) == 0
	})
}

// verify has the fault harness's checker compare the servers with what was sent.
func (s *site) verify() {
	s.t.Helper()
	s.awaitQuiet()
	ctx := s.t.Context()
	evidence := &check.Evidence{Sent: s.load.sent}
	must.Get(0, pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error { return evidence.ReadLedger(ctx, tx) }))
	must.Get(0, evidence.ReadStreams(ctx, s.js))
	findings := evidence.Check()
	if len(findings) > 0 || len(evidence.Sent) == 0 {
		s.t.Errorf("%d findings in %d commands, first %v", len(findings), len(evidence.Sent), findings[:min(len(findings), 5)])
	}
	s.t.Logf("checked %d commands and %d dead letters", len(evidence.Sent), len(evidence.DeadLetters))
}

const (
	accounts = 32
	pace     = 20 * time.Millisecond // of each account, so that a takeover leaves no great backlog
)

// A load pays into each account and takes the same amount out, again and again,
// so a command that passes another is rejected. A few overdrafts are planted.
type load struct {
	js      jetstream.JetStream
	next    [accounts]int
	refused atomic.Int64 // publishes that were not confirmed

	mu   sync.Mutex
	sent []check.Command
}

// start sends until stop is called. It may be called again after that.
func (l *load) start(t *testing.T) (stop func()) {
	var stopping atomic.Bool
	var producers sync.WaitGroup
	for account := range accounts {
		producers.Go(func() {
			for turns := time.Tick(pace); !stopping.Load(); <-turns {
				if err := l.send(t.Context(), account); err != nil {
					if t.Context().Err() == nil {
						t.Errorf("send: %v", err)
					}
					return
				}
			}
		})
	}
	stop = func() { stopping.Store(true); producers.Wait() }
	t.Cleanup(stop)
	return stop
}

func (l *load) send(ctx context.Context, account int) error {
	n := l.next[account]
	l.next[account]++
	c := check.Command{ID: fmt.Sprintf("c%d-%d", account, n), Stream: fmt.Sprint("account/a", account), Name: "withdraw", Amount: int64((n + 1) / 2)}
	switch {
	case n == 0:
		c.Name = "open"
	case n%100 == 3 || n%100 == 4:
		c.Amount, c.Doomed = 1<<40, true
	case n%2 == 1:
		c.Name = "deposit"
	}
	c.Body = fmt.Sprintf(`{"amount":%d}`, c.Amount)
	if n == 0 {
		c.Body = `{"owner":"Test"}`
	}
	msg := &nats.Msg{Subject: fmt.Sprintf("settle.cmd.account.%s.a%d", c.Name, account), Header: nats.Header{"Settle-Command-Id": {c.ID}}, Data: []byte(c.Body)}
	for ctx.Err() == nil {
		ack, err := l.js.PublishMsg(ctx, msg)
		if errors.Is(err, jetstream.ErrNoStreamResponse) {
			l.refused.Add(1)
			continue
		}
		if err != nil {
			return err
		}
		c.Sequence = ack.Sequence
		l.mu.Lock()
		defer l.mu.Unlock()
		l.sent = append(l.sent, c)
		return nil
	}
	return ctx.Err()
}
