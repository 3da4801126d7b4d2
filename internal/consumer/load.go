package consumer

import (
	"context"
	"fmt"
	"sync"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/consumer/scheduler"
	"github.com/settle/settle/internal/store/claim"
	"github.com/settle/settle/internal/store/eventsql"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/store/obligation"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/subscription/reaction"
)

// crashedAfter is how many processes must die running a command for it to be
// dead-lettered. Fewer could be the work of a command that is not yet a suspect.
const crashedAfter = 3

// A view is the database as one try of a batch believes it to be.
type view struct {
	states      *states
	journal     map[journal.Key][]journal.Entry
	stops       map[event.StreamID]int64 // see journal.QueueFindStops
	open        map[event.StreamID]int64 // see journal.QueueFindOpenBefore
	deliveries  *reaction.Deliveries
	obligations map[obligation.Ref]*obligation.Open
	peers       *peers

	sources map[event.StreamID]source
	unread  []event.StreamID // whose first pages queueReads will read

	holders claim.Holders // of the keys that the try's transaction has locked
}

// load reads, in one round trip, what the journal knows of the commands and
// the start of each state that is not in the cache. An optimistic try may need neither.
func (b *batch) load(ctx context.Context, spans []span) (*view, error) {
	if err := b.checkRedrives(ctx, spans); err != nil {
		return nil, err
	}
	v := &view{states: b.states, peers: &peers{keeper: b.keeper}, sources: make(map[event.StreamID]source, len(spans)), holders: claim.Holders{}}
	keys := make([]journal.Key, 0, countCommands(spans))
	var (
		doubtful []journal.Key // of keys, those to look for in the journal
		stopping []event.StreamID
		owed     []int64
		passed   []int64 // of owed
	)
	redriven := map[event.StreamID]int64{} // the latest letter of each stream
	for _, s := range spans {
		for i, c := range s.all() {
			if c.ref.ID != 0 {
				owed = append(owed, c.ref.ID)
			}
			if c.ref.ID != 0 && s.Commands[s.from+i].Passed {
				passed = append(passed, c.ref.ID)
			}
			c.assumedNew = b.mayAssumeNew(c)
			c.seen = true
			if !c.needsDecision() {
				continue
			}
			stream := c.key.Stream
			keys = append(keys, c.key)
			if !c.assumedNew {
				doubtful = append(doubtful, c.key)
			}
			if c.redrive != nil {
				b.states.poisoned.Invalidate(stream)
				redriven[stream] = max(redriven[stream], c.redrive.DeadLetter)
			}
			if c.problem == nil && b.Registry.Knows(stream.Aggregate, c.name) {
				v.want(stream, c.call == nil)
			}
			if c.problem == nil && b.Registry.StopsAtDeadLetter(stream.Aggregate) && (len(stopping) == 0 || stopping[len(stopping)-1] != stream) {
				stopping = append(stopping, stream)
			}
		}
	}

	schema, statements := b.db.schema, postgres.NewPinnedBatch()
	v.obligations = obligation.QueueFind(statements, schema, owed, passed) // first, so that one which is gone has its verdict in the journal
	if len(doubtful) > 0 {
		v.journal = journal.QueueFind(statements, schema, doubtful)
	}
	v.stops = journal.QueueFindStops(statements, schema, stopping)
	v.open = journal.QueueFindOpenBefore(statements, schema, redriven)
	v.deliveries = reaction.QueueDeliveries(statements, schema, b.Registry, keys)
	done := v.queueReads(statements)
	if statements.Len() == 1 { // only the settings
		return v, nil
	}
	if err := b.db.send(ctx, "read the journal", statements); err != nil {
		return nil, err
	}
	done()
	if b.Kind == scheduler.Suspect {
		return v, b.markSuspect(ctx, v, spans[0].all()[0])
	}
	return v, nil
}

// source returns where a stream's committed state comes from. The first answer
// stands, so that a slow handler is not chased by the cache.
func (v *view) source(stream event.StreamID) source {
	v.want(stream, false)
	return v.sources[stream]
}

// want fixes a stream's source. If read is set, a stream that is not cached joins the bulk read.
func (v *view) want(stream event.StreamID, read bool) {
	if _, known := v.sources[stream]; !known {
		v.setSource(v.states.source(stream, eventsql.Latest), read)
	}
}

// correct records a stream's true version, and asks for what the view lacks of it.
func (v *view) correct(stream event.StreamID, version int64) {
	v.setSource(v.states.source(stream, version), true)
}

// pin gives each locked stream its head's version, even one that was not cached. A locked head is not
// compared again, so nothing else would stop a further round from taking a decision on an older state.
func (v *view) pin(locked map[event.StreamID]head) {
	for stream, h := range locked {
		if v.source(stream).Through != h.committed {
			v.setSource(v.states.source(stream, h.committed), false)
		}
	}
}

func (v *view) setSource(s source, read bool) {
	v.sources[s.From.Stream] = s
	if read && !s.ready() {
		v.unread = append(v.unread, s.From.Stream)
	}
}

// queueReads starts on each stream that is wanted. Call done once the statements have run.
func (v *view) queueReads(statements *pgx.Batch) (done func()) {
	sources := postgres.Column(v.unread, func(stream *event.StreamID) source { return v.sources[*stream] })
	v.unread = nil
	read := queueFirstPages(statements, v.states.loader, sources)
	return func() {
		read()
		for _, s := range sources {
			v.sources[s.From.Stream] = s
		}
	}
}

// queueFirstPages reads the first page of each source, in equal shares of one budget, and done
// puts it there. The rest of a longer history is left to the worker that needs it, so that it holds up no other lane.
func queueFirstPages(statements *pgx.Batch, loader eventsql.Loader, sources []source) (done func()) {
	shares := max(len(sources), 1)
	pages := eventsql.QueueRead(statements, loader.Schema,
		postgres.Column(sources, func(s *source) eventsql.Range { return loader.Range(s.Load) }),
		eventsql.Limit{Events: min(bulkReadEvents/shares+1, eventsql.FullPage.Events), Bytes: min(bulkReadBytes/shares, smallState), Strict: true})
	return func() {
		for i := range sources {
			sources[i].First = new(pages[i]) // a copy, so that a slow worker does not keep every page alive
		}
	}
}

// checkRedrives asks PostgreSQL about the commands that claim to be redrives.
func (b *batch) checkRedrives(ctx context.Context, spans []span) error {
	var claims []*command
	for _, s := range spans {
		for _, c := range s.all() {
			if c.token != uuid.Nil {
				claims = append(claims, c)
			}
		}
	}
	if len(claims) == 0 {
		return nil
	}
	statements := postgres.NewPinnedBatch()
	redrives := journal.QueueFindRedrives(statements, b.db.schema, postgres.Column(claims, func(c **command) uuid.UUID { return (*c).token }))
	if err := b.db.send(ctx, "look up redrives", statements); err != nil {
		return err
	}
	for _, c := range claims {
		b.parser.authorise(c, redrives[c.token])
	}
	return nil
}

// markSuspect commits a marker that a command is about to run, since a crash
// leaves no other trace. If too many such markers have outlived their processes,
// the command does not run.
func (b *batch) markSuspect(ctx context.Context, v *view, c *command) error {
	if !c.needsDecision() || c.problem != nil || recall(b.Registry, c, v.journal[c.key]).kind != stepDecide {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	deaths, err := journal.MarkStart(ctx, b.Pool, b.db.schema, c.key, b.keeper.Member())
	if deaths >= crashedAfter {
		b.caution.noteCrash(c.key.Stream)
		c.problem = newerr.Handler(errors.CodeCrashed, fmt.Errorf("the process died %d times while running this command", deaths))
	}
	return err
}

// peers asks whether another replica knows a command or an event that this one
// does not, once for each name. Workers share it.
type peers struct {
	keeper  *lease.Keeper
	answers sync.Map // from a name to a func() (bool, error)
}

func (p *peers) know(ctx context.Context, name string) (bool, error) {
	answer, _ := p.answers.LoadOrStore(name, sync.OnceValues(func() (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, statementTimeout)
		defer cancel()
		known, err := p.keeper.KnownToPeers(ctx, []string{name})
		return len(known) > 0, err
	}))
	return answer.(func() (bool, error))()
}
