//go:build unix

package faults

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/test/testenv"
)

// A kind is one way of breaking things.
type kind struct {
	name string
	role string // of the program that it strikes; empty for a server
	// Faults of one lane never overlap. That keeps a quorum of NATS nodes and one
	// relay alive. It also lets a partition make progress between two deaths of its
	// owner, without which Settle rightly takes a command for their cause.
	lane    string
	maxHold time.Duration
	// A rare kind is dealt once for every rareEvery times that the others are.
	rare bool
	// The share of a lasting kind is spread over the time until it is mended, in which no other fault starts.
	lasting bool
	// prepare, if there is one, runs before the fault's share of the commands is sent.
	prepare injector
	// inject breaks something, calls struck, and returns when it is mended.
	inject injector
}

const (
	briefly   = time.Second
	pastLease = lease.DefaultTTL + 2*time.Second

	rareEvery = 4
)

var kinds = []*kind{
	{name: "consumer: kill -9", role: lease.RoleConsumer, lane: "owner", maxHold: briefly, inject: signal(syscall.SIGKILL)},
	{name: "consumer: SIGSTOP", role: lease.RoleConsumer, lane: "owner", maxHold: briefly, inject: signal(syscall.SIGSTOP)},
	{name: "consumer: SIGTERM", role: lease.RoleConsumer, lane: "rollout", maxHold: briefly, inject: signal(syscall.SIGTERM)},
	{name: "consumer: cut from PostgreSQL", role: lease.RoleConsumer, maxHold: briefly, inject: cut(database)},
	{name: "consumer: cut from NATS", role: lease.RoleConsumer, maxHold: briefly, inject: cut(natsServer)},
	{name: "consumer: stalled to PostgreSQL", role: lease.RoleConsumer, lane: "owner", maxHold: pastLease, inject: stall(database)},
	{name: "consumer: stalled to NATS", role: lease.RoleConsumer, maxHold: pastLease, inject: stall(natsServer)},
	{name: "relay: kill -9", role: lease.RoleRelay, lane: "relay", maxHold: briefly, inject: signal(syscall.SIGKILL)},
	{name: "relay: SIGSTOP", role: lease.RoleRelay, lane: "relay", maxHold: briefly, inject: signal(syscall.SIGSTOP)},
	{name: "relay: SIGTERM", role: lease.RoleRelay, lane: "relay", maxHold: briefly, inject: signal(syscall.SIGTERM)},
	{name: "relay: cut from a server", role: lease.RoleRelay, lane: "relay", maxHold: briefly, inject: onEitherLink(cut)},
	{name: "relay: stalled to a server", role: lease.RoleRelay, lane: "relay", maxHold: pastLease, inject: onEitherLink(stall)},
	{name: "PostgreSQL: crash", lane: "server", maxHold: briefly, inject: crashPostgres},
	{name: "NATS: leader steps down", lane: "server", maxHold: briefly, inject: stepDown},
	{name: "NATS: leader restarts", lane: "server", maxHold: briefly, inject: endLeader((*devstack.NATS).Stop)},
	{name: "NATS: kill -9 of the leader", lane: "server", maxHold: briefly, inject: endLeader((*devstack.NATS).Crash)},
	{name: "NATS: loses its tail", lane: "server", maxHold: briefly, prepare: copyStores, inject: loseTail},
	{name: "NATS: loses its store", lane: "server", maxHold: briefly, rare: true, inject: loseStore}, // all history is published again
	{name: "NATS: stray publishes", maxHold: briefly, inject: publishStrays},
	{name: "consumers: rollout", role: lease.RoleConsumer, lane: "rollout", maxHold: briefly, inject: rollOut},
	{name: "consumers: rollback", role: lease.RoleConsumer, lane: "rollout", maxHold: briefly, inject: rollBack},
	repartitioning,
}

// A fault is one use of a kind.
type fault struct {
	*kind
	// The seed's choices.
	hold     time.Duration // how long it lasts, beyond what it has to wait for
	consumer int
	link     server         // on which it waits for work to pass
	action   testenv.Action // for the chunk that a cut meets
	stream   string         // whose leader it strikes
	release  int            // which of the other releases it deploys
	reach    int            // how many consumers get that release before a rollback

	victim  *program
	claimed *program // the victim, or the consumer that a rollout has come to; guarded by the schedule
	onHit   func()
	moveTo  func(context.Context, *program) error // claims another program, once that is free

	// What became of it.
	at, mended         time.Time
	atWork             bool
	takeover, caughtUp time.Duration // 0 unless leases had to move

	// For a loss of NATS's data: where the copy of the stores ends, if there is one,
	// and how many events and undecided obligations came after that.
	keptUntil            time.Time
	keptEvents           uint64
	lostEvents, lostOwed int64
}

// plan deals the kinds like cards, so that a run has equally many of each, the
// rare ones apart.
func plan(random *rand.Rand, deck []*kind, count int) []*fault {
	var faults []*fault
	for deal := 0; len(faults) < count; deal++ {
		for _, i := range random.Perm(len(deck)) {
			if deck[i].rare && deal%rareEvery != 0 {
				continue
			}
			faults = append(faults, &fault{
				kind:     deck[i],
				hold:     time.Duration(random.Int64N(int64(deck[i].maxHold))),
				consumer: random.IntN(consumers),
				link:     pick(random, database, natsServer),
				action:   pick(random, testenv.CutBefore, testenv.CutAfter),
				stream:   pick(random, namespace.CommandStream(), namespace.EventStream()),
				release:  random.IntN(len(check.Releases()) - 1),
				reach:    min(1+random.IntN(2*consumers), consumers), // mostly all, so that the tables are swapped
			})
		}
	}
	return faults[:count]
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (f *fault) struck() {
	f.at = time.Now()
	f.onHit()
}

func (f *fault) noteUpset() {
	if f.lane == "server" || f.lane == "partitions" {
		serversUpset.Store(new(time.Now()))
	}
}

type injector = func(ctx context.Context, r *rig, f *fault) error

// signal keeps the program down or frozen until the others have taken its work.
func signal(sig syscall.Signal) injector {
	return func(ctx context.Context, r *rig, f *fault) error {
		p := f.victim
		held, err := r.leasesOf(ctx, p)
		if err != nil {
			return err
		}
		f.atWork = p.aim(f.link, testenv.Pass, func() { p.process.Signal(sig); f.struck() })
		if err := r.awaitSuccessors(ctx, f, held); err != nil {
			return err
		}
		if err := sleep(ctx, f.hold); err != nil {
			return err
		}
		if sig == syscall.SIGSTOP {
			p.process.Signal(syscall.SIGCONT)
			return r.awaitMember(ctx, p)
		}
		if err := p.awaitEnd(sig); err != nil {
			return err
		}
		if err := p.start(); err != nil {
			return err
		}
		return r.awaitMember(ctx, p)
	}
}

// onEitherLink leaves the choice of a server to the seed.
func onEitherLink(on func(server) injector) injector {
	return func(ctx context.Context, r *rig, f *fault) error { return on(f.link)(ctx, r, f) }
}

// cut breaks a connection around a piece of work, then refuses all for a while.
func cut(link server) injector {
	return func(ctx context.Context, _ *rig, f *fault) error {
		f.atWork = f.victim.aim(link, f.action, f.struck)
		// Let the chunk be dealt with before its connection is closed with the rest.
		if err := sleep(ctx, pollInterval); err != nil {
			return err
		}
		for _, proxy := range f.victim.proxies[link] {
			proxy.Refuse()
			defer proxy.Resume()
		}
		return sleep(ctx, f.hold)
	}
}

// stall delays the rest of a piece of work, and all else, at times for longer
// than a lease lasts.
func stall(link server) injector {
	return func(ctx context.Context, _ *rig, f *fault) error {
		f.atWork = f.victim.aim(link, testenv.Pass, func() {
			for _, proxy := range f.victim.proxies[link] {
				proxy.Stall()
			}
			f.struck()
		})
		for _, proxy := range f.victim.proxies[link] {
			defer proxy.Resume()
		}
		return sleep(ctx, f.hold)
	}
}

func crashPostgres(ctx context.Context, r *rig, f *fault) error {
	f.atWork = f.victim.aim(database, testenv.Pass, f.struck)
	if err := r.postgres.Crash(); err != nil {
		return err
	}
	if err := sleep(ctx, f.hold); err != nil {
		return err
	}
	return r.postgres.Restart(ctx)
}

func stepDown(ctx context.Context, r *rig, f *fault) error {
	f.atWork = f.victim.aim(natsServer, testenv.Pass, f.struck)
	err := await(ctx, "the leader to step down", func(ctx context.Context) error {
		reply, err := r.conn.RequestWithContext(ctx, "$JS.API.STREAM.LEADER.STEPDOWN."+f.stream, nil)
		if err != nil {
			return err
		}
		var answer struct{ Success bool }
		if json.Unmarshal(reply.Data, &answer) != nil || !answer.Success {
			return fmt.Errorf("the answer was %s", reply.Data)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return r.awaitReplicas(ctx)
}

func endLeader(end func(*devstack.NATS) error) injector {
	return func(ctx context.Context, r *rig, f *fault) error {
		var leader *devstack.NATS
		err := await(ctx, "a leader", func(ctx context.Context) error {
			info, err := r.streamInfo(ctx, f.stream)
			if err == nil {
				leader = r.nodes[info.Cluster.Leader]
			}
			return err
		})
		if err != nil {
			return err
		}
		f.atWork = f.victim.aim(natsServer, testenv.Pass, f.struck)
		if err := end(leader); err != nil {
			return err
		}
		if err := sleep(ctx, f.hold); err != nil {
			return err
		}
		if err := leader.Restart(ctx); err != nil {
			return err
		}
		return r.awaitReplicas(ctx)
	}
}
