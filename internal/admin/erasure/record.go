package erasure

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/postgres"
)

// A Record says that a person was to be forgotten. It has none of their data but the id.
type Record struct {
	Subject     event.StreamID `json:"subject"`
	Actor       string         `json:"actor"`
	RequestedAt time.Time      `json:"requested_at"`
	FinishedAt  *time.Time     `json:"finished_at"`
}

// Records lists the erasures, oldest first.
func Records(ctx context.Context, db postgres.Querier, schema postgres.Schema) ([]Record, error) {
	return postgres.Select(ctx, db, "read the erasures", func(row pgx.CollectableRow) (r Record, err error) {
		err = row.Scan(postgres.Stream(&r.Subject), &r.Actor, &r.RequestedAt, &r.FinishedAt)
		return r, err
	}, schema.SQL(`SELECT subject, actor, requested_at, finished_at FROM settle.erasures ORDER BY id`))
}

// A record is an erasure's row.
type record struct {
	id    int64 // 0 until the row exists
	actor string
	salt  []byte
	saved int  // how many of the person's strings the row has
	known bool // the person has been on record before this run
}

// takeTurn waits until no other erasure runs, since two would restart each other's rebuilds.
// The turn is a transaction that only holds a lock, so a crash gives it up.
func (e *Eraser) takeTurn(ctx context.Context) (release func(), err error) {
	for delays := wait.Backoff(20*time.Millisecond, time.Second); ; wait.Sleep(ctx, delays.NextBackOff(), nil) {
		tx, err := e.Pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
		if err != nil {
			return nil, postgres.Classify("wait for another erasure", err)
		}
		release = func() { _ = tx.Rollback(context.WithoutCancel(ctx)) } // a connection that fails is closed
		var mine bool
		err = tx.QueryRow(ctx, e.sql(`
			SELECT pg_try_advisory_xact_lock('settle.erasures'::regclass::oid::integer, 0), set_config('idle_in_transaction_session_timeout', '0', true)`),
			pgx.QueryExecModeSimpleProtocol).Scan(&mine, nil) // which leaves no snapshot open
		if mine {
			return release, nil
		}
		release()
		if err != nil {
			return nil, postgres.Classify("wait for another erasure", err)
		}
		e.step("Waiting for another erasure")
	}
}

// open goes on with a person's unfinished erasure, or prepares a new one.
func (e *Eraser) open(ctx context.Context, js jetstream.JetStream, subject event.StreamID, request Request) (*erasure, error) {
	x := &erasure{
		Eraser: e, js: js, erased: map[event.StreamID]int64{}, events: map[string]bool{}, confirmed: request.Letters,
		declared: e.Registry.AggregateNames(),
		record:   record{actor: request.Actor, salt: []byte(rand.Text())},
		report:   Report{Subject: subject, DryRun: request.DryRun, Models: []string{}},
	}
	var (
		blanked [][]byte
		stream  event.StreamID
		version int64
		events  []string
	)
	b := &pgx.Batch{}
	b.Queue(e.sql(`SELECT id, salt, strings FROM settle.erasures WHERE subject = $1::text ORDER BY id DESC LIMIT 1`), subject.String()).QueryRow(func(row pgx.Row) error {
		var last record
		err := row.Scan(&last.id, &last.salt, &blanked)
		if errors.Is(err, pgx.ErrNoRows) {
			return nil
		}
		if last.salt != nil {
			x.record = last
		}
		x.record.known = true
		return err
	})
	b.Queue(e.sql(`
		SELECT stream, version, CASE WHEN finished_at IS NULL THEN events END
		FROM settle.erasures e JOIN settle.erased_streams s ON s.erasure = e.id WHERE subject = $1::text ORDER BY s.id`), subject.String(),
	).Query(postgres.ForEach([]any{postgres.Stream(&stream), &version, &events}, func() error {
		x.erased[stream] = version
		for _, name := range events {
			x.events[name] = true
		}
		return nil
	}))
	if err := e.Pool.SendBatch(ctx, b).Close(); err != nil {
		return nil, postgres.Classify("read the erasures", err)
	}
	person, err := e.Registry.Person(subject, x.record.salt)
	if err != nil {
		return nil, err
	}
	for _, value := range blanked {
		person.Recall(string(value))
	}
	x.person, x.record.saved = person, len(blanked)
	return x, nil
}

// putAllOnRecord records those of a request's people who have no unfinished erasure, so that a resumed run finds them all.
func (e *Eraser) putAllOnRecord(ctx context.Context, request Request) error {
	_, err := e.Pool.Exec(ctx, e.sql(`
		INSERT INTO settle.erasures (subject, actor, salt)
		SELECT DISTINCT ON (subject) subject, $3::text, salt FROM unnest($1::text[], $2::bytea[]) AS person (subject, salt)
		WHERE NOT EXISTS (SELECT FROM settle.erasures e WHERE e.subject = person.subject COLLATE "C" AND finished_at IS NULL)`),
		names(request.Subjects), postgres.Column(request.Subjects, func(*event.StreamID) []byte { return []byte(rand.Text()) }), request.Actor)
	return postgres.Classify("record the erasures", err)
}

// saveStrings keeps the person's strings with the unfinished erasure. Once they are blanked, nothing else says what to look for.
func (x *erasure) saveStrings(ctx context.Context) error {
	if x.record.saved == x.person.StringCount() {
		return nil
	}
	all := postgres.Column(x.person.Strings(), func(s *string) []byte { return []byte(*s) })
	_, err := x.Pool.Exec(ctx, x.sql(`UPDATE settle.erasures SET strings = $2::bytea[] WHERE id = $1::bigint`), x.record.id, all)
	if err == nil {
		x.record.saved = len(all)
	}
	return postgres.Classify("record the erasure", err)
}

func (x *erasure) putOnRecord(ctx context.Context) error {
	if x.record.id != 0 || x.report.DryRun {
		return nil
	}
	err := x.Pool.QueryRow(ctx, x.sql(`INSERT INTO settle.erasures (subject, actor, salt) VALUES ($1::text, $2::text, $3::bytea) RETURNING id`),
		x.person.ID.String(), x.record.actor, x.record.salt).Scan(&x.record.id)
	return postgres.Classify("record the erasure", err)
}

func (x *erasure) close(ctx context.Context) error {
	_, err := x.Pool.Exec(ctx, x.sql(`UPDATE settle.erasures SET finished_at = now(), salt = NULL, strings = NULL WHERE id = $1::bigint`), x.record.id)
	return postgres.Classify("record the erasure", err)
}
