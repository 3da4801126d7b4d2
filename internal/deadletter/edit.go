package deadletter

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/dryrun"
	"github.com/settle/settle/internal/journal"
	"github.com/settle/settle/internal/postgres"
	"github.com/settle/settle/internal/wire"
)

// An Edit changes what a redrive runs. An empty field, or a nil Body, stays as it failed last.
type Edit struct {
	Aggregate   string `json:"aggregate,omitempty"`
	AggregateID string `json:"aggregate_id,omitempty"`
	Command     string `json:"command,omitempty"`
	Body        Bytes  `json:"body,omitzero"`
}

// IsZero reports whether e changes nothing.
func (e Edit) IsZero() bool { return e.Aggregate+e.AggregateID+e.Command == "" && e.Body == nil }

// checkEdit refuses an edit that could not be stored, or that is for more than one letter.
func (s *Service) checkEdit(e Edit, f Filter) error {
	if e.Body != nil && len(f.IDs) != 1 {
		return errors.Invalid("an edited body is for one dead letter, named by its id")
	}
	if e.AggregateID != "" && len(f.IDs) == 0 && f.AggregateID == "" {
		return errors.Invalid("another aggregate id is for dead letters that are chosen by id, or by their aggregate id")
	}
	if s.config.Registry.IsEventHandler(e.Aggregate) {
		return errors.Invalid("%s is an event handler, and takes no commands", e.Aggregate)
	}
	if len(e.Body) > s.config.MaxBody {
		return errors.Handler(errors.CodeTooLarge, fmt.Errorf("the edited body is over the limit of %d bytes", s.config.MaxBody))
	}
	err := cmp.Or(
		wire.CheckName("aggregate name", cmp.Or(e.Aggregate, "-")),
		wire.CheckName("command name", cmp.Or(e.Command, "-")),
		wire.CheckID("aggregate id", cmp.Or(e.AggregateID, "-")))
	if err != nil {
		return errors.Handler(errors.CodeInvalid, err)
	}
	return nil
}

// A target is what a redrive runs.
type target struct {
	journal.Key
	command string
	body    []byte // nil for the one that failed last
}

// aim returns what a letter's redrive runs. It keeps the letter's identity, with
// one exception.
//
// When a producer corrects a broken command and resends it under the same id,
// there are two letters: the broken one, and an id_conflict with an id of its
// own. To repair the first and redrive the second would apply one command twice.
// So whichever goes second takes the other's id, and ends as its duplicate.
func (s *Service) aim(ctx context.Context, l *Letter, e Edit) (target, error) {
	t := target{
		Key: journal.Key{
			Stream:    event.StreamID{Aggregate: cmp.Or(e.Aggregate, l.Aggregate), ID: cmp.Or(e.AggregateID, l.AggregateID)},
			CommandID: l.journalID,
		},
		command: cmp.Or(e.Command, l.Command), body: e.Body,
	}
	if !l.conflicted() && !l.edited && e.IsZero() {
		return t, nil
	}
	body := t.body
	if body == nil {
		c, err := s.content(ctx, l.ID)
		if err != nil {
			return t, err
		}
		body = c.body
	}
	other := journal.Key{Stream: t.Stream, CommandID: l.CommandID}
	if !l.conflicted() {
		other.CommandID = journal.ConflictID(l.CommandID, t.command, body)
	}
	same, err := s.holds(ctx, other, t.command, body)
	if same {
		t.Key = other
	}
	return t, err
}

// conflicted reports whether the letter was given a new id because its own was taken.
func (l *Letter) conflicted() bool {
	return l.journalID != l.CommandID && strings.HasPrefix(l.journalID, journal.ConflictPrefix)
}

// holds reports whether this very command has been applied under a key, or is being redriven under it.
func (s *Service) holds(ctx context.Context, holder journal.Key, command string, body []byte) (bool, error) {
	entries, err := s.decisions(ctx, postgres.NewPinnedBatch(), holder)
	if err != nil || len(entries) == 0 {
		return false, err
	}
	// Only a key that has failed can be redriving, and finding out reads all of
	// its aggregate's letters. The journal is read again, after that, so that a
	// redrive which runs meanwhile is not missed.
	var pending []journal.Entry
	if !slices.ContainsFunc(entries, func(e journal.Entry) bool { return e.Outcome == journal.Applied }) {
		b := postgres.NewPinnedBatch()
		b.Queue(s.schema.SQL(`
			SELECT a.command, a.body FROM settle.dead_letters d JOIN settle.dead_letter_actions a ON a.token = d.redrive
			WHERE d.stream = $1::text AND d.status = 'redriving' AND d.journal_id = $2::text AND a.stream = d.stream`),
			holder.Stream.String(), holder.CommandID,
		).Query(collectInto(&pending, func(row pgx.CollectableRow) (journal.Entry, error) {
			e := journal.Entry{Key: holder, Outcome: journal.Applied}
			err := row.Scan(&e.Command, &e.Body)
			return e, err
		}))
		entries, err = s.decisions(ctx, b, holder)
	}
	return slices.ContainsFunc(append(pending, entries...), func(e journal.Entry) bool {
		return e.Outcome == journal.Applied && dryrun.Same(s.config.Registry, &e, command, body)
	}), err
}

// decisions ends a batch by reading a key's entries, and sends it.
func (s *Service) decisions(ctx context.Context, b *pgx.Batch, key journal.Key) ([]journal.Entry, error) {
	found := journal.QueueFind(b, s.schema, []journal.Key{key})
	err := s.send(ctx, "read the journal", b)
	return found[key], err
}
