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
			SELECT FROM settle.leases l LEFT JOIN settle.members m ON m.id = l.owner
			WHERE l.role = $2 AND l.slot = ANY ($3) AND (l.retired OR m.name NOT LIKE '%:' || $1::integer)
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
	probes, err := r.chooseProbes(ctx)
	if err != nil {
		return err
	}
	waiting := map[string]*check.Command{}
	for _, partition := range partitions {
		if probe := probes[partition]; probe != nil { // the partition of strays has none
			waiting[strings.TrimSuffix(verdicts.Subject, "*")+probe.ID] = probe
		}
	}
	return await(ctx, fmt.Sprint("verdicts from partitions ", partitions), func(ctx context.Context) error {
		for inbox, probe := range waiting {
			if _, err := r.js.PublishMsg(ctx, message(probe, inbox)); err != nil {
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

// chooseProbes picks a command for each of the partitions that there are now.
func (r *rig) chooseProbes(ctx context.Context) (map[int]*check.Command, error) {
	var count int
	err := await(ctx, "the count of partitions", func(ctx context.Context) error {
		return r.pool.QueryRow(ctx, `SELECT max(slot) FROM settle.leases WHERE role = 'consumer' AND NOT retired`).Scan(&count)
	})
	if err != nil {
		return nil, err
	}
	config := broker.Streams{Namespace: namespace, Partitions: count}.Commands().SubjectTransform
	transform, err := natsserver.NewSubjectTransform(config.Source, config.Destination)
	if err != nil {
		return nil, err
	}
	probes := map[int]*check.Command{}
	for _, c := range r.probes {
		partition, err := strconv.Atoi(strings.Split(transform.TransformSubject(message(&c, "").Subject), ".")[2])
		if err != nil {
			return nil, err
		}
		probes[partition] = &c
	}
	return probes, nil
}
