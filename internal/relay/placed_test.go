package relay

import (
	"context"
	"fmt"
	"math"
	"strconv"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/store/eventlog"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/outgoing"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

// tryPlacing stores events as a consumer does, and returns the position that it would announce.
func (r *rig) tryPlacing(db postgres.Querier, records []event.Record) (placed int64, err error) {
	b := &pgx.Batch{}
	eventsql.QueuePlacedEvents(b, r.Schema, records, &placed)
	err = db.SendBatch(r.t.Context(), b).Close()
	return placed, err
}

// place stores further events, and wants them to be placed up to a position, or with 0 to be queued.
func (r *rig) place(db postgres.Querier, count int, want int64) []event.Record {
	r.t.Helper()
	records := r.records(count, "alice", "bob", "carol")
	if placed := must.Get(r.tryPlacing(db, records)); placed != want {
		r.t.Fatalf("the events were placed up to %d, want %d", placed, want)
	}
	return records
}

// placeInTurn is place that waits for the log's lock, which a running relay may hold at any moment.
func (r *rig) placeInTurn(count int) (records []event.Record, placed int64) {
	b, records := &pgx.Batch{}, r.records(count, "alice", "bob", "carol")
	b.Queue(r.Schema.SQL(`SELECT pg_advisory_xact_lock('settle.event_log'::regclass::oid::integer, 1)`))
	eventsql.QueuePlacedEvents(b, r.Schema, records, &placed)
	r.must(r.Pool.SendBatch(r.t.Context(), b).Close())
	if placed == 0 {
		r.t.Fatal("the events went to the outbox")
	}
	return records, placed
}

// permitPlacing stands for a relay that keeps its permit fresh, until a real one gives its own.
func (r *rig) permitPlacing() {
	r.exec(`INSERT INTO settle.placing_permits VALUES (now() + interval '1 hour', 0)`)
}

func (r *rig) announce(placed int64) error {
	return r.NATS.Publish(outgoing.WakeSubject(r.Namespace), outgoing.WakeUp{Reason: outgoing.WakeForEvents, Placed: placed}.Body())
}

// startWithoutPolling starts a relay that finds only the work that it is told of.
func (r *rig) startWithoutPolling() {
	relay := must.Get(New(r.Pool, r.NATS, Config{Namespace: r.Namespace, Logger: r.Logger}))
	testenv.Serve(r.t, func(ctx context.Context) error {
		relay.keeper.Run(ctx, func(ctx context.Context, l lease.Lease) {
			term := newTerm(relay, l)
			term.poller.step = func(context.Context) (progress, error) { return idle, nil }
			_ = term.run(ctx)
		})
		return nil
	})
}

func TestPlacedEventsArePublishedOnAWakeUp(t *testing.T) {
	r := newRig(t)
	r.permitPlacing()
	records := r.place(r.Pool, 1, 1)
	r.startWithoutPolling()
	r.wantEvents(records)
	for _, count := range []int{1, eventlog.Few, eventlog.Few + 1, eventlog.MaxBatch + 1} {
		more, end := r.placeInTurn(count)
		records = append(records, more...)
		r.must(r.announce(end))
		r.wantEvents(records)
	}
}

func TestPlacedEventsArePublishedIfTheWakeUpIsLost(t *testing.T) {
	r := newRig(t)
	r.permitPlacing()
	first := r.place(r.Pool, 1, 1)
	r.start()
	r.wantEvents(first)
	second, _ := r.placeInTurn(2)
	r.wantEvents(first, second)
}

func TestTheRelayGoesAsFarAsIsAnnouncedAndLogged(t *testing.T) {
	r := newRig(t)
	term := r.leasedTerm()
	term.reconciled.Store(true)
	r.permitPlacing()
	r.place(r.Pool, 2, 2)
	r.place(r.Pool, 1, 3) // which may not have reached a standby
	for _, step := range []struct{ announced, end int64 }{{2, 2}, {1, 2}, {4, 3}, {math.MaxInt64, 3}} {
		term.announced.Store(step.announced)
		must.Get(term.followPlaced(t.Context()))
		if end := term.logEnd.Load(); end != step.end {
			t.Fatalf("after hearing of %d the relay is at %d, want %d", step.announced, end, step.end)
		}
	}
	r.place(r.Pool, 1, 4)
	if must.Get(term.followPlaced(t.Context())); term.logEnd.Load() != 3 {
		t.Error("a false announcement has covered a later commit")
	}
}

func TestATermTakesUpNoPositionFromAnotherServer(t *testing.T) {
	r := newRig(t, testenv.OwnServers())
	term := r.leasedTerm()
	term.reconciled.Store(true)
	r.must(r.Servers.Postgres.Stop())
	r.must(r.Servers.Postgres.Restart(t.Context()))
	r.Pool.Reset()
	r.permitPlacing()
	r.place(r.Pool, 1, 1)
	term.announced.Store(1)
	if _, err := term.followPlaced(t.Context()); errors.CodeOf(err) != errors.CodeLockExpired || term.logEnd.Load() != 0 {
		t.Errorf("the relay is at %d, with the error %v", term.logEnd.Load(), err)
	}
}

func TestACommitNeitherPassesTheOutboxNorWaitsForTheLog(t *testing.T) {
	r := newRig(t)
	r.permitPlacing()
	slow := r.begin()
	first := r.place(slow, 1, 1)
	second := r.place(r.Pool, 1, 0)
	r.must(slow.Commit(t.Context()))
	third := r.place(r.Pool, 3, 0)
	r.start()
	r.wantEvents(first, second, third)
}

func TestOnlyARelayThatIsAtWorkLetsTheLogGrow(t *testing.T) {
	r := newRig(t)
	ctx, term := t.Context(), r.leasedTerm()
	term.reconciled.Store(true)
	claim := func() {
		term.permitted = time.Time{}
		must.Get(term.sequence(ctx))
	}
	claim()
	r.place(r.Pool, 1, 0) // a relay that claims nothing may be blind to the outbox
	claim()
	r.exec(`UPDATE settle.placing_permits SET expires_at = expires_at + interval '1 hour'`) // however slow this test is
	r.place(r.Pool, 1, 2)
	r.exec(`UPDATE settle.placing_permits SET expires_at = expires_at - interval '1 hour' - $1::interval`, permitFor)
	r.place(r.Pool, 1, 0)
}

func TestAStrayThatComesAndGoesWhileNoRelayRunsCostsNoEvent(t *testing.T) {
	r := newRig(t)
	name := r.Namespace.EventStream()
	r.reconfigure(name, func(c *jetstream.StreamConfig) { c.Retention = jetstream.InterestPolicy })
	must.Get(r.handle(name).CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "reader", FilterSubject: string(r.Namespace) + ".evt.account.deposited.>"}))
	relay := r.start()
	r.wantEvents(r.append(1))
	r.AwaitRows(1, `settle.placing_permits`)
	relay.stop()
	r.must(r.publishStray(nil)) // nobody wants it, so the stream drops it
	r.place(r.Pool, 2, 0)
	r.start()
	r.await(name, 3)
}

func TestARelayThatKnowsNothingOfTheLogsLockCannotClaim(t *testing.T) {
	r := newRig(t)
	_, err := r.Pool.Exec(t.Context(), r.Schema.SQL(`SELECT settle.relay_turn('settle.event_log')`))
	if postgres.State(err) != "42883" {
		t.Errorf("the first call of such a relay's claim gave %v", err)
	}
}

func TestTheRelayEndsACommitThatFreezesHoldingTheLog(t *testing.T) {
	r := newRig(t)
	r.permitPlacing()
	frozen := r.begin()
	must.Get(r.tryPlacing(frozen, r.records(1, "dave")))
	r.start()
	r.wantEvents(r.place(r.Pool, 1, 0))
	if frozen.Commit(t.Context()) == nil {
		t.Error("the frozen transaction could still commit")
	}
}

func TestRivalCommitsKeepEachAggregateInOrder(t *testing.T) {
	const writers, commits = 4, 150
	r := newRig(t)
	r.permitPlacing()
	r.start()
	var group errgroup.Group
	for writer := range writers {
		records := r.records(commits, fmt.Sprint("writer-", writer))
		group.Go(func() error {
			for i := range records {
				placed, err := r.tryPlacing(r.Pool, records[i:i+1])
				if err = errors.Join(err, r.announce(placed)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	r.must(group.Wait())
	versions := map[string]int{}
	for _, m := range r.await(r.Namespace.EventStream(), writers*commits) {
		versions[m.Subject]++
		if got := m.Header.Get(wire.HeaderAggregateVersion); got != strconv.Itoa(versions[m.Subject]) {
			t.Fatalf("sequence %d is version %s of %s, want %d", m.Sequence, got, m.Subject, versions[m.Subject])
		}
	}
}
