package engine

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"reflect"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
)

// A Run is one decision in progress: the inside of a handlers.Context. It
// belongs to one goroutine.
type Run struct {
	ctx      context.Context
	registry *Registry
	env      Env
	in       Input
	command  *command      // nil until the body has passed its checks
	value    any           // the decoded body
	carried  event.Headers // that the events get
	called   bool          // middleware has called the handler

	reads   []Read
	lookups []Lookup
	claims  []Claim
	envErr  error // the Env's first error, which stands whatever the handler makes of it
	out     output
	twins   []Twin // of the events, once they are recorded
}

// output is what one call of the handler has produced.
type output struct {
	events   []any // returned, and so for the addressed aggregate
	appended []appended
	created  []event.StreamID            // that were loaded as MustNotExist
	holders  map[ClaimKey]event.StreamID // that the keys are to have
	messages []Message
	ids      int64
	sent     int64
	bytes    int
	mistake  error // the first misuse of the Run, which fails the command
}

type appended struct {
	read  int
	event any
}

// creates reports whether the call has set about creating a stream, which is its read at an index.
func (o *output) creates(id event.StreamID, read int) bool {
	return slices.Contains(o.created, id) || slices.ContainsFunc(o.appended, func(a appended) bool { return a.read == read })
}

func (o *output) eventsOf(read int) []any {
	if len(o.appended) == 0 && read == 0 {
		return o.events
	}
	var events []any
	for _, a := range o.appended {
		if a.read == read {
			events = append(events, a.event)
		}
	}
	if read == 0 {
		events = append(events, o.events...)
	}
	return events
}

// fail makes the command fail with err, unless it is nil, and returns it.
func (run *Run) fail(err error) error {
	if run.out.mistake == nil {
		run.out.mistake = err
	}
	return err
}

// Context returns the context of the decision, as middleware has left it.
func (run *Run) Context() context.Context { return run.ctx }

// Stream returns the addressed aggregate.
func (run *Run) Stream() event.StreamID { return run.in.Stream }

// Command returns the command's declared name, also if it came under an alias.
func (run *Run) Command() string { return run.command.Name }

// CommandID returns the command's id.
func (run *Run) CommandID() string { return run.in.CommandID }

// Time returns the recorded time of the decision.
func (run *Run) Time() time.Time { return run.in.Time }

// Version returns the version of the addressed aggregate.
func (run *Run) Version() int64 {
	if own, err := run.own(); err == nil {
		return own.Version
	}
	return 0
}

// Header returns a header, named in any letter case. Asking for one that the
// application has not allowed fails the command: it would always look absent.
func (run *Run) Header(name string) string {
	canonical, ok := run.registry.headerName(name)
	if !ok {
		_ = run.fail(newerr.InvalidState("handlers cannot see the header %.80q; allow it with handlers.AllowHeaders", name))
		return ""
	}
	return run.in.Headers[canonical]
}

// NewID returns the next of the ids that derive from the command's identity.
func (run *Run) NewID() uuid.UUID {
	run.out.ids++
	return run.derive("id", event.StreamID{}, run.out.ids)
}

// derive returns a version 8 UUID from the command's identity and the arguments.
// Replay compares these ids, so the recipe must never change.
func (run *Run) derive(purpose string, stream event.StreamID, n int64) uuid.UUID {
	seed := make([]byte, 0, 256)
	for _, part := range [...]string{purpose, run.in.Stream.Aggregate, run.in.Stream.ID, run.in.CommandID, stream.Aggregate, stream.ID} {
		seed = append(binary.AppendUvarint(seed, uint64(len(part))), part...)
	}
	sum := sha256.Sum256(binary.AppendVarint(seed, n))
	id := uuid.UUID(sum[:16])
	id[6], id[8] = id[6]&0x0f|0x80, id[8]&0x3f|0x80
	return id
}

// own returns the state of the addressed aggregate, which is always the first read.
func (run *Run) own() (*State, error) {
	if len(run.reads) > 0 {
		return run.reads[0].Before, nil
	}
	return run.read(run.in.Stream)
}

func (run *Run) read(id event.StreamID) (*State, error) {
	if i := run.readOf(id); i >= 0 {
		return run.reads[i].Before, nil
	}
	if run.envErr != nil {
		return nil, run.envErr
	}
	if len(run.reads) == MaxReads {
		return nil, run.fail(tooLarge("one command may read at most %d aggregates", MaxReads))
	}
	state, err := run.env.State(run.ctx, id)
	if err != nil {
		run.envErr = err
		return nil, err
	}
	if state.Version == 0 && state.aggregate == nil {
		state = run.registry.Empty(id)
	}
	run.reads = append(run.reads, Read{Before: state, After: state})
	return state, nil
}

func (run *Run) readOf(id event.StreamID) int {
	return slices.IndexFunc(run.reads, func(r Read) bool { return r.Before.Stream == id })
}

// Load returns a pointer to a copy of an aggregate's state, which must be of type
// t, and its version. The decision then depends on it, even if it is not as needed.
func (run *Run) Load(id event.StreamID, t reflect.Type, needs Presence) (state any, version int64, err error) {
	a := run.registry.aggregates[id.Aggregate]
	switch {
	case a == nil:
		return nil, 0, run.fail(newerr.InvalidState("load: there is no aggregate %.80q%s", id.Aggregate, nearest(id.Aggregate, run.registry.aggregates)))
	case a.Type != t:
		return nil, 0, run.fail(newerr.InvalidState("load: the state of %s is %s, not %s", a.Name, a.Type, t))
	}
	if err := id.Validate(); err != nil {
		return nil, 0, err
	}
	if _, err := run.own(); err != nil {
		return nil, 0, err
	}
	s, err := run.read(id)
	if err != nil {
		return nil, 0, err
	}
	if err := needs.check(id, s.Version > 0 || needs == MustNotExist && run.out.creates(id, run.readOf(id))); err != nil {
		return nil, 0, err
	}
	if needs == MustNotExist {
		run.out.created = append(run.out.created, id)
	}
	return s.copyOfValue(), s.Version, nil
}

// Append adds events to a stream that [Run.Load] has returned.
func (run *Run) Append(id event.StreamID, events []any) {
	read := run.readOf(id)
	for _, e := range events {
		run.out.appended = append(run.out.appended, appended{read, e})
	}
}

// Watching reports whether [Registry.OnMutation] is set.
func (run *Run) Watching() bool { return run.registry.OnMutation != nil }

// Watch returns a function that reports any change to *state since this call.
func (run *Run) Watch(state any) func() {
	before := DeepCopy(state)
	canCompare := reflect.DeepEqual(before, state) // a NaN or a function equals nothing
	return func() {
		if canCompare && !reflect.DeepEqual(before, state) {
			run.registry.OnMutation(firstDifference(before, state))
		}
	}
}
