package relay

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/source"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

// leasedTerm returns a term that holds the lease, and whose workers the test steps itself.
func (r *rig) leasedTerm() *term {
	relay := must.Get(New(r.Pool, r.NATS, Config{Namespace: r.Namespace, Logger: r.Logger}))
	leases := make(chan lease.Lease, 1)
	testenv.Serve(r.t, func(ctx context.Context) error {
		relay.keeper.Run(ctx, func(ctx context.Context, l lease.Lease) { leases <- l; <-ctx.Done() })
		return nil
	})
	return newTerm(relay, testenv.Receive(r.t, "the lease", leases))
}

// withoutStandby runs work, and cancels each commit's wait for the standby, as a time-out does.
func (r *rig) withoutStandby(work func()) {
	done := make(chan struct{})
	go func() { defer close(done); work() }()
	r.eventually("the work to end", func() bool {
		r.Count(`pg_stat_activity WHERE CASE WHEN wait_event = 'SyncRep' THEN pg_cancel_backend(pid) END`)
		select {
		case <-done:
			return true
		default:
			return false
		}
	})
}

// A worker cannot tell whether the standby has the rows that it reads, so these stand for rows that it lacks.
func TestNothingReachesNATSWhileTheStandbyIsAway(t *testing.T) {
	r := newRig(t, testenv.OwnServers())
	ctx, term := t.Context(), r.leasedTerm()
	events, letters := newEventPublisher(term), newDeadLetterPublisher(term)
	must.Get(term.stream(ctx, events.name))
	r.must(letters.check(ctx))
	r.append(1)
	r.exec(`INSERT INTO settle.event_log (last_position, streams, versions) SELECT 1, streams, versions FROM settle.event_outbox`)
	r.addLetters(1, []byte("x"))
	r.enqueue(r.Pool, mail(r.createStream("MAIL"), "k", "hello"))
	r.exec(`INSERT INTO settle.sources (name) VALUES ('mail')`)
	mailbox := r.handle(r.streamName("MAIL"))
	reader := &sourceReader{term: term, Declared: source.Declared{Name: "mail", SourceDeclaration: wire.SourceDeclaration{Stream: r.streamName("MAIL")}}}

	r.exec(`ALTER SYSTEM SET synchronous_standby_names = 'absent'`)
	r.exec(`SELECT pg_reload_conf()`)
	defer r.exec(`SELECT pg_reload_conf()`)
	defer r.exec(`ALTER SYSTEM RESET synchronous_standby_names`)
	r.withoutStandby(func() {
		for term.write(ctx, "probe", func(b *pgx.Batch) { lease.Confirm(b, r.Schema, term.lease) }) == nil {
		}
		r.Pool.Reset()
		command := Message{ID: "c", Topic: r.Namespace.CommandSubject("account", "open", "a"), Headers: map[string]string{}}
		_ = term.admit(ctx, "owe a command", []owed{{Message: command}}, func(*pgx.Batch) {})
		_, _ = newSender(term).sendNext(ctx)
		_ = events.withoutStream(ctx, nil)
		_, _ = events.step(ctx)
		term.reconciled.Store(true)
		r.exec(`SET LOCAL synchronous_commit = off; DELETE FROM settle.event_outbox`)
		_, _ = term.sequence(ctx)
		_, _ = term.followPlaced(ctx)
		_, _ = letters.sync(ctx)
		_, _ = (&outboxPublisher{term: term}).sendFresh(ctx)
		_ = reader.open(ctx)
	})
	for what, count := range map[string]int{
		"events":                   r.Stored(events.name),
		"positions to forward":     int(term.logEnd.Load()),
		"dead letters":             r.Stored(letters.name),
		"commands":                 r.Stored(r.Namespace.CommandStream()),
		"messages":                 r.Stored(r.streamName("MAIL")),
		"consumers for the source": must.Get(mailbox.Info(ctx)).State.Consumers,
	} {
		if count > 0 {
			t.Errorf("%s: %d, want none", what, count)
		}
	}
}
