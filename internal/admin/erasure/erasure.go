// Package erasure forgets a person: it blanks the fields that are tagged personal, wherever Settle keeps them.
//
// An erasure sweeps PostgreSQL, waits for the work that was under way, and sweeps again, until a
// sweep finds nothing. It then deletes the published events and rebuilds the read models.
// Every step can be repeated, so running it again is how it is resumed.
//
//	record.go    the table of erasures, and the turn that they take
//	sweep.go     one pass over events.go, journal.go, messages.go, letters.go and claims.go
//	raw.go       bodies that have no type
//	underway.go  what may still write the person's data
//	published.go the event stream
package erasure

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const (
	// defaultWaitTimeout is how long an erasure waits for each thing that is still under way.
	defaultWaitTimeout = time.Minute

	// maxSweeps ends an erasure of a person whose data keeps arriving.
	maxSweeps = 8
)

// An Eraser forgets people in one namespace.
type Eraser struct {
	Namespace wire.Namespace
	Pool      *pgxpool.Pool
	NATS      *nats.Conn
	API       broker.API
	Registry  *engine.Registry
	Build     string

	WaitTimeout time.Duration // 0 for defaultWaitTimeout
	Step        func(string)  // if set, is told what is being done
}

// A Request names the people to forget. Those of one request share the rebuilds of read models.
type Request struct {
	Subjects []event.StreamID
	Actor    string
	DryRun   bool

	// Again puts a person on record even if there is no trace of them, as after a restore.
	Again bool

	// Letters are dead letters that an operator has found to be the person's. The request must then name one person.
	Letters []int64
}

// A Report counts what one run has blanked of a person's data, or what a dry run would.
type Report struct {
	Subject  event.StreamID `json:"subject"`
	DryRun   bool           `json:"dry_run"`
	Finished bool           `json:"finished"`

	Events      int `json:"events"`
	Decisions   int `json:"decisions"`
	DeadLetters int `json:"dead_letters"`
	Messages    int `json:"messages"` // in the outbox, and timers
	Claims      int `json:"claims"`
	Published   int `json:"published"` // messages deleted from the event stream

	Models []string `json:"models"` // rebuilt

	// Undeclared lists fields that the person's events have and this build does not. They were left.
	Undeclared []string `json:"undeclared,omitempty"`

	Suspected Suspected `json:"suspected,omitzero"`
}

// Suspected is what has the person's id or strings in its text, and no other link to them. It may be another's, so it was left.
type Suspected struct {
	DeadLetters []int64  `json:"dead_letters,omitempty"`
	Messages    []string `json:"messages,omitempty"`  // the ids of those that are still to be sent
	Strays      []int64  `json:"strays,omitempty"`    // sequences of the event stream
	Decisions   int      `json:"decisions,omitempty"` // on sources' messages that have been dealt with
}

// An erasure is one person's.
type erasure struct {
	*Eraser
	js     jetstream.JetStream
	person *engine.Person
	record record
	report Report

	declared []string // the names of this build's aggregates

	// erased has the version of the latest event settle-erased in each stream that has held the person's data.
	erased map[event.StreamID]int64
	events map[string]bool // the "aggregate.type" that this erasure has blanked

	confirmed  []int64         // see [Request.Letters]
	horizon    int64           // the last obligation that may be a source's message to wait for
	subscribed bool            // the event stream has consumers
	timedOut   map[string]bool // what the request has waited for in vain

	unfinished error // why it cannot be finished now
}

// Forget carries out a request, and reports on each person that it got to. After an error,
// whoever is on record and not finished stays so until the request is made again.
func (e *Eraser) Forget(ctx context.Context, request Request) ([]Report, error) {
	js := e.API.Open(e.NATS)
	if err := e.check(ctx, request); err != nil {
		return nil, err
	}
	if !request.DryRun {
		release, err := e.takeTurn(ctx)
		if err != nil {
			return nil, err
		}
		defer release()
	}
	if request.Again && !request.DryRun {
		if err := e.putAllOnRecord(ctx, request); err != nil {
			return nil, err
		}
	}
	var erasures []*erasure
	timedOut := map[string]bool{}
	for _, subject := range request.Subjects {
		x, err := e.open(ctx, js, subject, request)
		if err != nil {
			return reportsOf(erasures), err
		}
		x.timedOut = timedOut
		err = x.run(ctx, request.Again)
		if err == nil || x.record.id != 0 {
			erasures = append(erasures, x)
		}
		if err != nil {
			return reportsOf(erasures), err
		}
	}
	if request.DryRun {
		return reportsOf(erasures), nil
	}
	err := e.finish(ctx, erasures)
	return reportsOf(erasures), err
}

func reportsOf(erasures []*erasure) []Report {
	return postgres.Column(erasures, func(x **erasure) Report { return (*x).report })
}

// ForgetOne is [Eraser.Forget] for one person.
func (e *Eraser) ForgetOne(ctx context.Context, subject event.StreamID, actor string, dryRun bool) (Report, error) {
	reports, err := e.Forget(ctx, Request{Subjects: []event.StreamID{subject}, Actor: actor, DryRun: dryRun})
	if len(reports) == 0 {
		return Report{Subject: subject, DryRun: dryRun}, err
	}
	return reports[0], err
}

func (e *Eraser) schema() postgres.Schema { return postgres.Schema(e.Namespace) }

func (e *Eraser) sql(statement string) string { return e.schema().SQL(statement) }

func (e *Eraser) models() subscription.Store {
	return subscription.Store{Pool: e.Pool, Schema: e.schema(), Registry: e.Registry, Build: e.Build}
}

func (e *Eraser) step(format string, args ...any) {
	if e.Step != nil {
		e.Step(fmt.Sprintf(format, args...))
	}
}

// check refuses, before anything has changed, a request that could not be carried out.
func (e *Eraser) check(ctx context.Context, request Request) error {
	const connections = 4 // the turn, a scan, and a transaction that may need another
	var events []string
	for _, subject := range request.Subjects {
		person, err := e.Registry.Person(subject, nil)
		if err != nil {
			return err
		}
		events = append(events, person.Events()...)
	}
	if e.Pool.Config().MaxConns < connections {
		return errors.Invalid("an erasure needs a pool of at least %d connections", connections)
	}
	if err := e.checkLetters(ctx, request); err != nil || request.DryRun {
		return err
	}
	if err := wire.CheckID("the actor", request.Actor); err != nil {
		return err
	}
	slices.Sort(events)
	models, err := e.models().Handling(ctx, slices.Compact(events))
	if err != nil {
		return err
	}
	allowed, err := postgres.SelectValue[bool](ctx, e.Pool, "check the role's privileges", e.sql(`
		SELECT has_column_privilege('settle.events', 'data', 'UPDATE') AND has_column_privilege('settle.journal', 'body', 'UPDATE')
		   AND ($1::boolean OR has_database_privilege(current_database(), 'CREATE'))`), len(models) == 0)
	if err == nil && !allowed {
		return errors.Unauthorized("this PostgreSQL role may not change the history or rebuild read models: give it deploy/grants-erasure.sql, or use the role that migrates")
	}
	if err != nil {
		return err
	}
	survey, err := e.models().Survey(ctx)
	if err == nil && !survey.CanCommit {
		return errors.Unavailable("the live inline read models are not those of this build: use the build that runs")
	}
	return err
}

// run does all of an erasure but its read models.
func (x *erasure) run(ctx context.Context, again bool) error {
	x.step("Looking for %s", x.name())
	found, err := x.search(ctx)
	if err != nil {
		return err
	}
	if !again && !x.record.known && !found.exists && found.empty() {
		if trace, err := x.hasTrace(ctx, found); err != nil || !trace {
			return cmp.Or(err, newerr.Repository(errors.CodeNotFound, "", fmt.Errorf("there is no trace of %s", x.name())))
		}
	}
	if err := x.putOnRecord(ctx); err != nil {
		return err
	}
	if err := x.sweepAndUnpublish(ctx, found); err != nil {
		return err
	}
	// A consumer may be one of the service's own sources, which has taken in the events since the last sweep.
	if x.unfinished == nil && x.subscribed && x.report.Published > 0 {
		if found, err = x.search(ctx); err != nil {
			return err
		}
		if err := x.sweepAndUnpublish(ctx, found); err != nil {
			return err
		}
	}
	x.report.Undeclared = slices.Sorted(maps.Keys(x.person.Undeclared))
	x.report.Models, err = x.models().Handling(ctx, slices.Collect(maps.Keys(x.events)))
	if err == nil && x.report.DryRun {
		return x.unfinished
	}
	return err
}

func (x *erasure) sweepAndUnpublish(ctx context.Context, found *findings) error {
	err := x.sweepUntilClean(ctx, found)
	if err == nil && x.unfinished == nil {
		x.unfinished = x.unpublish(ctx)
	}
	return err
}

// sweepUntilClean ends with a sweep that finds nothing, made after everything that was under way has ended.
func (x *erasure) sweepUntilClean(ctx context.Context, found *findings) (err error) {
	x.horizon, err = postgres.SelectValue[int64](ctx, x.Pool, "read the obligations", x.sql(`SELECT coalesce(max(id), 0) FROM settle.obligations`))
	if err != nil {
		return err
	}
	for sweeps := 1; ; sweeps++ {
		dirty, err := x.sweep(ctx, found)
		switch {
		case err != nil, x.report.DryRun, x.unfinished != nil, sweeps > 1 && !dirty && len(found.raw) == 0:
			return err
		case sweeps == maxSweeps:
			x.unfinished = errors.New("the person's data keeps arriving in new commands")
			return nil
		}
		x.unfinished = x.awaitUnderWay(ctx, found)
		if found, err = x.search(ctx); err != nil {
			return err
		}
	}
}

// finish rebuilds the read models, and closes the erasures that have nothing left to do.
func (e *Eraser) finish(ctx context.Context, erasures []*erasure) error {
	events := map[string]bool{}
	for _, x := range erasures {
		maps.Copy(events, x.events)
	}
	stale := e.models().Renew(ctx, slices.Collect(maps.Keys(events)), func(p subscription.Progress) { e.step("Rebuilding read model %s", p.Name) })
	var failures []error
	for _, x := range erasures {
		if len(x.report.Models) > 0 {
			x.unfinished = errors.Join(x.unfinished, stale)
		}
		if x.unfinished == nil {
			x.unfinished = x.close(ctx)
		}
		if x.report.Finished = x.unfinished == nil; !x.report.Finished {
			failures = append(failures, errors.Unavailable("the erasure of %s is on record, and must be run again to finish: %w", x.name(), x.unfinished))
		}
	}
	if len(failures) == 1 {
		return failures[0]
	}
	return errors.Join(failures...)
}

func (x *erasure) name() string { return fmt.Sprintf("%s %q", x.person.ID.Aggregate, x.person.ID.ID) }
