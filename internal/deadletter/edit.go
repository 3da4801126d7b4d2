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

// aim returns what a letter's redrive runs. It keeps the letter's identity,
// with one exception: see [Service.tookOver].
func (s *Service) aim(ctx context.Context, l *Letter, e Edit) (target, error) {
	t := target{
		Key: journal.Key{
			Stream:    event.StreamID{Aggregate: cmp.Or(e.Aggregate, l.Aggregate), ID: cmp.Or(e.AggregateID, l.AggregateID)},
			CommandID: l.journalID,
		},
		command: cmp.Or(e.Command, l.Command), body: e.Body,
	}
	if !l.conflicted() {
		return t, nil
	}
	same, err := s.tookOver(ctx, l, t)
	if same {
		t.CommandID = l.CommandID
	}
	return t, err
}

// conflicted reports whether the letter was given a new id because its own was taken.
func (l *Letter) conflicted() bool {
	return l.journalID != l.CommandID && strings.HasPrefix(l.journalID, journal.ConflictPrefix)
}

// tookOver reports whether the command that holds a conflicting letter's id has
// since been edited into the same command. That is what happens when a producer
// resends a broken command corrected, and an operator repairs it too. Running
// the letter under its new id would then apply one command twice.
func (s *Service) tookOver(ctx context.Context, l *Letter, t target) (bool, error) {
	body := t.body
	if body == nil {
		c, err := s.content(ctx, l.ID)
		if err != nil {
			return false, err
		}
		body = c.body
	}
	holder := journal.Key{Stream: t.Stream, CommandID: l.CommandID}
	var pending []journal.Entry
	// In this order, a redrive that runs between the two statements is seen by both.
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
	decided := journal.QueueFind(b, s.schema, []journal.Key{holder})
	if err := s.send(ctx, "read the journal", b); err != nil {
		return false, err
	}
	return slices.ContainsFunc(append(pending, decided[holder]...), func(e journal.Entry) bool {
		return e.Outcome == journal.Applied && dryrun.Same(s.config.Registry, &e, t.command, body)
	}), nil
}
