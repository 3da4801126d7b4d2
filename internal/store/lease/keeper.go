package lease

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// DefaultTTL is how long a member's leases outlast its last heartbeat.
const DefaultTTL = 6 * time.Second

const (
	beatsPerTTL = 12

	// statementTimeout bounds each of the keeper's round trips.
	statementTimeout = 3 * time.Second
)

// Config describes a member.
type Config struct {
	Role    string
	Slots   int // 0 if they are made, and may be changed, by others
	Build   string
	Catalog map[string]string // see [Keeper.KnownToPeers]
	Logger  *slog.Logger
	TTL     time.Duration // the same for all members of a role; 0 means DefaultTTL

	// Able, if set, reports whether this member could serve a slot now. One
	// that has been unable for half a TTL leaves its slots to the others.
	Able func() bool

	// Trouble, if set, returns what keeps this member from working, or nil. Each
	// heartbeat records it, for whoever asks how the service is doing.
	Trouble func() error

	Standby Standby // may be nil

	// Admit, if set, must succeed before this member takes a slot, and again after each
	// restart or failover of PostgreSQL. No work of the member is running meanwhile.
	Admit func(context.Context) error

	// Beat, if set, hears how each heartbeat went, before any work starts on
	// the strength of it, and whether an operator has paused the service.
	// The next heartbeat waits for it, so its queries go through [Keeper.DB].
	Beat func(paused bool, err error)
}

// A Standby keeps a member from taking slots, and makes it give up those that it has.
type Standby interface {
	Standby() bool
	// Resumed delivers when Standby has become false, so that no heartbeat need be awaited.
	Resumed() <-chan struct{}
}

// A Keeper wins this process its share of a role's slots, and keeps them.
type Keeper struct {
	pool   *pgxpool.Pool // shared with other work, which may fill it
	schema postgres.Schema
	config Config
	id     uuid.UUID
	name   string

	trouble  atomic.Pointer[error]
	obstacle atomic.Pointer[error]

	// Only Run's goroutine uses the rest.
	own        *pgxpool.Pool // what leases depend on goes through it; see [Keeper.connect]
	terms      map[int]*term
	ended      chan int // slots whose work has returned
	joined     bool
	lastBeat   time.Time
	lastAble   time.Time
	patientTil time.Time
	lastClear  time.Time // when nothing last kept it from taking slots
	server     time.Time // when the server of the latest heartbeat was started
	admitted   time.Time // that, as of Config.Admit's latest success
}

// A term is a lease with its running work.
type term struct {
	Lease
	end     context.CancelCauseFunc
	ending  bool
	revoked bool // with all others, by a change of the slots
}

// NewKeeper returns a Keeper that has not joined yet.
func NewKeeper(pool *pgxpool.Pool, schema postgres.Schema, config Config) *Keeper {
	config.TTL = cmp.Or(config.TTL, DefaultTTL)
	config.Logger = cmp.Or(config.Logger, slog.Default()).With("role", config.Role)
	host, _ := os.Hostname() // the name is only for operators to read
	k := &Keeper{
		pool: pool, own: pool, schema: schema, config: config,
		id: uuid.New(), name: fmt.Sprintf("%s:%d", host, os.Getpid()),
		terms: map[int]*term{}, ended: make(chan int),
	}
	k.trouble.Store(new(errors.New("waiting for the first heartbeat")))
	k.obstacle.Store(new(error))
	return k
}

// Member returns this member's id.
func (k *Keeper) Member() uuid.UUID { return k.id }

// Err returns why the latest heartbeat failed, or nil.
func (k *Keeper) Err() error { return *k.trouble.Load() }

// Obstacle returns what has kept this member from taking a slot for half a TTL or more, or nil.
func (k *Keeper) Obstacle() error { return *k.obstacle.Load() }

// Run calls work, in a goroutine of its own, for each lease that it wins, and
// gives the lease up when work returns. Work's context ends when the lease is
// wanted elsewhere, when it is lost (the cause is then lock_expired), and when
// ctx ends. Run rides out outages, and returns once ctx and all work have ended.
func (k *Keeper) Run(ctx context.Context, work func(context.Context, Lease)) {
	defer k.connect(ctx)()
	// Leases must be renewed while work drains, and given up afterwards.
	steady := context.WithoutCancel(ctx)
	ticker := time.NewTicker(k.config.TTL / beatsPerTTL)
	defer ticker.Stop()
	k.lastAble, k.lastClear = time.Now(), time.Now()
	var resumed <-chan struct{}
	if k.config.Standby != nil {
		resumed = k.config.Standby.Resumed()
	}
	k.tick(ctx, work)
	for done := ctx.Done(); done != nil || len(k.terms) > 0; {
		select {
		case <-done:
			done = nil
		case <-ticker.C:
			k.tick(ctx, work)
		case <-resumed:
			k.tick(ctx, work)
		case number := <-k.ended:
			t := k.terms[number]
			delete(k.terms, number)
			switch {
			case !t.revoked:
				k.giveUp(steady, t.Lease)
			case !slices.ContainsFunc(slices.Collect(maps.Values(k.terms)), func(t *term) bool { return t.revoked }):
				k.tick(ctx, work) // every slot is vacant, so no heartbeat is awaited
			}
		}
	}
	if k.joined && k.Err() == nil {
		_ = within(steady, func(ctx context.Context) error { // the row expires by itself otherwise
			_, err := k.heartbeat(ctx, 0, true, "")
			return err
		})
	}
}

func (k *Keeper) tick(ctx context.Context, work func(context.Context, Lease)) {
	able := k.config.Able == nil || k.config.Able()
	if able {
		k.lastAble = time.Now()
	}
	leaving := ctx.Err() != nil || time.Since(k.lastAble) > k.config.TTL/2 || k.config.Standby != nil && k.config.Standby.Standby()
	var r roster
	err := within(context.WithoutCancel(ctx), func(ctx context.Context) (err error) {
		if !k.joined {
			if err := k.join(ctx); err != nil {
				return err
			}
		}
		refused := k.Obstacle() != nil && !k.admitted.Equal(k.server) // so no slot is set aside for it
		r, err = k.heartbeat(ctx, k.config.TTL, leaving || refused, k.describeTrouble())
		return err
	})
	k.report(err)
	if k.config.Beat != nil {
		k.config.Beat(r.paused, err)
	}
	if err != nil {
		return
	}
	if !k.server.IsZero() && !k.server.Equal(r.server) {
		k.pool.Reset() // it may still lead to the former primary
	}
	k.joined, k.server = r.joined, r.server
	// After an outage every member has expired. Let the others come back.
	if !k.lastBeat.IsZero() && time.Since(k.lastBeat) > k.config.TTL/2 {
		k.patientTil = time.Now().Add(k.config.TTL / 3)
	}
	k.lastBeat = time.Now()
	k.reconcile(ctx, r.slots)
	switch {
	case k.admitted.Equal(k.server):
		err = k.rebalance(ctx, r, work)
	case len(k.terms) == 0 && able && !leaving:
		err = k.admit(ctx, r, work)
	}
	k.noteObstacle(err)
}

// admit is rebalance for a server on which the member has had no lease.
func (k *Keeper) admit(ctx context.Context, r roster, work func(context.Context, Lease)) error {
	if k.config.Admit != nil {
		if err := k.config.Admit(ctx); err != nil {
			return err
		}
	}
	k.admitted = r.server
	return k.rebalance(ctx, r, work)
}

// noteObstacle lets a short failure pass, since members get in each other's way.
func (k *Keeper) noteObstacle(err error) {
	switch {
	case err == nil:
		k.lastClear = time.Now()
	case time.Since(k.lastClear) < k.config.TTL/2:
		return
	case k.Obstacle() == nil:
		k.config.Logger.Warn("cannot take a lease", "code", errors.CodeOf(err), "error", err)
	}
	k.obstacle.Store(&err)
}

func (k *Keeper) describeTrouble() string {
	const maxBytes = 500
	if k.config.Trouble == nil {
		return ""
	}
	if err := k.config.Trouble(); err != nil {
		return wire.Printable(strings.Join(strings.Fields(err.Error()), " "), maxBytes)
	}
	return ""
}

// report logs the start and the end of trouble, and nothing in between.
func (k *Keeper) report(err error) {
	before := *k.trouble.Swap(&err)
	switch {
	case err != nil && (before == nil || k.lastBeat.IsZero() && errors.CodeOf(before) == errors.CodeOther):
		k.config.Logger.Warn("cannot renew leases", "error", err)
	case err == nil && before != nil && !k.lastBeat.IsZero():
		k.config.Logger.Info("renewing leases again")
	}
	if postgres.IsReadOnly(err) {
		k.pool.Reset() // after a failover, only new connections reach the new primary
		k.own.Reset()
	}
}

// reconcile makes the running terms agree with the rows.
func (k *Keeper) reconcile(ctx context.Context, slots []slot) {
	for _, t := range k.terms {
		if !t.server.Equal(k.server) {
			t.stop(newerr.Lock(errors.CodeLockExpired, "", errors.New("PostgreSQL has restarted or failed over")))
		}
		if len(slots) > 0 && t.Epoch < slots[0].revoked {
			t.revoked = true
			t.stop(newerr.Lock(errors.CodeLockExpired, "", errors.New("the slots have been changed")))
		}
	}
	for _, s := range slots {
		t := k.terms[s.number]
		switch {
		case t != nil && !t.ending && (s.owner != k.id || s.epoch != t.Epoch):
			k.config.Logger.Warn("lost a lease", "slot", s.number, "epoch", t.Epoch)
			t.stop(newerr.Lock(errors.CodeLockExpired, "", errors.New("the lease has passed to another owner")))
		case t == nil && s.owner == k.id: // an acquire or a release whose answer was lost
			k.giveUp(context.WithoutCancel(ctx), Lease{Slot: s.number, Epoch: s.epoch, id: s.id})
		}
	}
}

func (k *Keeper) rebalance(ctx context.Context, r roster, work func(context.Context, Lease)) (failure error) {
	missing := fairShare(k.id, r.takers, r.slots)
	for _, number := range slices.Sorted(maps.Keys(k.terms)) {
		switch t := k.terms[number]; {
		case t.ending:
		case missing > 0:
			missing--
		default:
			t.stop(nil)
		}
	}
	for _, s := range r.slots {
		if missing == 0 || ctx.Err() != nil || time.Since(k.lastBeat) > k.config.TTL/6 {
			break // the next heartbeat is due before the rest
		}
		if !s.vacant() || k.terms[s.number] != nil || s.expired && time.Now().Before(k.patientTil) {
			continue
		}
		won, err := k.take(ctx, s, work)
		if failure = cmp.Or(failure, err); won {
			missing--
		}
	}
	return failure
}

func (k *Keeper) take(ctx context.Context, s slot, work func(context.Context, Lease)) (won bool, err error) {
	var l Lease
	err = within(context.WithoutCancel(ctx), func(ctx context.Context) (err error) {
		l, won, err = k.acquire(ctx, s)
		return err
	})
	if !won {
		return false, err
	}
	k.config.Logger.Debug("took a lease", "slot", l.Slot, "epoch", l.Epoch, "from_dead_owner", s.expired)
	termCtx, end := context.WithCancelCause(ctx)
	k.terms[l.Slot] = &term{Lease: l, end: end}
	go func() {
		defer func() { k.ended <- l.Slot }()
		defer end(nil)
		work(termCtx, l)
	}()
	return true, nil
}

// giveUp releases a lease unless PostgreSQL is known to be unusable. One that
// is not released is tried again after the next heartbeat, or expires.
func (k *Keeper) giveUp(ctx context.Context, l Lease) {
	if k.Err() != nil {
		return
	}
	l.server = k.server // its row outlives the server that granted it
	err := within(ctx, func(ctx context.Context) error { return k.release(ctx, l) })
	if err != nil {
		k.trouble.Store(&err)
		k.config.Logger.Warn("cannot give up a lease", "slot", l.Slot, "code", errors.CodeOf(err), "error", err)
	}
}

func (t *term) stop(cause error) {
	t.ending = true
	t.end(cause)
}

func within(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return call(ctx)
}
