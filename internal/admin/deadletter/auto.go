package deadletter

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/repair"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
)

// AutoActor is the actor of automatic repairs.
const AutoActor = "auto-repair"

const (
	roleRepairer = "repairer"

	// A pass starts every autoInterval. It takes autoPage letters at a time, and
	// rests after each page, to leave the database to the commands.
	autoInterval = time.Second
	autoPage     = 100
	autoRest     = 100 * time.Millisecond

	// autoLookBack is how many ids a pass reads again, since they are not committed in order.
	autoLookBack = 20_000

	// autoGap is the longest break in automatic repair whose letters still count as new.
	autoGap = 10 * time.Minute

	// maxReleases is how often in a row letters are given back after a failure.
	maxReleases    = 3
	releaseTimeout = time.Second
)

// An AutoRepairer applies conservative repairs to new dead letters. Of all the
// replicas that run one, one works at a time.
//
// It claims a letter, for good, before it runs a handler on it. So it never
// loops, whether the repair fails again or the dry run kills the process.
type AutoRepairer struct {
	service *Service
	keeper  *lease.Keeper
	log     *slog.Logger
	started time.Time
	paused  atomic.Bool

	// Only the goroutine that holds the lease uses these fields.
	claimed  []int64 // letters that are claimed and not yet finished
	releases int
}

// NewAutoRepairer returns a repairer for the letters that fail from now on.
func (s *Service) NewAutoRepairer(build string, log *slog.Logger) *AutoRepairer {
	a := &AutoRepairer{service: s, log: log, started: time.Now()}
	a.keeper = lease.NewKeeper(s.config.Pool, s.schema, lease.Config{
		Role: roleRepairer, Slots: 1, Build: build, Logger: log,
		Beat: func(paused bool, err error) { a.paused.Store(paused || err != nil) },
	})
	return a
}

// Run works until ctx ends, and rides out outages.
func (a *AutoRepairer) Run(ctx context.Context) {
	a.keeper.Run(ctx, func(ctx context.Context, _ lease.Lease) {
		var after int64
		for ; ctx.Err() == nil; wait.Sleep(ctx, autoInterval, nil) {
			newest, err := a.pass(ctx, after)
			if err == nil {
				after, a.releases = max(after, newest-autoLookBack), 0
			} else if ctx.Err() == nil {
				a.log.Warn("automatic repair failed, and will go on", "error", err)
			}
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
		defer cancel()
		_ = a.release(ctx) // at worst they are left to an operator
	})
}

// pass repairs the new letters beyond an id. It returns how far it has looked.
func (a *AutoRepairer) pass(ctx context.Context, after int64) (int64, error) {
	for !a.paused.Load() {
		if err := a.release(ctx); err != nil {
			return 0, err
		}
		letters, newest, err := a.find(ctx, after)
		if err == nil {
			err = a.repair(ctx, letters)
		}
		if err != nil || len(letters) < autoPage {
			return newest, err
		}
		after = letters[len(letters)-1].ID
		wait.Sleep(ctx, autoRest, nil)
	}
	return 0, nil
}

// find reads a page of new letters that nobody has touched, and the highest id that any letter had before the read.
func (a *AutoRepairer) find(ctx context.Context, after int64) (letters []Letter, newest int64, err error) {
	s := a.service
	b := postgres.NewPinnedBatch()
	b.Queue(s.schema.SQL(`SELECT coalesce(max(id), 0) FROM settle.dead_letters`)).QueryRow(func(row pgx.Row) error { return row.Scan(&newest) })
	b.Queue(s.schema.SQL(`
		SELECT `+letterColumns+` FROM settle.dead_letters d
		WHERE d.id > $1::bigint AND d.status = 'open' AND d.code NOT IN ('rejected', 'id_conflict', 'crashed', 'timeout')
		  AND d.failed_at >= (
			SELECT least($2::timestamptz, min(started_at)) FROM settle.members
			WHERE role = $3::text AND expires_at > $2::timestamptz - make_interval(secs => $4::float8))
		  AND NOT EXISTS (SELECT FROM settle.repair_attempts WHERE dead_letter = d.id OFFSET 0)
		  AND NOT EXISTS (SELECT FROM settle.dead_letter_actions WHERE dead_letter = d.id OFFSET 0)
		ORDER BY d.id LIMIT $5::integer`), after, a.started, roleRepairer, autoGap.Seconds(), autoPage,
	).Query(postgres.CollectInto(&letters, rowToLetter))
	err = s.send(ctx, "look for new dead letters", b)
	return letters, newest, err
}

func (a *AutoRepairer) repair(ctx context.Context, letters []Letter) error {
	var (
		operation = &Operation{Request: Request{Verb: Repair, Mode: repair.Conservative, Actor: AutoActor}}
		proposer  = a.service.newProposer(operation.Request)
		proposals []*Proposal
	)
	for _, l := range letters {
		won, err := a.claim(ctx, l.ID)
		if err != nil {
			return err
		}
		if !won {
			continue
		}
		p, err := proposer.propose(ctx, l, false)
		if errors.IsRetryable(err) {
			return err
		}
		if err != nil {
			a.log.Warn("cannot diagnose a dead letter", "dead_letter", l.ID, "error", err)
			continue
		}
		proposals = append(proposals, p)
	}
	err := a.service.newRun(operation).applyProposals(ctx, proposals)
	effects := operation.Report().Effects
	if effects[Changed] > 0 {
		a.log.Info("repaired dead letters", "count", effects[Changed])
	}
	if effects[Refused] > 0 {
		a.log.Info("left repairable dead letters to an operator: each would overtake an earlier one, or has changed", "count", effects[Refused])
	}
	if err == nil {
		a.claimed = nil
	}
	return err
}

func (a *AutoRepairer) claim(ctx context.Context, id int64) (won bool, err error) {
	a.claimed = append(a.claimed, id) // first, since a failed commit may have happened
	b := &pgx.Batch{}
	b.Queue(`SELECT set_config('synchronous_commit', 'off', true)`) // a claim must survive a crash of this process, not one of PostgreSQL
	b.Queue(a.service.schema.SQL(`
		WITH claimed AS (INSERT INTO settle.repair_attempts VALUES ($1::bigint, 'started') ON CONFLICT DO NOTHING RETURNING 1)
		SELECT EXISTS (SELECT FROM claimed)`), id,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&won) })
	err = a.service.send(ctx, "claim a dead letter", b)
	return won, err
}

// release gives back the letters that an outage or a shutdown left unfinished.
// If that keeps happening they are the likelier cause, and stay claimed.
func (a *AutoRepairer) release(ctx context.Context) error {
	if len(a.claimed) > 0 && a.releases < maxReleases {
		b := postgres.NewPinnedBatch()
		b.Queue(a.service.schema.SQL(`DELETE FROM settle.repair_attempts WHERE dead_letter = ANY ($1::bigint[]) AND result = 'started'`), a.claimed)
		if err := a.service.send(ctx, "give back dead letters", b); err != nil {
			return err
		}
		a.releases++
	}
	a.claimed = nil
	return nil
}
