package relay

import (
	"context"
	"fmt"
	"math"
	"strconv"
	"testing"

	"github.com/jackc/pgx/v5"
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
	records := r.place(r.Pool, 1, 1)
	r.startWithoutPolling()
	r.wantEvents(records)
	for _, count := range []int{1, eventlog.Few, eventlog.Few + 1, eventlog.MaxBatch + 1} {
		end := int64(len(records) + count)
		records = append(records, r.place(r.Pool, count, end)...)
		r.must(r.announce(end))
		r.wantEvents(records)
	}
}

func TestPlacedEventsArePublishedIfTheWakeUpIsLost(t *testing.T) {
	r := newRig(t)
	r.start()
	first := r.append(1)
	r.wantEvents(first)
	r.wantEvents(first, r.place(r.Pool, 2, 3))
}

func TestTheRelayGoesAsFarAsIsAnnouncedAndLogged(t *testing.T) {
	r := newRig(t)
	term := r.leasedTerm()
	term.reconciled.Store(true)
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
	r.place(r.Pool, 1, 1)
	term.announced.Store(1)
	if _, err := term.followPlaced(t.Context()); errors.CodeOf(err) != errors.CodeLockExpired || term.logEnd.Load() != 0 {
		t.Errorf("the relay is at %d, with the error %v", term.logEnd.Load(), err)
	}
}

func TestACommitNeitherPassesTheOutboxNorWaitsForTheLog(t *testing.T) {
	r := newRig(t)
	slow := r.begin()
	first := r.place(slow, 1, 1)
	second := r.place(r.Pool, 1, 0)
	r.must(slow.Commit(t.Context()))
	third := r.place(r.Pool, 3, 0)
	r.start()
	r.wantEvents(first, second, third)
}

func TestACommitSeesTheOutboxAfterItsIDsHaveStartedAgain(t *testing.T) {
	r := newRig(t)
	relay, first := r.start(), r.append(1)
	r.eventually("a watermark", func() bool { return r.Count(`settle.event_watermark WHERE id = 2`) == 1 })
	r.wantEvents(first)
	relay.stop()
	second := r.place(r.Pool, 1, 2)
	r.exec(`TRUNCATE settle.event_outbox RESTART IDENTITY`)
	third, fourth := r.append(3), r.place(r.Pool, 3, 0)
	r.start()
	r.wantEvents(first, second, third, fourth)
}

func TestTheRelayEndsACommitThatFreezesHoldingTheLog(t *testing.T) {
	r := newRig(t)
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
