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
// answers. When the build is the original's, such a handler is the likeliest cause.
const (
	repeatsOtherBuild = 2
	repeatsSameBuild  = 32
)

// judge replays one decision. It calls beforeRun before each run of the handler.
func (r *Replayer) judge(ctx context.Context, re *rerun, beforeRun func()) *Result {
	e, result := re.entry, newResult(re)
	switch {
	case e.Erased:
		return result.end(NoComparison, Cause{Kind: Erased, Detail: "a person whose data it had has been forgotten"})
	case !e.Handled:
		return result.end(NoComparison, Cause{Kind: NotHandled, Detail: "no command handler decided it"})
	case e.Body == nil:
		return result.end(NoComparison, Cause{Kind: BodyErased, Detail: "its body has been erased"})
	case re.lost != nil:
		return result.end(ReplayFailed, append(altered(e), Cause{Kind: UnreadableHistory, Detail: re.lost.Error()})...)
	}

	registry := r.registryFor(re)
	decide := func(env *recordedEnv) *Verdict {
		beforeRun()
		decision := registry.Decide(ctx, e.Input(), env)
		return verdictOf(&decision, e)
	}
	env, began := &recordedEnv{rerun: re, options: &r.options}, time.Now()
	verdict := decide(env)
	result.Duration, result.refreshed = time.Since(began), env.refreshed()
	if obstacle := env.obstacle; obstacle != nil {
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
		return result.end(Mismatch, r.mismatchCauses(result, env, decide)...)
	}
	if causes := altered(e); causes != nil {
		return result.end(ReplayFailed, causes...) // a match from other inputs proves nothing
	}
	return result
}

// registryFor lifts the limit on sizes for a decision that stored something
// larger. The service's limit came from its settings and from NATS, and is not recorded.
func (r *Replayer) registryFor(re *rerun) *engine.Registry {
	limit := r.registry.MaxEventBytes
	if slices.ContainsFunc(re.events, func(e Event) bool { return len(e.Data) > limit }) ||
		slices.ContainsFunc(re.entry.Messages, func(m engine.Message) bool { return len(m.Body) > limit }) ||
		slices.ContainsFunc(re.entry.Lookups, func(l engine.Lookup) bool { return len(l.Value) > limit }) {
		return r.unlimited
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

// mismatchCauses gathers the evidence on a mismatch, the strongest first.
func (r *Replayer) mismatchCauses(result *Result, env *recordedEnv, decide func(*recordedEnv) *Verdict) []Cause {
	agree := func(a, b *Verdict) bool {
		status, _ := r.compare(a, b)
		return status != Mismatch
	}
	e := env.rerun.entry
	causes, otherBuild := altered(e), e.Build != r.build

	// Going back to the recorded answers shows whether today's answers are to blame.
	newAnswers := env.newAnswers()
	if len(newAnswers) > 0 {
		recorded := &recordedEnv{rerun: env.rerun, options: &Options{}}
		switch verdict := decide(recorded); {
		case recorded.obstacle != nil:
		case agree(&result.Original, verdict):
			return append(causes, newAnswers...)
		case agree(result.Replayed, verdict):
			newAnswers = nil
		}
	}

	repeats := repeatsSameBuild
	if otherBuild {
		repeats = repeatsOtherBuild
	}
	for range repeats {
		if !agree(result.Replayed, decide(env)) {
			causes = append(causes, Cause{Kind: Nondeterministic, Detail: "the handler gave two answers to the same inputs: " +
				"look for the clock, random numbers, the order of a map, or I/O outside a lookup"})
			break
		}
	}
	causes = append(causes, newAnswers...)
	if otherBuild {
		causes = append(causes, Cause{Kind: OtherBuild, Detail: fmt.Sprintf("decided by build %s, replayed by %s", e.Build, r.build)})
	}
	if len(causes) == 0 {
		causes = append(causes, Cause{Kind: Unexplained, Detail: "the build id and the inputs are the same: the handler depends on something " +
			"that is not recorded, an event was altered, the original started from a stale snapshot, or two builds share an id"})
	}
	return causes
}
