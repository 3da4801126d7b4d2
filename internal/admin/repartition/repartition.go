// Package repartition changes the command stream's partition count while the service runs.
//
// It has the consumers read both the old and the new partitions, and then changes the stream's
// transform. The consumers do the rest: see package partitions. Each step may be repeated.
package repartition

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/wait"
	"github.com/settle/settle/internal/consumer/partitions"
	"github.com/settle/settle/internal/relay"
	"github.com/settle/settle/internal/store/layout"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	pollEvery = 100 * time.Millisecond

	// maxUpdates allows for servers that apply an update late, or lose it.
	maxUpdates = 100

	// tryTimeout bounds one try at a step, since a request that meets an election is never answered.
	tryTimeout = 15 * time.Second
)

var errOvertaken = errors.Transport(errors.Retryable, "", errors.New("the partitions' layout keeps changing"))

// A Request is one change of the count.
type Request struct {
	Namespace wire.Namespace
	Pool      *pgxpool.Pool
	JetStream jetstream.JetStream
	Count     int
	Actor     string

	Waiting func(reason string) // if set, hears each new reason for which the change takes time
}

// A Report says what a request would do, or has done.
type Report struct {
	From      int    `json:"from"`
	To        int    `json:"to"`
	Meanwhile int    `json:"meanwhile"` // the partitions that have owners during the change
	Commands  uint64 `json:"commands"`  // that waited in the stream at the start
	Consumers int    `json:"consumers"` // live ones

	// Switched means that the stream has the count, so that the consumers need no further help.
	// Done means that they have taken it up, and WaitsFor says why they have not.
	Switched bool   `json:"switched"`
	Done     bool   `json:"done"`
	WaitsFor string `json:"waits_for,omitempty"`
}

func (r Request) servers() partitions.Servers {
	return partitions.Servers{Namespace: r.Namespace, DB: r.Pool, JS: r.JetStream}
}

// target returns the partitioning to change to. A stream that has the count stays as it is.
func (r Request) target(stream jetstream.Stream) wire.Partitioning {
	if current := partitions.Of(stream); current.Count == r.Count {
		return current
	}
	return wire.LaterPartitioning(r.Count)
}

// Plan changes nothing. It returns an error if the change must not be made.
func (r Request) Plan(ctx context.Context) (Report, error) {
	if r.Count < 1 || r.Count > broker.MaxPartitions {
		return Report{}, errors.Invalid("the count of partitions must be from 1 to %d", broker.MaxPartitions)
	}
	stream, err := r.servers().Stream(ctx)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return Report{}, fmt.Errorf("%w: run `consumer migrate`, or check --namespace and NATS_URL", err)
	}
	if err != nil {
		return Report{}, err
	}
	if err := relay.CheckNotAhead(ctx, r.Pool, r.JetStream, r.Namespace); err != nil {
		return Report{}, err
	}
	info := stream.CachedInfo()
	if err := broker.CheckConsumerRoom(ctx, r.JetStream, info.Config, r.Count); err != nil {
		return Report{}, err
	}
	report := Report{From: partitions.Of(stream).Count, To: r.Count, Commands: info.State.Msgs}
	known, err := r.progress(ctx, stream, &report)
	report.Meanwhile = known.With(partitions.Of(stream), r.target(stream)).Partitions()
	return report, err
}

// progress fills in how far the change has come.
func (r Request) progress(ctx context.Context, stream jetstream.Stream, report *Report) (layout.Record, error) {
	known, err := r.servers().Layout().Read(ctx)
	if err != nil {
		return known, err
	}
	var vacant int
	err = r.Pool.QueryRow(ctx, postgres.Schema(r.Namespace).SQL(`
		WITH live AS (SELECT id FROM settle.members WHERE role = $1::text AND expires_at > now())
		SELECT (SELECT count(*) FROM live),
		       (SELECT count(*) FROM settle.leases WHERE role = $1::text AND NOT retired AND NOT EXISTS (SELECT FROM live WHERE id = owner))`),
		lease.RoleConsumer).Scan(&report.Consumers, &vacant)
	change := known.Change(partitions.Of(stream))
	report.Switched = partitions.Of(stream).Count == r.Count && (change == nil || !change.Unfinished)
	report.Done, report.WaitsFor = false, ""
	switch {
	case !report.Switched:
	case change == nil && (vacant == 0 || report.Consumers == 0):
		report.Done = true
	case report.Consumers == 0:
		report.WaitsFor = "a consumer to start"
	case change != nil && change.WaitsFor != "":
		report.WaitsFor = change.WaitsFor
	default:
		report.WaitsFor = "the consumers to take the partitions"
	}
	return known, postgres.Classify("read the leases", err)
}

// Run makes the change, and rides out outages until the timeout. Once the stream
// has the count it waits for the consumers, but it is no error if they take longer than that.
func (r Request) Run(ctx context.Context, timeout time.Duration) (report Report, _ error) {
	deadline := time.Now().Add(timeout)
	var said string
	say := func(reason string) {
		if reason != said && r.Waiting != nil {
			r.Waiting(reason)
		}
		said = reason
	}
	mayRetry := func(err error) bool {
		if !isPassing(err) || time.Now().After(deadline) {
			return false
		}
		say("a server: " + err.Error())
		return true
	}
	persist := func(step func(context.Context) error) error {
		return wait.Retry(ctx, wait.Backoff(pollEvery, time.Second), mayRetry, func() error {
			try, cancel := context.WithTimeout(ctx, tryTimeout)
			defer cancel()
			return step(try)
		})
	}

	err := persist(func(ctx context.Context) (err error) {
		report, err = r.Plan(ctx)
		return err
	})
	if err == nil && !report.Switched {
		err = persist(r.ask)
	}
	for updates := 0; err == nil && !report.Done; {
		err = persist(func(ctx context.Context) error { return r.follow(ctx, &report) })
		if err != nil || report.Done || report.Switched && (report.Consumers == 0 || time.Now().After(deadline)) {
			break
		}
		switch {
		case report.Switched:
			say(report.WaitsFor)
		case updates == maxUpdates:
			return report, fmt.Errorf("NATS accepts the count, and stream %s does not get it: run this again", r.Namespace.CommandStream())
		default:
			updates++
		}
		wait.Sleep(ctx, pollEvery, nil)
	}
	return report, err
}

// isPassing reports whether an error is an outage of a server, or a race with another process.
func isPassing(err error) bool {
	return errors.IsRetryable(err) && errors.CodeOf(err) != errors.CodeOther
}

// ask records the count, and has the consumers read the commands that will be filed by it.
func (r Request) ask(ctx context.Context) error {
	// An update that changes nothing shows a missing permission before any consumer is disturbed.
	err := r.updateStream(ctx, func(_ layout.Record, stream jetstream.Stream) (wire.Partitioning, error) {
		return partitions.Of(stream), nil
	})
	if err != nil {
		return err
	}
	if err := r.servers().Admit(ctx); err != nil {
		return err
	}
	known, err := r.servers().Layout().Read(ctx)
	if err != nil {
		return err
	}
	stream, err := r.servers().Stream(ctx)
	if err != nil {
		return err
	}
	changed, err := r.servers().Layout().Ask(ctx, known, known.With(partitions.Of(stream), r.target(stream)), r.target(stream), r.Actor)
	if err == nil && !changed {
		return errOvertaken
	}
	return err
}

// follow updates the report, and gives the stream the count if it lacks it, as it may again after a loss.
func (r Request) follow(ctx context.Context, report *Report) error {
	stream, err := r.servers().Stream(ctx)
	if err != nil {
		return err
	}
	known, err := r.progress(ctx, stream, report)
	if err != nil || report.Switched {
		return err
	}
	if err := r.checkWanted(known); err != nil {
		return err
	}
	if !slices.Contains(known.Whole, known.Wanted) { // the consumers have given up waiting for it
		if err := r.ask(ctx); err != nil {
			return err
		}
	}
	return r.updateStream(ctx, func(known layout.Record, stream jetstream.Stream) (wire.Partitioning, error) {
		if err := r.checkWanted(known); err != nil {
			return wire.Partitioning{}, err
		}
		if !slices.Contains(known.Whole, known.Wanted) || !slices.Contains(known.Whole, partitions.Of(stream)) {
			return wire.Partitioning{}, errOvertaken
		}
		return known.Wanted, nil
	})
}

func (r Request) checkWanted(known layout.Record) error {
	if known.Wanted.Count == r.Count {
		return nil
	}
	return fmt.Errorf("%s has asked for %d partitions meanwhile, and the later request stands", known.WantedBy, known.Wanted.Count)
}

// updateStream holds the layout still while it gives the stream the chosen partitioning, so that operators take turns.
func (r Request) updateStream(ctx context.Context, choose func(layout.Record, jetstream.Stream) (wire.Partitioning, error)) error {
	var refusal error
	err := pgx.BeginFunc(ctx, r.Pool, func(tx pgx.Tx) error {
		known, err := layout.Store{DB: tx, Schema: postgres.Schema(r.Namespace)}.Lock(ctx)
		if err != nil {
			return err
		}
		stream, err := r.servers().Stream(ctx)
		if err != nil {
			return err
		}
		chosen, err := choose(known, stream)
		if err != nil {
			refusal = err // which is none of PostgreSQL's
			return err
		}
		config := stream.CachedInfo().Config
		config.SubjectTransform = broker.Transform(r.Namespace, chosen)
		_, err = r.JetStream.UpdateStream(ctx, config)
		return broker.Classify("update stream "+config.Name, err)
	})
	if refusal != nil {
		return refusal
	}
	return postgres.Classify("lock the partitions' layout", err)
}
