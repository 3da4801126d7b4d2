package deadletter

import (
	"cmp"
	"context"
	"fmt"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/claim"
	"github.com/settle/settle/internal/store/journal"
	"github.com/settle/settle/internal/store/postgres"
	"github.com/settle/settle/internal/wire"
)

// A Prediction is what a redrive would come to now. It leaves out what only a commit
// can show, such as a read model's constraint.
type Prediction struct {
	ID       int64            `json:"id"`
	Outcome  Outcome          `json:"outcome"`
	Events   []event.Record   `json:"events"`
	Messages []engine.Message `json:"messages,omitempty"`
	Error    *engine.Failure  `json:"error,omitempty"`
	Reason   string           `json:"reason,omitempty"` // for NotRun

	result dryRunResult
	stream event.StreamID
	mark   fingerprint
}

// Why says why the command would not pass.
func (t *Prediction) Why() string {
	if t.Error != nil {
		return string(t.Error.Code) + ": " + t.Error.Message
	}
	return t.Reason
}

// predict runs the letters that a redrive would send through the real handlers,
// and writes nothing. Each sees the effects of those before it.
func (r *run) predict(ctx context.Context) error {
	runner := r.newDryRunner()
	runner.keepsOrder = !r.Overtake
	predict := func(s selected, l Letter) (Prediction, error) {
		switch {
		case l.Status == "":
			return notRun(l.ID, r.Filter.whyMissing()), nil
		case s.behind != 0:
			return notRun(l.ID, whyBehind(s.behind)), nil
		}
		c, err := r.content(ctx, l.ID)
		if err != nil {
			return Prediction{}, err
		}
		p, err := runner.try(ctx, &l, c, r.editFor(s))
		return p, cmp.Or(err, runner.keep(p))
	}
	return r.eachLetter(ctx, func(s selected, l Letter) error {
		p, err := predict(s, l)
		if err != nil {
			return err
		}
		return r.record(Result{ID: l.ID, Behind: s.behind, Prediction: &p})
	})
}

// A dryRunner makes a series of dry runs, in the order of their letters' ids.
type dryRunner struct {
	*Service
	session *session

	// cleared holds, for aggregates that stop at a dead letter, the id of the
	// latest letter that a kept prediction would resolve.
	cleared map[event.StreamID]int64

	// If keepsOrder is set, reopened holds each aggregate's first letter that would fail again.
	keepsOrder bool
	reopened   map[event.StreamID]int64

	applied map[fingerprint]bool // the commands that the kept predictions applied
}

func (s *Service) newDryRunner() *dryRunner {
	return &dryRunner{
		Service: s, cleared: map[event.StreamID]int64{}, reopened: map[event.StreamID]int64{}, applied: map[fingerprint]bool{},
		session: &session{service: s, states: map[event.StreamID]*engine.State{}, changed: map[event.StreamID]bool{}, holders: claim.Holders{}},
	}
}

func notRun(id int64, reason string) Prediction {
	return Prediction{ID: id, Outcome: NotRun, Reason: reason, Events: []event.Record{}}
}

// whyNoDryRun says why no dry run may be made of a letter, if none may.
func (s *Service) whyNoDryRun(l *Letter) string {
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

func (r *dryRunner) try(ctx context.Context, l *Letter, c content, edit Edit) (Prediction, error) {
	if reason := r.whyNoDryRun(l); reason != "" {
		return notRun(l.ID, reason), nil
	}
	t, err := r.targetOf(ctx, l, edit)
	if err != nil {
		return Prediction{}, err
	}
	changes := []change{{Letter: *l, target: t}}
	if err := r.shareCopyIDs(ctx, r.config.Pool, changes); err != nil {
		return Prediction{}, err
	}
	t, mark := changes[0].target, fingerprintOf(&changes[0], c)
	t.body = t.bodyOr(c.body)
	stop, err := r.stop(ctx, t.Stream, l.ID)
	if err != nil {
		return Prediction{}, err
	}
	result := failedWith(newerr.Lock(errors.CodeLockPoisoned, "",
		fmt.Errorf("the aggregate is stopped at dead letter %d: redrive or discard that first", stop)))
	switch earlier := r.reopened[t.Stream]; {
	case r.applied[mark]:
		result = dryRunResult{Duplicate: true}
	case stop != 0:
	case earlier != 0:
		result = failedWith(journal.BehindError(earlier))
	default:
		envelope := wire.ReadEnvelope(wire.DecodeHeaders(c.headers), r.config.Registry.AllowedHeaders())
		result, err = r.session.try(ctx, engine.Input{
			Stream: t.Stream, Command: t.command, CommandID: t.CommandID, Body: t.body, Headers: envelope.Carried,
		})
		if err != nil {
			return Prediction{}, err
		}
	}
	prediction := Prediction{
		ID: l.ID, Outcome: Applied, Events: append([]event.Record{}, result.Events...), Messages: result.Messages,
		Error: engine.FailureOf(result.Err), result: result, stream: t.Stream, mark: mark,
	}
	switch {
	case result.Duplicate:
		prediction.Outcome = Duplicate
	case errors.CodeOf(result.Err) == errors.CodeRejected:
		prediction.Outcome = Rejected
	case result.Err != nil:
		prediction.Outcome = DeadLettered
	}
	return prediction, nil
}

// stop returns the id of an earlier letter at which the stream is stopped, or 0.
func (r *dryRunner) stop(ctx context.Context, stream event.StreamID, id int64) (int64, error) {
	if !r.config.Registry.StopsAtDeadLetter(stream.Aggregate) {
		return 0, nil
	}
	return postgres.SelectValue[int64](ctx, r.config.Pool, "look for earlier dead letters", r.schema.SQL(`
		SELECT coalesce((
			SELECT id FROM settle.dead_letters
			WHERE stream BETWEEN $1::text AND $1::text AND id > $2::bigint AND id < $3::bigint -- see journal.QueueFindStops
			  AND status IN ('open', 'redriving') AND code <> 'rejected'
			ORDER BY stream, id LIMIT 1), 0)`),
		stream.String(), r.cleared[stream], id)
}

// keep lets later predictions see a prediction's effects.
func (r *dryRunner) keep(t Prediction) error {
	if (t.Outcome.Passed() || t.Outcome == Rejected) && r.config.Registry.StopsAtDeadLetter(t.stream.Aggregate) {
		r.cleared[t.stream] = t.ID
	}
	if t.Outcome == DeadLettered && r.keepsOrder && t.stream.ID != "" && r.reopened[t.stream] == 0 {
		r.reopened[t.stream] = t.ID
	}
	if t.Outcome == Applied {
		r.applied[t.mark] = true
	}
	return r.session.keep(t.result)
}
