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
	// inject breaks something, calls struck, and returns when it is mended.
	inject func(ctx context.Context, r *rig, f *fault) error
}

const (
	briefly   = time.Second
	pastLease = lease.DefaultTTL + 2*time.Second
)

var kinds = []*kind{
	{"consumer: kill -9", lease.RoleConsumer, "owner", briefly, signal(syscall.SIGKILL)},
	{"consumer: SIGSTOP", lease.RoleConsumer, "owner", briefly, signal(syscall.SIGSTOP)},
	{"consumer: SIGTERM", lease.RoleConsumer, "rollout", briefly, signal(syscall.SIGTERM)},
	{"consumer: cut from PostgreSQL", lease.RoleConsumer, "", briefly, cut(database)},
	{"consumer: cut from NATS", lease.RoleConsumer, "", briefly, cut(natsServer)},
	{"consumer: stalled to PostgreSQL", lease.RoleConsumer, "owner", pastLease, stall(database)},
	{"consumer: stalled to NATS", lease.RoleConsumer, "", pastLease, stall(natsServer)},
	{"relay: kill -9", lease.RoleRelay, "relay", briefly, signal(syscall.SIGKILL)},
	{"relay: SIGSTOP", lease.RoleRelay, "relay", briefly, signal(syscall.SIGSTOP)},
	{"relay: SIGTERM", lease.RoleRelay, "relay", briefly, signal(syscall.SIGTERM)},
	{"relay: cut from a server", lease.RoleRelay, "relay", briefly, func(ctx context.Context, r *rig, f *fault) error { return cut(f.link)(ctx, r, f) }},
	{"relay: stalled to a server", lease.RoleRelay, "relay", pastLease, func(ctx context.Context, r *rig, f *fault) error { return stall(f.link)(ctx, r, f) }},
	{"PostgreSQL: crash", "", "server", briefly, crashPostgres},
	{"NATS: leader steps down", "", "server", briefly, stepDown},
	{"NATS: leader restarts", "", "server", briefly, endLeader((*devstack.NATS).Stop)},
	{"NATS: kill -9 of the leader", "", "server", briefly, endLeader((*devstack.NATS).Crash)},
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

	victim *program
	onHit  func()

	// What became of it.
	at, mended         time.Time
	atWork             bool
	takeover, caughtUp time.Duration // 0 unless leases had to move
}

// plan deals the kinds like cards, so that a run has equally many of each.
func plan(random *rand.Rand, count int) []*fault {
	var faults []*fault
	for len(faults) < count {
		for _, i := range random.Perm(len(kinds)) {
			faults = append(faults, &fault{
				kind:     kinds[i],
				hold:     time.Duration(random.Int64N(int64(kinds[i].maxHold))),
				consumer: random.IntN(consumers),
				link:     pick(random, database, natsServer),
				action:   pick(random, testenv.CutBefore, testenv.CutAfter),
				stream:   pick(random, namespace.CommandStream(), namespace.EventStream()),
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
		select {
		case <-p.process.Done():
		case <-time.After(testenv.Patience):
			return fmt.Errorf("%s did not end", p.name)
		}
		if err := p.process.Wait(); err != nil && sig == syscall.SIGTERM {
			return fmt.Errorf("%s did not end cleanly: %w", p.name, err)
		}
		if err := p.start(); err != nil {
			return err
		}
		return r.awaitMember(ctx, p)
	}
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
