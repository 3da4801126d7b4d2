package replay

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/store/journal"
)

// How often a mismatch is decided again, to catch a handler that gives two
// answers. Under the original's own build that is the likeliest cause.
const (
	repeatsOtherBuild = 2
	repeatsSameBuild  = 32
)

// judge replays one decision. It calls alive before each run of the handler.
func (r *Replayer) judge(ctx context.Context, t *trial, alive func()) *Result {
	e, result := t.entry, newResult(t)
	switch {
	case !e.Handled:
		return result.end(NoComparison, Cause{Kind: NotHandled, Detail: "no command handler decided it"})
	case e.Body == nil:
		return result.end(NoComparison, Cause{Kind: BodyErased, Detail: "its body has been erased"})
	case t.lost != nil:
		return result.end(ReplayFailed, append(altered(e), Cause{Kind: UnreadableHistory, Detail: t.lost.Error()})...)
	}

	registry := r.registryFor(t)
	decide := func(world *past) *Verdict {
		alive()
		decision := registry.Decide(ctx, e.Input(), world)
		return verdictOf(&decision, e)
	}
	world, began := &past{trial: t, options: &r.options}, time.Now()
	verdict := decide(world)
	result.Duration, result.refreshed = time.Since(began), world.refreshed()
	if obstacle := world.obstacle; obstacle != nil {
		if obstacle.Kind == ReadNotRecorded && couldNotRead(e) {
			return result.end(NoComparison, Cause{Kind: NotHandled, Detail: "the state that its handler needed could not be read at the time"})
		}
		return result.end(ReplayFailed, append(altered(e), *obstacle)...)
	}

	result.Replayed = verdict
	if r.options.NoCompare {
		return result.end(NoComparison, Cause{Kind: ComparisonOff, Detail: "comparison is switched off"})
	}
	result.Status, result.Delta = r.compare(&result.Original, verdict)
	if result.Status == Mismatch {
		return result.end(Mismatch, r.suspects(result, world, decide)...)
	}
	if causes := altered(e); causes != nil {
		return result.end(ReplayFailed, causes...) // a match from other inputs proves nothing
	}
	return result
}

// registryFor lifts the limit on sizes for a decision that stored something
// larger. The service's limit came from its settings and from NATS, and is not recorded.
func (r *Replayer) registryFor(t *trial) *engine.Registry {
	limit := r.registry.MaxEventBytes
	if slices.ContainsFunc(t.events, func(e Event) bool { return len(e.Data) > limit }) ||
		slices.ContainsFunc(t.entry.Messages, func(m engine.Message) bool { return len(m.Body) > limit }) ||
		slices.ContainsFunc(t.entry.Lookups, func(l engine.Lookup) bool { return len(l.Value) > limit }) {
		return r.roomy
	}
	return r.registry
}

// couldNotRead reports whether the original ended on a read that failed, which
// leaves no version in the journal.
func couldNotRead(e *journal.Entry) bool {
	return e.Failure != nil && (e.Failure.Code == errors.CodeUnreadableHistory || e.Failure.Code == errors.CodeLockPoisoned)
}

func altered(e *journal.Entry) []Cause {
	if bytes.Equal(e.InputDigest(), e.Digest) {
		return nil
	}
	return []Cause{{Kind: InputsAltered, Detail: "the stored inputs no longer match the digest that was taken with the decision"}}
}

// suspects gathers the evidence on a mismatch, the strongest first.
func (r *Replayer) suspects(result *Result, world *past, decide func(*past) *Verdict) []Cause {
	agree := func(a, b *Verdict) bool {
		status, _ := r.compare(a, b)
		return status != Mismatch
	}
	e := world.trial.entry
	causes, buildSuspect := altered(e), e.Build != r.build

	// Going back to the recorded answers shows whether today's are to blame.
	news := world.news()
	if len(news) > 0 {
		frozen := &past{trial: world.trial, options: &Options{}}
		switch verdict := decide(frozen); {
		case frozen.obstacle != nil:
		case agree(&result.Original, verdict):
			return append(causes, news...)
		case agree(result.Replayed, verdict):
			news = nil
		}
	}

	repeats := repeatsSameBuild
	if buildSuspect {
		repeats = repeatsOtherBuild
	}
	for range repeats {
		if !agree(result.Replayed, decide(world)) {
			causes = append(causes, Cause{Kind: Nondeterministic, Detail: "the handler gave two answers to the same inputs: " +
				"look for the clock, random numbers, the order of a map, or I/O outside a lookup"})
			break
		}
	}
	causes = append(causes, news...)
	if buildSuspect {
		causes = append(causes, Cause{Kind: OtherBuild, Detail: fmt.Sprintf("decided by build %s, replayed by %s", e.Build, r.build)})
	}
	if len(causes) == 0 {
		causes = append(causes, Cause{Kind: Unexplained, Detail: "the build id and the inputs are the same: the handler depends on something " +
			"that is not recorded, an event was altered, the original started from a stale snapshot, or two builds share an id"})
	}
	return causes
}
