// Package status reads how a whole service is doing, and pauses it. It needs no
// running consumer or relay.
package status

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/store/source"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/wire"
)

// A Report is a service at one moment.
type Report struct {
	Namespace wire.Namespace `json:"namespace"`
	Time      time.Time      `json:"time"` // by PostgreSQL's clock
	Hold

	Lag       *Lag   `json:"lag"` // nil if NATS could not be asked
	NATSError string `json:"nats_error,omitempty"`

	Problems   Problems                 `json:"problems"`
	Standstill *subscription.Standstill `json:"standstill,omitempty"`

	Partitions  []Partition   `json:"partitions"`
	Members     []Member      `json:"members"` // the live ones
	Outbox      relay.Backlog `json:"outbox"`
	DeadLetters DeadLetters   `json:"dead_letters"`

	Repartition *layout.Change `json:"repartition,omitempty"` // nil if none is under way, or NATS could not be asked

	Sources []source.Status `json:"sources,omitempty"`

	PausedSubscriptions []Hold `json:"paused_subscriptions"`
}

// A Partition is one share of the command stream.
type Partition struct {
	Partition int    `json:"partition"`
	Strays    bool   `json:"strays,omitempty"` // it takes the subjects that fit no other
	Owner     string `json:"owner"`            // a member's name; empty if it has no live owner
	Epoch     int64  `json:"epoch"`
	Waiting   *int64 `json:"waiting"` // nil if it has no consumer to ask
}

// A Member is a running consumer or relay. One process may be several.
type Member struct {
	Role      string    `json:"role"`
	Name      string    `json:"name"` // host and process id
	Build     string    `json:"build"`
	StartedAt time.Time `json:"started_at"`
	Leaving   bool      `json:"leaving"`
	Leases    int       `json:"leases"`            // a relay with none stands by
	Trouble   string    `json:"trouble,omitempty"` // what keeps it from working
}

// DeadLetters counts the unresolved dead letters.
type DeadLetters struct {
	Open      int64     `json:"open"`
	Redriving int64     `json:"redriving"`
	Rejected  int64     `json:"rejected"` // of Open, the business rejections
	OldestAt  time.Time `json:"oldest_at,omitzero"`
}

// Read reports on a namespace. A failure of NATS, or a nil js, is not an error: see
// Report.NATSError. After an error, the report has nothing but its Problems.
func Read(ctx context.Context, db *pgxpool.Pool, js jetstream.JetStream, namespace wire.Namespace) (Report, error) {
	r, err := diagnose(ctx, db, js, namespace)
	if err != nil {
		return Report{Problems: r.Problems}, err
	}
	err = r.readBacklogs(ctx, db, js)
	if err == nil {
		err = r.judgeWaits(ctx, db)
	}
	if err == nil {
		err = r.judgeReadModels(ctx, db)
	}
	if err != nil {
		return Report{Problems: append(Unreadable(err), r.Problems...)}, err
	}
	if err := probeDisk(ctx, db); postgres.IsDiskFull(err) {
		r.Problems = append(Unreadable(err), r.Problems...)
	}
	r.judgeAgreement(ctx, db, js)
	r.judgeSources()
	r.judgeBacklogs()
	return r, nil
}

// Diagnose returns the problems of the servers and the processes. It measures no
// backlog and writes nothing, so it is cheap enough to call every few seconds.
func Diagnose(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) Problems {
	r, _ := diagnose(ctx, db, js, namespace) // the error is among the problems
	return r.Problems
}

// diagnose asks both servers at once, so that one which hangs does not get the other blamed.
func diagnose(ctx context.Context, db postgres.Querier, js jetstream.JetStream, namespace wire.Namespace) (Report, error) {
	ofNATS := make(chan Problems, 1)
	go func() { ofNATS <- examineNATS(ctx, js, namespace) }()
	r := Report{Namespace: namespace, Problems: Problems{}}
	state, err := r.readProcesses(ctx, db)
	r.Problems = append(r.Problems, <-ofNATS...)
	if err != nil {
		r.Problems = append(Unreadable(err), r.Problems...)
		return r, err
	}
	r.judgeDatabase(state)
	r.judgeProcesses()
	return r, nil
}

func (r *Report) readProcesses(ctx context.Context, db postgres.Querier) (state databaseState, err error) {
	schema := postgres.Schema(r.Namespace)
	b := &pgx.Batch{}
	b.Queue(`SELECT now(), set_config('jit', 'off', true)`).QueryRow(func(row pgx.Row) error { return row.Scan(&r.Time, nil) })
	b.Queue(schema.SQL(selectHold)).QueryRow(r.scan)
	queueHolds(b, schema, &r.PausedSubscriptions)
	b.Queue(schema.SQL(`
		SELECT l.slot, coalesce(m.name, ''), l.epoch
		FROM settle.leases l LEFT JOIN settle.members m ON m.id = l.owner AND m.expires_at > now()
		WHERE l.role = $1::text AND NOT l.retired ORDER BY l.slot`), lease.RoleConsumer,
	).Query(postgres.CollectInto(&r.Partitions, func(row pgx.CollectableRow) (p Partition, err error) {
		err = row.Scan(&p.Partition, &p.Owner, &p.Epoch)
		return p, err
	}))
	b.Queue(schema.SQL(`
		SELECT m.role, m.name, m.build, m.started_at AT TIME ZONE 'UTC', m.leaving, (SELECT count(*) FROM settle.leases WHERE owner = m.id),
		       coalesce(m.trouble, '')
		FROM settle.members m WHERE m.expires_at > now() ORDER BY m.role, m.started_at`),
	).Query(postgres.CollectInto(&r.Members, pgx.RowToStructByPos[Member]))
	state.queue(b)
	if err := db.SendBatch(ctx, b).Close(); err != nil {
		return state, postgres.Classify("read the status", err)
	}
	r.Time = r.Time.UTC()
	r.Standstill, err = subscription.ReadStandstill(ctx, db, schema)
	return state, err
}

func (r *Report) readBacklogs(ctx context.Context, db postgres.Querier, js jetstream.JetStream) (err error) {
	r.DeadLetters, err = CountDeadLetters(ctx, db, r.Namespace)
	if err != nil {
		return err
	}
	known, err := layout.Store{DB: db, Schema: postgres.Schema(r.Namespace)}.Read(ctx)
	if err != nil {
		return err
	}
	if err := r.readLag(ctx, db, js, known); err != nil {
		r.NATSError, js = err.Error(), nil
	}
	if n := len(r.Partitions); n > 0 {
		r.Partitions[n-1].Strays = true
	}
	r.Sources, err = source.List(ctx, db, postgres.Schema(r.Namespace))
	if err != nil {
		return err
	}
	r.Outbox, err = relay.ReadBacklog(ctx, db, js, r.Namespace)
	return err
}

const selectDeadLetters = `
	SELECT count(*) FILTER (WHERE status = 'open'), count(*) FILTER (WHERE status = 'redriving'),
	       count(*) FILTER (WHERE status = 'open' AND code = 'rejected'), min(failed_at)
	FROM settle.dead_letters WHERE status IN ('open', 'redriving')`

// Faults counts the open letters that need an operator. A business rejection has had its answer.
func (d DeadLetters) Faults() int64 { return d.Open - d.Rejected }

func (d *DeadLetters) scan(row pgx.Row) error {
	var oldest *time.Time
	err := row.Scan(&d.Open, &d.Redriving, &d.Rejected, &oldest)
	if oldest != nil {
		d.OldestAt = oldest.UTC()
	}
	return err
}

// CountDeadLetters reads only the DeadLetters of a [Report].
func CountDeadLetters(ctx context.Context, db postgres.Querier, namespace wire.Namespace) (DeadLetters, error) {
	var d DeadLetters
	err := d.scan(db.QueryRow(ctx, postgres.Schema(namespace).SQL(selectDeadLetters)))
	return d, postgres.Classify("count dead letters", err)
}
