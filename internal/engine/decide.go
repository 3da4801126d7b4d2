package engine

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/wire"
)

// Limits on one decision, so that it always fits in a transaction.
const (
	MaxEvents   = 10_000
	MaxMessages = 10_000
	MaxReads    = 1_000
	MaxLookups  = 1_000 // claims and releases count as lookups

	// MaxOutputBytes bounds the events, messages and lookups together.
	MaxOutputBytes = 64 << 20
)

// Decide runs one command. It changes nothing outside the Decision, so a caller
// may abandon it. It survives a panic, but neither times a handler out nor
// returns from one that calls runtime.Goexit.
func (r *Registry) Decide(ctx context.Context, in Input, env Env) Decision {
	if s, _ := r.Inbox(in.Stream.Aggregate); s != nil {
		return r.deliver(ctx, s, in, env)
	}
	if s := r.Source(in.Stream.Aggregate); s != nil {
		return r.translate(ctx, s, in)
	}
	run := &Run{ctx: ctx, registry: r, env: env, in: in}
	events, err := run.decide()
	d := Decision{Reads: run.reads, Lookups: run.lookups, Claims: run.claims, Handled: run.command != nil}
	switch {
	case run.envErr != nil:
		d.Fail(readable(run.envErr))
		d.Aborted = errors.IsRetryable(d.Err)
	case err != nil:
		d.Fail(readable(err))
	default:
		d.Events, d.Twins, d.Messages = events, run.twins, run.out.messages
	}
	return d
}

func (run *Run) decide() (_ []event.Record, err error) {
	defer catch(&err, errors.CodePanic)
	in := &run.in
	c := run.registry.command(in.Stream.Aggregate, in.Command)
	if c == nil {
		return nil, run.registry.unknownCommand(in.Stream.Aggregate, in.Command)
	}
	run.value, err = run.readBody(c)
	if err != nil {
		return nil, err
	}
	run.carried, err = run.registry.eventHeaders(in.Headers)
	if err != nil {
		return nil, err
	}
	run.command = c
	if run.registry.chain == nil {
		err = run.handle()
	} else {
		err = run.handleThroughMiddleware()
	}
	if run.out.mistake != nil {
		return nil, run.out.mistake
	}
	if err != nil || run.envErr != nil {
		return nil, err
	}
	run.moveClaims()
	return run.record()
}

// handle is what middleware wraps. It may run more than once, and each run
// starts with no output.
func (run *Run) handle() (err error) {
	defer catch(&err, errors.CodePanic)
	run.out = output{}
	own, err := run.own()
	if err != nil {
		return err
	}
	if err := run.admit(own); err != nil {
		return err
	}
	events, err := run.command.Handle(run, own, run.value)
	if err != nil {
		return readable(err)
	}
	run.out.events = events
	return nil
}

// admit checks that the aggregate is as the sender and the handler need it.
func (run *Run) admit(own *State) error {
	if text, ok := run.in.Headers[wire.HeaderExpectedVersion]; ok {
		expected, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
		if err != nil || expected < 0 {
			return errors.Invalid("the header %s must be a whole number from 0, not %.40q", wire.HeaderExpectedVersion, text)
		}
		if expected != own.Version {
			return newerr.Handler(errors.CodeVersionMismatch,
				fmt.Errorf("%s is at version %d, and the sender expected %d", label(own.Stream), own.Version, expected))
		}
	}
	return run.command.Needs.check(own.Stream, own.Version > 0)
}

// check returns an error unless an aggregate is as p needs it.
func (p Presence) check(id event.StreamID, exists bool) error {
	switch {
	case p == MustNotExist && exists:
		return errors.Rejected("%s already exists", label(id))
	case p == MustExist && !exists:
		return newerr.Repository(errors.CodeNotFound, "", fmt.Errorf("%s does not exist", label(id)))
	}
	return nil
}

// record turns the handler's events into their stored form, and applies them.
func (run *Run) record() ([]event.Record, error) {
	// Middleware may have succeeded without calling the handler.
	if _, err := run.own(); err != nil {
		return nil, err
	}
	count := len(run.out.events) + len(run.out.appended)
	if count == 0 {
		return nil, nil
	}
	if count > MaxEvents {
		return nil, tooLarge("the handler emitted %d events, and the limit is %d", count, MaxEvents)
	}
	records := make([]event.Record, 0, count)
	run.twins = make([]Twin, 0, count)
	for i := range run.reads {
		read, first := &run.reads[i], len(records)
		for _, value := range run.out.eventsOf(i) {
			record, twin, err := run.newRecord(read.Before.Stream, read.Before.Version+int64(len(records)-first)+1, value)
			if err != nil {
				return nil, err
			}
			records, run.twins = append(records, record), append(run.twins, twin)
		}
		if len(records) == first {
			continue
		}
		after, err := read.Before.next(records[first:], run.twins[first:], run.registry.ReuseStates)
		if err != nil {
			code := errors.CodeEncoding
			if _, ok := errors.AsType[*panicError](err); ok {
				code = errors.CodePanic
			}
			op := "apply new events to " + label(read.Before.Stream)
			return nil, newerr.Of(errors.Detail{Code: code, Class: errors.Permanent, Stage: errors.StageExecution, Op: op, Err: err})
		}
		read.After = after
	}
	return records, nil
}

func (run *Run) newRecord(id event.StreamID, version int64, value any) (event.Record, Twin, error) {
	record, twin, err := run.registry.encodeEvent(id, value)
	if err != nil {
		return record, nil, err
	}
	in := &run.in
	record.Version, record.Time = version, in.Time
	record.ID = run.derive("event", id, version)
	record.Metadata = event.Metadata{
		CommandID:     in.CommandID,
		CorrelationID: in.Headers[wire.HeaderCorrelationID],
		CausationID:   in.Headers[wire.HeaderCausationID],
		Traceparent:   in.Headers[wire.HeaderTraceparent],
		Headers:       run.carried,
	}
	return record, twin, run.spend(len(record.Data))
}

// spend counts bytes of output against MaxOutputBytes.
func (run *Run) spend(bytes int) error {
	run.out.bytes += bytes
	if run.out.bytes > MaxOutputBytes {
		return tooLarge("the events, messages and lookups of one command are over the limit of %d bytes", MaxOutputBytes)
	}
	return nil
}
