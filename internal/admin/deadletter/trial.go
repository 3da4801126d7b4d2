package deadletter

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/dryrun"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Trial is what a redrive would come to now. It leaves out what only a commit
// can show, such as a read model's constraint.
type Trial struct {
	ID       int64            `json:"id"`
	Outcome  Outcome          `json:"outcome"`
	Events   []event.Record   `json:"events"`
	Messages []engine.Message `json:"messages,omitempty"`
	Error    *engine.Failure  `json:"error,omitempty"`
	Reason   string           `json:"reason,omitempty"` // for NotRun

	result dryrun.Result
	stream event.StreamID
	mark   fingerprint
}

// Why says why the trial did not pass.
func (t *Trial) Why() string {
	if t.Error != nil {
		return string(t.Error.Code) + ": " + t.Error.Message
	}
	return t.Reason
}

// DryRun runs the letters that [Service.Redrive] would send, through the real
// handlers, and writes nothing. Each sees the effects of those before it.
func (s *Service) DryRun(ctx context.Context, f Filter, edit Edit, each func(Trial) error) error {
	if err := s.checkEdit(edit, f); err != nil {
		return err
	}
	r := s.rehearse()
	missing, err := s.pages(ctx, Redrive, f, pageLetters, func(letters []Letter) error {
		for i := range letters {
			c, err := s.content(ctx, letters[i].ID)
			if err != nil {
				return err
			}
			trial, err := r.try(ctx, &letters[i], c, edit)
			if err != nil {
				return err
			}
			if err := r.keep(trial); err != nil {
				return err
			}
			if err := each(trial); err != nil {
				return err
			}
		}
		return nil
	})
	for _, id := range missing {
		if err == nil {
			err = each(notRun(id, f.whyMissing()))
		}
	}
	return err
}

// A rehearsal is a series of trials, in the order of their letters' ids.
type rehearsal struct {
	*Service
	session *dryrun.Session

	// cleared holds, for aggregates that stop at a dead letter, the id through
	// which the kept trials have cleared the way.
	cleared map[event.StreamID]int64

	applied map[fingerprint]bool // by the kept trials, so one for each letter at most
}

func (s *Service) rehearse() *rehearsal {
	return &rehearsal{Service: s, cleared: map[event.StreamID]int64{}, applied: map[fingerprint]bool{}, session: dryrun.NewSession(dryrun.Config{
		DB: s.config.Pool, Schema: s.schema, Registry: s.config.Registry, HandlerTimeout: s.config.HandlerTimeout, MaxBody: s.config.MaxBody,
	})}
}

func notRun(id int64, reason string) Trial {
	return Trial{ID: id, Outcome: NotRun, Reason: reason, Events: []event.Record{}}
}

// unrunnable says why no dry run may be made of a letter, if none may.
func (s *Service) unrunnable(l *Letter) string {
	switch {
	case !l.unresolved():
		return "it has been " + string(l.Status)
	case s.config.Registry.IsEventHandler(l.Aggregate):
		return "it is an event handler's, which has effects and no body to edit, and only a redrive runs it"
	case l.Code == errors.CodeCrashed:
		return "it has killed the process that ran it, and could kill this one"
	}
	return ""
}

func (r *rehearsal) try(ctx context.Context, l *Letter, c content, edit Edit) (Trial, error) {
	if reason := r.unrunnable(l); reason != "" {
		return notRun(l.ID, reason), nil
	}
	t, err := r.aim(ctx, l, edit)
	if err != nil {
		return Trial{}, err
	}
	moves := []move{{Letter: *l, target: t}}
	if err := r.unite(ctx, r.config.Pool, moves); err != nil {
		return Trial{}, err
	}
	t, mark := moves[0].target, fingerprintOf(&moves[0], c)
	t.body = t.bodyOr(c.body)
	stop, err := r.stop(ctx, t.Stream, l.ID)
	if err != nil {
		return Trial{}, err
	}
	result := dryrun.Failed(newerr.Lock(errors.CodeLockPoisoned, "",
		fmt.Errorf("the aggregate is stopped at dead letter %d: redrive or discard that first", stop)))
	if r.applied[mark] {
		result = dryrun.Result{Duplicate: true}
	} else if stop == 0 {
		envelope := wire.ReadEnvelope(wire.DecodeHeaders(c.headers), r.config.Registry.AllowedHeaders())
		result, err = r.session.Try(ctx, engine.Input{
			Stream: t.Stream, Command: t.command, CommandID: t.CommandID, Body: t.body, Headers: envelope.Carried,
		})
		if err != nil {
			return Trial{}, err
		}
	}
	trial := Trial{
		ID: l.ID, Outcome: Applied, Events: append([]event.Record{}, result.Events...), Messages: result.Messages,
		Error: engine.FailureOf(result.Err), result: result, stream: t.Stream, mark: mark,
	}
	switch {
	case result.Duplicate:
		trial.Outcome = Duplicate
	case errors.CodeOf(result.Err) == errors.CodeRejected:
		trial.Outcome = Rejected
	case result.Err != nil:
		trial.Outcome = DeadLettered
	}
	return trial, nil
}

// stop returns the id of an earlier letter at which the stream is stopped, or 0.
func (r *rehearsal) stop(ctx context.Context, stream event.StreamID, id int64) (stop int64, err error) {
	if !r.config.Registry.StopsAtDeadLetter(stream.Aggregate) {
		return 0, nil
	}
	b := postgres.NewPinnedBatch()
	b.Queue(r.schema.SQL(`
		SELECT coalesce((
			SELECT id FROM settle.dead_letters
			WHERE stream BETWEEN $1::text AND $1::text AND id > $2::bigint AND id < $3::bigint -- see journal.QueueFindStops
			  AND status IN ('open', 'redriving') AND code <> 'rejected'
			ORDER BY stream, id LIMIT 1), 0)`),
		stream.String(), r.cleared[stream], id,
	).QueryRow(func(row pgx.Row) error { return row.Scan(&stop) })
	err = r.send(ctx, "look for earlier dead letters", b)
	return stop, err
}

// keep lets later trials see a trial's effects.
func (r *rehearsal) keep(t Trial) error {
	if (t.Outcome.Passed() || t.Outcome == Rejected) && r.config.Registry.StopsAtDeadLetter(t.stream.Aggregate) {
		r.cleared[t.stream] = t.ID
	}
	if t.Outcome == Applied {
		r.applied[t.mark] = true
	}
	return r.session.Keep(t.result)
}
