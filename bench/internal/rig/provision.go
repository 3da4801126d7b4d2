package rig

import (
	"context"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/bench/internal/peer"
	"github.com/settle/settle/bench/internal/workload"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// fillWindow is how many commands are published for each one that awaits its ack.
const fillWindow = 4000

// Accounts are opened in SQL, as if their events had been published long ago. $2 is
// the workload's History: so many deposits to each account, of its number plus 1.
const (
	accounts   = ` FROM (` + workload.StreamsSQL + `) s`
	history    = accounts + `, generate_series(0, $2::integer) AS deposits`
	seedHeads  = `INSERT INTO settle.streams (stream, version) SELECT stream, 1 + $2::integer` + accounts
	seedEvents = `
		INSERT INTO settle.events (stream, version, id, type, schema_version, data, recorded_at)
		SELECT stream, 1 + deposits, md5(stream || deposits)::uuid, CASE deposits WHEN 0 THEN 'opened' ELSE 'deposited' END, 1,
		       CASE deposits WHEN 0 THEN '{"owner":"Ada","currency":"USD"}'
		                     ELSE format('{"amount":%s,"balance":%s}', n + 1, (n + 1) * deposits) END::json, now()` + history + `
		ORDER BY deposits, n`
	seedBalances = `
		INSERT INTO settle_read.balances (account, currency, balance) SELECT split_part(stream, '/', 2), 'USD', (n + 1) * $2::integer` + accounts
	seedPeer = `INSERT INTO settle.accounts SELECT stream, 1 + $2::integer, (n + 1) * $2::integer` + accounts

	// The log goes round the accounts, in commits of 1,000 events.
	seedLog = `
		INSERT INTO settle.event_log (last_position, streams, versions)
		SELECT max(position), array_agg(stream ORDER BY position), array_agg(version ORDER BY position)
		FROM (SELECT stream, 1 + deposits AS version, deposits * $1::integer + n + 1 AS position` + history + `) e
		GROUP BY (position - 1) / 1000`
)

// provision creates the namespace, with its accounts open.
func (r *run) provision(ctx context.Context) error {
	r.onExit(func() error {
		_, err := r.pool.Exec(context.WithoutCancel(ctx), fmt.Sprintf(`DROP SCHEMA IF EXISTS %[1]s, %[1]s_read CASCADE`, r.namespace))
		return err
	})
	if r.isPeer() {
		return r.provisionPeer(ctx)
	}
	return r.provisionSettle(ctx)
}

func (r *run) isPeer() bool { return r.system == workload.Peer || r.system == workload.PeerOrdered }

// sql points a statement at the run's schema, and at that of its read models.
func (r *run) sql(statement string) string {
	return strings.ReplaceAll(r.schema.SQL(statement), "settle_read.", r.schema.Name()+"_read.")
}

// provisionSettle serves the floor too.
func (r *run) provisionSettle(ctx context.Context) error {
	program := r.workload.Program()
	if r.workload.Name == workload.CatchUp {
		program = "consumer" // the database first hears of the model when the clock runs
	}
	if err := r.operate(ctx, program, "migrate"); err != nil {
		return err
	}
	if err := r.seed(ctx, "settle.streams", seedHeads); err != nil {
		return err
	}
	if err := r.seed(ctx, "settle.events", seedEvents); err != nil {
		return err
	}
	if err := r.seed(ctx, "settle_read.balances", seedBalances); err != nil || r.workload.History == 0 {
		return err
	}
	if err := r.seed(ctx, "settle.event_log", seedLog); err != nil {
		return err
	}
	// The event stream goes on after the history, as if that had expired. Otherwise the relay would publish it.
	stream, err := r.js.Stream(ctx, r.namespace.EventStream())
	if err != nil {
		return err
	}
	return stream.Purge(ctx, jetstream.WithPurgeSequence(uint64(r.workload.StoredEvents())+1))
}

func (r *run) provisionPeer(ctx context.Context) error {
	streams := broker.Streams{Namespace: r.namespace}
	commands := streams.Commands()
	commands.SubjectTransform = nil // the peer has no use for partitions
	for _, config := range []jetstream.StreamConfig{commands, streams.Events(), streams.DeadLetters()} {
		if _, err := r.js.CreateStream(ctx, config); err != nil {
			return err
		}
	}
	if _, err := r.pool.Exec(ctx, "CREATE SCHEMA "+r.schema.Name()+";"+r.sql(peer.Schema)); err != nil {
		return err
	}
	return r.seed(ctx, "settle.accounts", seedPeer)
}

// seed fills a table, and does at once what autovacuum would do during the run.
func (r *run) seed(ctx context.Context, table, insert string) error {
	if _, err := r.pool.Exec(ctx, r.sql(insert), r.workload.Accounts, r.workload.History); err != nil {
		return fmt.Errorf("seed %s: %w", table, err)
	}
	_, err := r.pool.Exec(ctx, r.sql("VACUUM ANALYZE "+table))
	return err
}

// fill publishes the whole plan.
func (r *run) fill(ctx context.Context) error {
	for i := range r.plan.Commands {
		m, sent := r.message(i), i+1
		if sent%fillWindow != 0 && sent != len(r.plan.Commands) {
			if err := r.conn.PublishMsg(m); err != nil {
				return err
			}
			continue
		}
		ack, err := r.js.PublishMsg(ctx, m)
		if err != nil {
			return fmt.Errorf("fill the backlog: %w", err)
		}
		if ack.Sequence != uint64(sent) {
			return fmt.Errorf("the stream stored %d commands out of %d", ack.Sequence, sent)
		}
	}
	return nil
}

// message returns the plan's nth command as Settle's client would send it.
func (r *run) message(n int) *nats.Msg {
	c := r.plan.Commands[n]
	return &nats.Msg{
		Subject: r.namespace.CommandSubject(ledger.Name, c.Name(), c.AccountID()),
		Header:  nats.Header{wire.HeaderCommandID: {workload.CommandID(n)}},
		Data:    c.Body(),
	}
}
