//go:build unix

package faults

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	natsserver "github.com/nats-io/nats-server/v2/server"

	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

// leasesOf returns the slots that a program owns.
func (r *rig) leasesOf(ctx context.Context, p *program) (slots []int, err error) {
	err = await(ctx, "the leases of "+p.name, func(ctx context.Context) error {
		rows, _ := r.pool.Query(ctx, `SELECT l.slot FROM settle.leases l JOIN settle.members m ON m.id = l.owner WHERE `+isProcess, p.pid)
		slots, err = pgx.CollectRows(rows, pgx.RowTo[int])
		return err
	})
	return slots, err
}

// awaitSuccessors times how long it takes until the victim's slots all have other
// owners, and until those have done the work that was waiting by then.
func (r *rig) awaitSuccessors(ctx context.Context, f *fault, slots []int) error {
	if len(slots) == 0 {
		return nil
	}
	err := await(ctx, "successors to "+f.victim.name, func(ctx context.Context) error {
		return r.pool.QueryRow(ctx, `
			SELECT FROM settle.leases l JOIN settle.members m ON m.id = l.owner
			WHERE l.role = $2 AND l.slot = ANY ($3) AND m.name NOT LIKE '%:' || $1::integer
			HAVING count(*) = cardinality($3)`, f.victim.pid, f.role, slots).Scan()
	})
	if err != nil {
		return err
	}
	f.takeover = time.Since(f.at)
	if f.role == lease.RoleRelay {
		err = r.awaitPublished(ctx)
	} else {
		err = r.awaitAnswers(ctx, slots)
	}
	f.caughtUp = time.Since(f.at)
	return err
}

// awaitAnswers sends an old command again to each of the partitions, and waits
// for the verdicts.
func (r *rig) awaitAnswers(ctx context.Context, partitions []int) error {
	verdicts, err := r.conn.SubscribeSync(r.conn.NewInbox() + ".*")
	if err != nil {
		return err
	}
	defer verdicts.Unsubscribe() //nolint:errcheck // it ends with the connection otherwise
	waiting := map[string]*check.Command{}
	for _, partition := range partitions {
		if probe := r.probes[partition]; probe != nil { // the partition of strays has none
			waiting[strings.TrimSuffix(verdicts.Subject, "*")+probe.Account] = probe
		}
	}
	return await(ctx, fmt.Sprint("verdicts from partitions ", partitions), func(ctx context.Context) error {
		for inbox, probe := range waiting {
			m := message(probe)
			m.Header.Set(wire.HeaderReplyTo, inbox)
			if _, err := r.js.PublishMsg(ctx, m); err != nil {
				return err
			}
		}
		for len(waiting) > 0 {
			verdict, err := verdicts.NextMsgWithContext(ctx)
			if err != nil {
				return fmt.Errorf("%d are missing: %w", len(waiting), err)
			}
			delete(waiting, verdict.Subject)
		}
		return nil
	})
}

// chooseProbes picks one of the commands for each partition.
func (r *rig) chooseProbes(commands []check.Command) error {
	config := broker.Streams{Namespace: namespace}.Commands().SubjectTransform
	transform, err := natsserver.NewSubjectTransform(config.Source, config.Destination)
	if err != nil {
		return err
	}
	r.probes = map[int]*check.Command{}
	for _, c := range commands {
		partition, err := strconv.Atoi(strings.Split(transform.TransformSubject(message(&c).Subject), ".")[2])
		if err != nil {
			return err
		}
		r.probes[partition] = &c
	}
	if len(r.probes) != broker.DefaultPartitions {
		return fmt.Errorf("the accounts reach only %d partitions", len(r.probes))
	}
	return nil
}

// awaitPublished waits until the event stream is as long as all histories are now.
func (r *rig) awaitPublished(ctx context.Context) error {
	var committed uint64
	err := await(ctx, "the count of events", func(ctx context.Context) error {
		return r.pool.QueryRow(ctx, `SELECT coalesce(sum(version), 0)::bigint FROM settle.streams`).Scan(&committed)
	})
	if err != nil {
		return err
	}
	return awaitZero(ctx, "events to be published", func(ctx context.Context) (uint64, error) {
		info, err := r.streamInfo(ctx, namespace.EventStream())
		if err != nil {
			return 0, err
		}
		return committed - min(committed, info.State.Msgs), nil
	})
}

// awaitBacklog waits until at most limit commands lack an ack.
func (r *rig) awaitBacklog(ctx context.Context, limit uint64) error {
	return awaitZero(ctx, "commands to be acked", func(ctx context.Context) (uint64, error) {
		info, err := r.streamInfo(ctx, namespace.CommandStream())
		if err != nil {
			return 0, err
		}
		return info.State.Msgs - min(info.State.Msgs, limit), nil
	})
}

// awaitQuiet waits until there is nothing left to do.
func (r *rig) awaitQuiet(ctx context.Context) error {
	if err := r.awaitBacklog(ctx, 0); err != nil {
		return err
	}
	if err := r.awaitPublished(ctx); err != nil {
		return err
	}
	return awaitZero(ctx, "dead letters to be published", func(ctx context.Context) (left uint64, err error) {
		err = r.pool.QueryRow(ctx, `SELECT count(*) FROM settle.dead_letter_outbox`).Scan(&left)
		return left, err
	})
}

// awaitZero waits for a count to reach 0, and is patient for as long as it falls.
func awaitZero(ctx context.Context, what string, count func(context.Context) (uint64, error)) error {
	for lowest := ^uint64(0); lowest > 0; {
		err := await(ctx, what, func(ctx context.Context) error {
			left, err := count(ctx)
			if err == nil && left >= lowest {
				err = fmt.Errorf("%d are left", left)
			}
			if err == nil {
				lowest = left
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
